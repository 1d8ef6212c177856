"""Implements the command line. Each command is a module that `app` registers."""

import sys

_INTERRUPTED = 130


def main() -> None:
    """Run the `seq2onnx` program."""
    try:
        # Imported here so that Ctrl-C during start-up is quiet too.
        from seq2onnx.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
