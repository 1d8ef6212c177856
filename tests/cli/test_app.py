import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer

from seq2onnx.cli import terminal
from seq2onnx.cli.app import app

COMMAND = [sys.executable, "-m", "seq2onnx"]


def test_version():
    assert subprocess.check_output([*COMMAND, "--version"], text=True) == f"seq2onnx {version('seq2onnx')}\n"


@pytest.mark.parametrize("command", ["export", "generate"])
def test_help_has_an_example(cli, command):
    done = cli(command, "--help")
    assert (done.status, "Example:" in done.out) == (0, True)


def test_no_summary_is_cut_off(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = cli("--help").out.partition("Commands:\n")[2].splitlines()
    commands = typer.main.get_command(app).commands
    assert dict(row.split(maxsplit=1) for row in rows) == {
        name: command.help.splitlines()[0] for name, command in commands.items()
    }


def test_the_everyday_flags_are_on_the_first_screen(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    screen = " ".join(cli("generate", "--help").out.splitlines()[:36]).replace(",", " ").split()
    everyday = "--prefix --src-lang --tgt-lang --task --split-sentences --num-beams --max-new-tokens"
    assert {*everyday.split(), "--precision", "--input", "--output"} <= set(screen)


@pytest.mark.parametrize("columns", [60, 80])
@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=lambda each: each.name)
def test_help_gives_whole_names_and_no_python_types(cli, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    text = cli(command.name, "--help").out
    flags = {flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-"}
    assert flags <= set(text.replace(",", " ").split())
    assert not re.search(r"<\w|…", text)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--num-beams 0", "Error: --num-beams must be an integer"),
        ("--temperature -1", "Error: --temperature must be a number"),
        ("--num-return-sequences 3", "--num-return-sequences is 3 but --num-beams is 1. Raise --num-beams,"),
        ("--min-new-tokens 9 --max-new-tokens 2", "raise --max-new-tokens."),
        ("--max-input-tokens 2", "--max-input-tokens"),
        ("--threads 0", "Error: --threads must be"),
        ("--tgt-lang num_beams", "--tgt-lang is 'num_beams'"),
        (
            "--temperature 0.5 --top-k 3 --max-new-tokens 1",
            "Without --do-sample there is no sampling, so these have no effect: --temperature, --top-k.",
        ),
        ("--pad-token-id 0", "Transformers' option '--pad-token-id' is not needed"),
    ],
)
def test_messages_name_flags(cli, checkpoint, arguments, message):
    assert message in cli("generate", checkpoint, "the house is small", *arguments.split()).err


def test_a_full_disk_behind_standard_output_is_named(checkpoint):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = subprocess.run([*COMMAND, "generate", checkpoint, "a"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"The disk is full. Free some space" in done.stderr) == (1, True)


def test_a_failure_is_one_line(cli, tmp_path):
    done = cli("generate", tmp_path / "missing", "text")
    assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)
    assert done.err.startswith("Error: ")


def test_an_unknown_flag_suggests_the_nearest(cli):
    done = cli("generate", "model", "text", "--num-beam", 2)
    assert (done.status, "--num-beams" in done.err) == (2, True)


def test_a_closed_pipe_is_quiet(checkpoint):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "generate", checkpoint, "a"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_ctrl_c_is_quiet(checkpoint):
    process = subprocess.Popen(
        [*COMMAND, "generate", checkpoint],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process.stdin.write(b"\n")
    process.stdin.flush()
    process.stdout.readline()  # it is now waiting for the next line
    process.send_signal(signal.SIGINT)
    assert (process.wait(), process.communicate()[1]) == (130, b"")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_drawn_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    with terminal.ProgressBars() as progress:
        progress("Writing", 1, 4)
    out, err = capsys.readouterr()
    assert (out, "Writing" in err) == ("", is_terminal)
