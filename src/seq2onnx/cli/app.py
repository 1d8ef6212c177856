"""Registers the commands, and turns their failures into messages and exit statuses."""

import errno
import os
import sys
from typing import Annotated

import typer

from seq2onnx.cli import classify, doctor, evaluate, export, generate, serve, verify
from seq2onnx.cli.command import Command
from seq2onnx.cli.terminal import say, use_plain_output, with_flags
from seq2onnx.errors import OptionError, Seq2OnnxError
from seq2onnx.sources.disks import explain_write_failure
from seq2onnx.version import __version__

FAILURE = 1
WRONG_USAGE = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    export.export,
    generate.generate,
    classify.classify,
    serve.serve,
    evaluate.evaluate,
    verify.verify,
    doctor.doctor,
):
    app.command(cls=Command)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"seq2onnx {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Export encoder-decoder text models to ONNX without PyTorch, and run them fast."""


def run(arguments: list[str] | None = None) -> None:
    """Run the command that the arguments name. It always ends by raising SystemExit."""
    try:
        with use_plain_output():
            app(arguments, prog_name="seq2onnx")
    except Seq2OnnxError as error:
        say(f"Error: {with_flags(error)}")
        sys.exit(WRONG_USAGE if isinstance(error, OptionError) else FAILURE)
    except MemoryError:
        say("Error: Out of memory. Try a smaller precision, fewer beams or shorter inputs.")
        sys.exit(FAILURE)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            say(f"Error: {error.filename or 'The output'} cannot be written. {explain_write_failure(error)}")
        elif not isinstance(error, BrokenPipeError):
            say(f"Error: {error}")
        # Python flushes standard output as it exits, which would fail again with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(FAILURE)
