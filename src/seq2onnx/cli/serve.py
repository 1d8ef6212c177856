"""`seq2onnx serve`."""

import os
import re
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from seq2onnx.cli.flags import (
    Device,
    EngineName,
    ModelName,
    Precision,
    Revision,
    Threads,
    TokenizerName,
    with_generation_flags,
)
from seq2onnx.cli.terminal import ProgressBars, say, warn
from seq2onnx.errors import OptionError, Seq2OnnxError
from seq2onnx.server.config import Config

_KEY_VARIABLE = "SEQ2ONNX_API_KEY"
# A browser sends a scheme, a host and perhaps a port, in lower case and without the scheme's own port.
_ORIGIN = re.compile(r"\*|\A[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::[0-9]+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def _limit(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text, rich_help_panel="Limits")


@with_generation_flags(without=["num_return_sequences"])
def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar=_KEY_VARIABLE, help="Require this key.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Answer only to this model name.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN", help="Let web pages from this origin call it. Repeat it, or give '*'."
        ),
    ] = None,
    max_queue: Annotated[int, _limit("Requests running or waiting. More get 429.")] = Config.max_queue,
    max_body_bytes: Annotated[int, _limit("Bytes in a request.")] = Config.max_body_bytes,
    max_inputs: Annotated[int, _limit("Prompts or sentences in a request.")] = Config.max_inputs,
    max_output_tokens: Annotated[int, _limit("The highest max_tokens.")] = Config.max_output_tokens,
    max_width: Annotated[int, _limit("The highest num_beams and n.")] = Config.max_width,
    client_timeout: Annotated[
        int, _limit("Seconds to send a request, to take a reply, and to stop after SIGTERM.")
    ] = int(Config.client_timeout),
    precision: Precision = None,
    device: Device = "cpu",
    engine: EngineName = None,
    threads: Threads = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
    **options: Any,
) -> None:
    """Serve OpenAI's chat and completions API. Generation flags set the defaults for requests.

    Example: seq2onnx serve google-t5/t5-small --port 8000
    """
    if api_key is None and _KEY_VARIABLE in os.environ:  # typer takes an empty variable for an unset one
        raise OptionError(f"{_KEY_VARIABLE} is set but empty. Give it a key, or unset it for an open server.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("The API key is empty or has spaces around it. Correct it, or leave it out.")
    origins = list(map(_origin, allow_origin or ()))
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise Seq2OnnxError("The server's libraries are missing. Run: pip install 'seq2onnx[serve]'")

    from seq2onnx.loading.choice import ModelChoice
    from seq2onnx.server.running import bind, is_loopback, run_server

    config = Config(
        name or model,
        checks_name=bool(name),
        api_key=api_key,
        allowed_origins=origins,
        options=options,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        max_inputs=max_inputs,
        max_output_tokens=max_output_tokens,
        max_width=max_width,
        client_timeout=client_timeout,
    )
    with bind(host, port) as listener:
        if not api_key and not is_loopback(listener):
            warn(f"Anyone who can reach {host} can use this server. To require a key, pass --api-key.")
        with ProgressBars() as progress:
            loaded = ModelChoice(model, precision, device, threads, revision, tokenizer, engine).load(
                progress
            )
        run_server(loaded.runner, config, listener, lambda url: say(f"Serving {config.name} at {url}"))


def _origin(text: str) -> str:
    origin = _DEFAULT_PORT.sub(r"\1\2", text.lower().removesuffix("/"))
    if not _ORIGIN.fullmatch(origin):
        raise OptionError(
            f"--allow-origin is {text!r}. Give a scheme and a host with no path, such as "
            "http://localhost:3000, or '*' for every page."
        )
    return origin
