"""Both ways of using Ray, on a real cluster of two nodes."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest

import seq2onnx
from seq2onnx.errors import OptionError, Seq2OnnxWarning
from seq2onnx.jobs.cluster import device_on_worker, plan_workers
from seq2onnx.loading.api import ModelChoice
from seq2onnx.ray import Generate
from tests.support import classifiers
from tests.support.processes import started, wait_until
from tests.support.ray_cluster import ENVIRONMENT, local_cluster
from tests.support.workloads import sentences, tiny_export

pytestmark = pytest.mark.external

DATA_SCRIPT = """
import json, sys
import ray
from seq2onnx.ray import Generate

address, model = sys.argv[1:]
ray.init(address, log_to_driver=False)
rows = ray.data.from_items(json.load(sys.stdin), override_num_blocks=4).map_batches(
    Generate,
    fn_constructor_kwargs={"model": model, "column": "text", "max_new_tokens": 6},
    compute=ray.data.ActorPoolStrategy(size=2),
    num_cpus=1,
    batch_size=16,
)
print(json.dumps(rows.take_all()))
"""


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as running:
        yield running


def generated(texts):
    return [
        result.text for result in seq2onnx.load(tiny_export(), threads=1).generate(texts, max_new_tokens=6)
    ]


def loaded_workers(cluster):
    def is_loaded(process):
        try:
            return process.cmdline()[0].startswith("ray::ChunkWorker.generate")
        except (psutil.Error, IndexError):
            return False

    return list(filter(is_loaded, cluster.processes()))


def test_a_killed_worker_does_not_change_the_output(cluster, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(sentences(12_000)), encoding="utf-8")
    command = [
        "generate",
        tiny_export(),
        "--input",
        tmp_path / "in.txt",
        "--min-new-tokens",
        8,
        "--max-new-tokens",
        8,
    ]
    with started(*command, "--output", tmp_path / "alone.csv", "--threads", 1) as alone:
        assert alone.wait() == 0
    output = tmp_path / "out.csv"
    with started(*command, "--output", output, "--ray", cluster.address, env=os.environ | ENVIRONMENT) as job:
        wait_until(lambda: job.poll() is not None or (output.exists() and output.stat().st_size > 100))
        assert job.poll() is None, job.stderr.read()
        victim = wait_until(lambda: loaded_workers(cluster))[0]
        # Held still, it keeps the job from ending before the addresses have been looked at.
        victim.suspend()
        everyone = [psutil.Process(job.pid), *cluster.processes()]
        addresses = {end.ip for p in everyone for c in connections(p) for end in (c.laddr, c.raddr) if end}
        victim.kill()
        messages = job.stderr.read()
        assert job.wait() == 0, messages
    assert "A Ray worker was lost" in messages
    assert output.read_bytes() == (tmp_path / "alone.csv").read_bytes()
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_job_classifies_on_the_cluster(cluster, tmp_path):
    texts, labels, folder = sentences(5), ["sport", "cats"], classifiers.export()
    (tmp_path / "in.txt").write_text("\n".join(texts), encoding="utf-8")
    files = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out.txt", "--json"]
    flags = ["--label", labels[0], "--label", labels[1], "--ray", cluster.address, "--ray-workers", 1]
    with started("classify", folder, *files, *flags, env=os.environ | ENVIRONMENT) as job:
        messages = job.stderr.read()
        assert job.wait() == 0, messages
    found = list(map(json.loads, (tmp_path / "out.txt").read_text().splitlines()))
    assert found == [pytest.approx(each, abs=1e-5) for each in seq2onnx.load(folder).classify(texts, labels)]


def connections(process):
    try:
        return process.net_connections()
    except psutil.Error:
        return []


def test_a_workers_refusal_reaches_the_user_before_the_output_is_opened(cluster, tmp_path):
    (tmp_path / "in.txt").write_text("a")
    files = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out.txt", "--eos-token-id", 10**6]
    ray_flags = ["--ray", cluster.address, "--ray-workers", 1]
    with started("generate", tiny_export(), *files, *ray_flags, env=os.environ | ENVIRONMENT) as job:
        assert "Error: On a Ray worker: --eos-token-id holds" in job.stderr.read()
        assert job.wait() == 2
    assert not (tmp_path / "out.txt").exists()


def test_ray_data_gives_the_single_process_output(cluster):
    texts = sentences(64)
    done = subprocess.run(
        [sys.executable, "-c", DATA_SCRIPT, cluster.address, tiny_export()],
        input=json.dumps([{"id": index, "text": text} for index, text in enumerate(texts)]),
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    rows = sorted(json.loads(done.stdout.splitlines()[-1]), key=lambda row: row["id"])
    assert [row["output"] for row in rows] == generated(texts)


def test_a_cluster_that_is_not_there_is_explained(tmp_path):
    (tmp_path / "in.txt").write_text("a")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        files = ["--input", tmp_path / "in.txt", "--output", tmp_path / "out.txt"]
        with started(
            "generate", tiny_export(), *files, "--ray", f"127.0.0.1:{closed.getsockname()[1]}"
        ) as job:
            assert "Cannot join the Ray cluster" in job.stderr.read()
            assert job.wait() == 1


@pytest.mark.parametrize("make_batch", [dict, pd.DataFrame, pa.table])
def test_the_callable_takes_every_batch_format_and_survives_bad_rows(make_batch):
    generate = Generate(tiny_export(), max_new_tokens=6, max_input_tokens=40, threads=1)
    batch = make_batch({"Text": np.array(["the house", None, "", "a " * 99], object)})
    result = generate(batch)
    columns = result.to_pydict() if make_batch is pa.table else result
    assert type(result) is type(batch)
    assert list(columns["output"]) == [*generated(["the house"]), "", "", ""]
    assert [bool(error) for error in columns["output_error"]] == [False, False, False, True]
    with pytest.raises(OptionError, match="output_column"):
        generate(result)


@pytest.mark.parametrize(
    "workers, threads, uses_gpu, plan",
    [
        (None, None, False, (3, 8)),
        (None, 4, False, (6, 4)),
        (4, None, False, (4, 5)),
        (None, None, True, (2, 1)),
    ],
)
def test_workers_fill_the_cluster(workers, threads, uses_gpu, plan):
    assert plan_workers([{}, {"CPU": 8}, {"CPU": 16, "GPU": 2}], workers, threads, uses_gpu) == plan


@pytest.mark.filterwarnings("error")
def test_a_worker_uses_the_gpu_that_ray_shows_it():
    with pytest.warns(Seq2OnnxWarning, match="CUDA_VISIBLE_DEVICES"):
        assert device_on_worker("cuda:1") == "cuda"
    for device in ("cpu", "cuda", "cuda:0", "cuda:first"):  # the last is for `load` to refuse
        assert device_on_worker(device) == device


@pytest.mark.filterwarnings("ignore:Ray chooses")
@pytest.mark.parametrize("gpus, device", [(0, "cuda:1"), (0.5, "cuda"), (1, "cuda"), (2, "cuda:1")])
def test_an_actor_with_one_gpu_uses_that_one(gpus, device, monkeypatch):
    model, devices = seq2onnx.load(tiny_export()), []
    monkeypatch.setattr("seq2onnx.ray._assigned_resources", lambda: {"CPU": 1, "GPU": gpus})
    monkeypatch.setattr(ModelChoice, "load", lambda choice: devices.append(choice.device) or model)
    Generate(tiny_export(), device="cuda:1")
    assert devices == [device]
