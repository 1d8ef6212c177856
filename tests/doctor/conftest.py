import json

import pytest

from seq2onnx.cli.app import run


class Diagnosis(dict):
    """The JSON report, with the exit status."""

    @property
    def problems(self):
        return {finding["code"]: finding for finding in self["findings"] if finding["is_problem"]}

    @property
    def verdicts(self):
        return {name: runtime["verdict"] for name, runtime in self["runtimes"].items()}


@pytest.fixture
def command_line(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            run([str(argument) for argument in arguments])
        return ending.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def doctor(command_line):
    def diagnose(path, *flags):
        status, out, err = command_line("doctor", path, "--json", *flags)
        assert out, err
        report = Diagnosis(json.loads(out))
        assert status == (1 if report.problems else 0)
        return report

    return diagnose
