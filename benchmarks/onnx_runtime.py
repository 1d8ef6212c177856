"""Compares the ONNX Runtime engine with that of an earlier source tree, in alternating runs on one thread.

On a CPU it runs t5-small, and measures CPU time. On CUDA it runs a random model with a vocabulary of 256,000,
and measures that thread's time too, which over stub libraries is the host's share of the work.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.random_checkpoint import MT5_SMALL, write_checkpoint

# Stub libraries return stale bytes as tokens, which are unlikely to spell this end token.
_FIXED = {"min_new_tokens": 24, "max_new_tokens": 24, "eos_token_id": 255_999}
# Each workload's calls, the sources in each call, and the options.
_WORKLOADS: dict[str, dict[str, tuple[int, int, dict[str, Any]]]] = {
    "cpu": {
        "greedy, one at a time": (4, 1, {}),
        "greedy, 32 sources": (1, 32, {}),
        "4 beams, one at a time": (2, 1, {"num_beams": 4}),
        "4 beams, 8 sources": (1, 8, {"num_beams": 4}),
    },
    "cuda": {
        "greedy, 16 sources": (1, 16, _FIXED),
        "4 beams, 16 sources": (1, 16, {"num_beams": 4, **_FIXED}),
    },
}


def serve(folder: str, device: str, source: str) -> None:
    """Run each workload that standard input names, and print its tokens per second of CPU time."""
    import seq2onnx

    model = seq2onnx.load(folder, device=device, engine="onnxruntime", threads=1)
    texts = [f"translate English to German: {line}" for line in Path(source).read_text("utf-8").splitlines()]
    model.generate(texts[0], max_new_tokens=2)
    for name in sys.stdin:
        calls, size, options = _WORKLOADS[device][name.strip()]
        started = time.process_time()
        results = [model.generate(texts[call * size :][:size], **options) for call in range(calls)]
        seconds = time.process_time() - started
        print(sum(len(each.token_ids) for call in results for each in call) / seconds, flush=True)


def start(tree: Path, label: str, checkpoint: str, arguments: argparse.Namespace) -> subprocess.Popen[str]:
    """Export the checkpoint with a source tree, and start a process that runs it with that tree."""
    paths = filter(None, [str(tree), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    folder = str(arguments.work / f"{Path(checkpoint).name}-{arguments.precision}-{label}")
    if not Path(folder).exists():
        export = ["export", checkpoint, folder, "--precision", arguments.precision, "--no-check"]
        subprocess.run([sys.executable, "-m", "seq2onnx", *export], env=environment, check=True, stdout=2)
    call = json.dumps([folder, arguments.device, arguments.source])
    command = [sys.executable, "-Wignore", "-c", f"from benchmarks.onnx_runtime import serve; serve(*{call})"]
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def speed(worker: subprocess.Popen[str], workload: str) -> float:
    assert worker.stdin and worker.stdout
    print(workload, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="the src folder of an earlier commit")
    parser.add_argument("--source", required=True, help="English sentences, one per line")
    parser.add_argument("--work", type=Path, required=True, help="where the exports are kept")
    parser.add_argument("--device", choices=_WORKLOADS, default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--layers", type=int, default=8, help="of the random model's decoder")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkpoint = "google-t5/t5-small"
    if arguments.device == "cuda":
        checkpoint = str(arguments.work / f"random-{arguments.layers}-layers")
        config = MT5_SMALL | {"vocab_size": 256_000, "num_decoder_layers": arguments.layers}
        if not Path(checkpoint).exists():
            write_checkpoint(Path(checkpoint), config)
    with (
        start(arguments.baseline, "baseline", checkpoint, arguments) as before,
        start(Path(__file__).parents[1] / "src", "now", checkpoint, arguments) as now,
    ):
        for workload in _WORKLOADS[arguments.device]:
            pairs = [(speed(before, workload), speed(now, workload)) for _ in range(arguments.rounds)]
            old, new = map(median, zip(*pairs, strict=True))
            ratios = [second / first for first, second in pairs]
            spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{workload}: {old:,.0f} to {new:,.0f} tokens/s, {spread}", flush=True)


if __name__ == "__main__":
    main()
