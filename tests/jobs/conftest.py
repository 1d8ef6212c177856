from contextlib import nullcontext

import pytest

from seq2onnx.jobs.generating import Outcome
from seq2onnx.jobs.run import FileJob, run_job


class Jobs:
    """Runs jobs with a model that shouts, so that a test can spell out the whole output."""

    def __init__(self, folder):
        self.folder, self.problems, self.seen = folder, [], []

    def run(self, name, content=None, output="out.csv", *, model=str.upper, fingerprint="m", **settings):
        if content is not None:
            (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

        def backend(chunks, progress):
            for texts in chunks:
                self.seen += texts
                yield [Outcome(model(text) if text else "", 1, "stop") for text in texts]

        job = FileJob(self.folder / name, self.folder / output, **settings)
        self.summary = run_job(
            job,
            lambda: fingerprint,
            lambda: nullcontext(backend),
            lambda done, total: None,
            lambda line, problem: self.problems.append((line, problem)),
        )
        return job.output if job.output.suffix in (".parquet", ".xlsx") else job.output.read_bytes().decode()

    @property
    def failed_lines(self):
        return [line for line, _ in self.problems]


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)
