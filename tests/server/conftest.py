import http.client
import json
import warnings
from contextlib import closing, contextmanager

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import seq2onnx
from tests.support.checkpoints import make_checkpoint
from tests.support.processes import started
from tests.support.workloads import tiny_export

KEY = "secret"


class Server:
    def __init__(self, process):
        self.process = process
        line = next((line for line in process.stderr if not line.startswith("Warning: ")), "")
        assert " at http://127.0.0.1:" in line, line + process.stderr.read()
        self.port = int(line.rpartition(":")[2])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def complete(self, prompt, extra=None, **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **fields)

    def send(self, body, path="/v1/completions", key=KEY, **headers):
        """An open connection, with the request sent and the answer not yet read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}"} | headers
        )
        return connection

    def call(self, body, *arguments, **keywords):
        with closing(self.send(body, *arguments, **keywords)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call(None, "/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"seq2onnx_{name}" and s.labels == labels)


@pytest.fixture(scope="session")
def serving():
    @contextmanager
    def start(*flags, folder=None):
        with started("serve", folder or tiny_export(), "--port", 0, "--threads", 2, *flags) as process:
            server = Server(process)
            with server.client:
                yield server

    return start


@pytest.fixture(scope="session")
def server(serving):
    with serving("--name", "tiny", "--api-key", KEY, "--max-new-tokens", 12) as running:
        yield running


@pytest.fixture(scope="session")
def model():
    return seq2onnx.load(tiny_export(), threads=1)


@pytest.fixture(scope="session")
def generate(model):
    return lambda inputs, **options: model.generate(inputs, **{"max_new_tokens": 12} | options)


@pytest.fixture(scope="session")
def pair_models(tmp_path_factory):
    """Exports of two tiny Marian models, by name. Both say that they translate English into German."""
    folder = tmp_path_factory.mktemp("pairs")
    for seed, name in enumerate(("first", "second")):
        seq2onnx.export(
            make_checkpoint(folder / f"{name}-checkpoint", "marian", seed), folder / name, check=False
        )
    return {name: folder / name for name in ("first", "second")}


@pytest.fixture(scope="session")
def translation_server(serving, pair_models):
    """`first` and `second` both go from en to de. `french` is `second` again, from fr to en."""
    others = [pair_models["second"], f"french={pair_models['second']}", "--languages", "french=fr:en"]
    limits = ["--max-new-tokens", 12, "--max-inputs", 20, "--max-file-bytes", 100_000, "--max-width", 4]
    with serving(*others, "--api-key", KEY, *limits, folder=pair_models["first"]) as running:
        yield running


@pytest.fixture(scope="session")
def translate(pair_models):
    """Give a tiny model's own output for a text, by the model's name."""
    models = {name: seq2onnx.load(folder, threads=1) for name, folder in pair_models.items()}

    def output(name, text, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", seq2onnx.Seq2OnnxWarning)  # random weights write odd tokens
            return models[name].generate(text, max_new_tokens=12, **options)

    return output
