"""Implements `seq2onnx serve`, which starts the HTTP server."""

import os
import re
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

from seq2onnx.cli.flags import ModelFlags, flag, with_generation_flags
from seq2onnx.cli.terminal import ProgressBars, say, warn
from seq2onnx.errors import OptionError, Seq2OnnxError
from seq2onnx.server.config import Config

_KEY_VARIABLE = "SEQ2ONNX_API_KEY"
# A browser sends a scheme, a host and perhaps a port, in lower case and without the scheme's own port.
_ORIGIN = re.compile(r"\*|\A[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::[0-9]+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_limit = partial(flag, "N", panel="Limits", min=1)


@dataclass(frozen=True)
class LimitFlags:
    """The flags that bound what clients may ask of the server."""

    max_queue: Annotated[int, _limit("Requests running or waiting. More get 429.")] = Config.max_queue
    max_body_bytes: Annotated[int, _limit("Bytes in a request.")] = Config.max_body_bytes
    max_inputs: Annotated[int, _limit("Prompts or sentences in a request.")] = Config.max_inputs
    max_output_tokens: Annotated[int, _limit("The highest max_tokens.")] = Config.max_output_tokens
    max_width: Annotated[int, _limit("The highest num_beams and n.")] = Config.max_width
    client_timeout: Annotated[
        int, _limit("Seconds to send a request, to take a reply, and to stop after SIGTERM.")
    ] = int(Config.client_timeout)


@with_generation_flags(without=["num_return_sequences"])
def serve(
    *,
    host: Annotated[str, flag("ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, flag("N", "0 picks a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, flag("KEY", "Require this key.", envvar=_KEY_VARIABLE)] = None,
    name: Annotated[str | None, flag("NAME", "Answer only to this model name.", "--name")] = None,
    allow_origin: Annotated[
        list[str] | None, flag("ORIGIN", "Let web pages from this origin call it. Repeat it, or give '*'.")
    ] = None,
    model: ModelFlags,
    limits: LimitFlags,
    **options: Any,
) -> None:
    """Serve OpenAI's chat and completions API.

    Generation flags set the defaults for requests.

    Example: seq2onnx serve google-t5/t5-small --port 8000
    """
    if api_key is None and _KEY_VARIABLE in os.environ:  # typer takes an empty variable for an unset one
        raise OptionError(f"{_KEY_VARIABLE} is set but empty. Give it a key, or unset it for an open server.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("The API key is empty or has spaces around it. Correct it, or leave it out.")
    origins = list(map(_origin, allow_origin or ()))
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise Seq2OnnxError("The server's libraries are missing. Run: pip install 'seq2onnx[serve]'")

    from seq2onnx.server.running import bind, is_loopback, run_server

    config = Config(
        name or model.model,
        checks_name=bool(name),
        api_key=api_key,
        allowed_origins=origins,
        options=options,
        **vars(limits),
    )
    with bind(host, port) as listener:
        if not api_key and not is_loopback(listener):
            warn(f"Anyone who can reach {host} can use this server. To require a key, pass --api-key.")
        with ProgressBars() as progress:
            loaded = model.choice().load(progress)
        run_server(loaded.runner, config, listener, lambda url: say(f"Serving {config.name} at {url}"))


def _origin(text: str) -> str:
    """Validate an --allow-origin, and spell it as a browser would."""
    origin = _DEFAULT_PORT.sub(r"\1\2", text.lower().removesuffix("/"))
    if not _ORIGIN.fullmatch(origin):
        raise OptionError(
            f"--allow-origin is {text!r}. Give a scheme and a host with no path, such as "
            "http://localhost:3000, or '*' for every page."
        )
    return origin
