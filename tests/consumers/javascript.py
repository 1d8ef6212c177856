"""Node and Chromium, each kept running behind a line-by-line protocol."""

import json
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from tests.support import tiers

JS = Path(__file__).parents[1] / "js"
DTYPES = {"fp32": "fp32", "fp16": "fp16", "int8": "q8", "int4": "q4"}
_PATIENCE_SECONDS = 600


def find_node():
    assert tiers.TIER != 1, f"Node was asked for. {tiers.REMEDY}"
    if not (node := shutil.which("node")):
        pytest.skip("Node is not on PATH.")
    if not (JS / "node_modules").is_dir():
        pytest.skip("The JavaScript packages are not installed. Run `npm ci` in tests/js.")
    return node


def find_chromium():
    assert tiers.TIER != 1, f"Chromium was asked for. {tiers.REMEDY}"
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    return chromium


class Worker:
    def __init__(self, *arguments):
        self._command = [find_node(), JS / "worker.js", *arguments]
        self._process = None

    def ask(self, **request):
        if self._process is None or self._process.poll() is not None:
            self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._process = subprocess.Popen(self._command, encoding="utf-8", **pipes)
        self._log.seek(0)
        self._log.truncate()
        watchdog = threading.Timer(_PATIENCE_SECONDS, self._process.terminate)
        watchdog.start()
        try:
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
            reply = json.loads(self._process.stdout.readline() or '{"error": "The worker ended."}')
        finally:
            watchdog.cancel()
        if "error" in reply:
            self._log.seek(0)
            pytest.fail(f"{reply['error'][:1000]}\n{self._log.read(1000)}", pytrace=False)
        return reply["result"]

    def close(self):
        if self._process:
            self._process.communicate()
            self._log.close()


class Library:
    """One JavaScript library in one place: transformers.js "v4" or "v3", or bare "ort" or "ortwebgpu"."""

    def __init__(self, worker, name, load=None):
        self._worker, self.name, self._load = worker, name, load or {}

    def generate(self, folder, batches, task="text2text-generation", load=None, **options):
        """For each batch of texts: the pipeline's `sources`, output `ids` and `texts`."""
        calls = [{"texts": texts, "options": options} for texts in batches]
        request = {"folder": folder, "task": task, "load": self._load | (load or {}), "calls": calls}
        return self._worker.ask(library=self.name, name="generate", **request)

    def classify(self, folder, text, labels):
        request = {"folder": folder, "load": self._load, "text": text, "labels": labels}
        return self._worker.ask(library=self.name, name="classify", **request)

    def run_graph(self, folder, feeds, file="model.onnx"):
        """`sequences` for each feed."""
        return self._worker.ask(library=self.name, name="runGraph", folder=folder, file=file, feeds=feeds)

    def run_text(self, folder, batches, **numbers):
        """For each batch of texts: text_model.onnx's `sources` and `texts`."""
        request = {"folder": folder, "batches": batches, "numbers": numbers}
        return self._worker.ask(library=self.name, name="runText", **request)


def run_script(script, *arguments, cwd):
    command = [find_node(), script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
