"""Lets `python -m seq2onnx` run the command line."""

from seq2onnx.cli import main

if __name__ == "__main__":
    main()
