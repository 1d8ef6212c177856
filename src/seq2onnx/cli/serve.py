"""Implements `seq2onnx serve`, which starts the HTTP server."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seq2onnx.cli.flags import ModelFlags, flag, with_generation_flags
from seq2onnx.cli.terminal import ProgressBars, say, warn
from seq2onnx.errors import OptionError, Seq2OnnxError
from seq2onnx.server.config import Config

if TYPE_CHECKING:
    from seq2onnx.runtime.runner import Runner

_NAMED = re.compile(r"(\w[^=]*)=(.+)")
_KEY_VARIABLE = "SEQ2ONNX_API_KEY"
# A browser sends a scheme, a host and perhaps a port, in lower case and without the scheme's own port.
_ORIGIN = re.compile(r"\*|\A[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::[0-9]+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_limit = partial(flag, "N", panel="Limits", min=1)


@dataclass(frozen=True)
class ModelsFlags(ModelFlags):
    """The models to serve, and the flags that say how to run every one of them."""

    model: Annotated[  # type: ignore[assignment]
        list[str],
        typer.Argument(metavar="MODEL...", help="Hub ids, checkpoints or exports. NAME=MODEL names one."),
    ]


@dataclass(frozen=True)
class LimitFlags:
    """The flags that bound what clients may ask of the server."""

    max_loaded: Annotated[int | None, _limit("Models in memory. The others load on demand.")] = None
    max_queue: Annotated[int, _limit("Requests at once for a model. More get 429.")] = Config.max_queue
    max_body_bytes: Annotated[int, _limit("Bytes in a request.")] = Config.max_body_bytes
    max_file_bytes: Annotated[int, _limit("Bytes in an upload, with its form.")] = Config.max_file_bytes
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
    languages: Annotated[
        list[str] | None, flag("[NAME=]FROM:TO", "A model's language pairs, as in en:de,fr. Repeat it.")
    ] = None,
    models: ModelsFlags,
    limits: LimitFlags,
    **options: Any,
) -> None:
    """Serve OpenAI's API, LibreTranslate's API and a web page.

    Generation flags set the defaults for requests.

    Example: seq2onnx serve google-t5/t5-small --port 8000
    """
    if api_key is None and _KEY_VARIABLE in os.environ:  # typer takes an empty variable for an unset one
        raise OptionError(f"{_KEY_VARIABLE} is set but empty. Give it a key, or unset it for an open server.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("The API key is empty or has spaces around it. Correct it, or leave it out.")
    origins, sources = list(map(_origin, allow_origin or ())), _by_name(models.model, name)
    if not all(map(find_spec, ("fastapi", "prometheus_client", "py3langid", "python_multipart", "uvicorn"))):
        raise Seq2OnnxError("The server's libraries are missing. Run: pip install 'seq2onnx[serve]'")

    from seq2onnx.server.app import create_app
    from seq2onnx.server.running import bind, is_loopback, run_server

    config = Config(
        checks_name=bool(name) or list(sources.values()) != models.model,
        api_key=api_key,
        allowed_origins=origins,
        options=options,
        languages=_language_pairs(languages or [], list(sources)),
        **vars(limits),
    )
    with bind(host, port) as listener:
        if not api_key and not is_loopback(listener):
            warn(f"Anyone who can reach {host} can use this server. To require a key, pass --api-key.")
        app = create_app({name: partial(_load, models, source) for name, source in sources.items()}, config)
        run_server(app, config, listener, lambda url: say(f"Serving {', '.join(sources)} at {url}"))


def _load(flags: ModelFlags, source: str) -> "Runner":
    with ProgressBars() as progress:
        return replace(flags, model=source).choice().load(progress).runner


def _by_name(arguments: list[str], lone_name: str | None) -> dict[str, str]:
    """Map the name that clients will use for each model to its path or Hub id."""
    named: dict[str, str] = {}
    for argument in arguments:
        found = None if _local_name(argument) else _NAMED.fullmatch(argument)
        if lone_name and (found or len(arguments) > 1):
            raise OptionError("--name is for a lone model without a name. Write NAME=MODEL instead.")
        name, source = found.groups() if found else (lone_name or _local_name(argument) or argument, argument)
        if name in named:
            raise OptionError(f"Two models are called {name!r}. Rename one, as in other={source}.")
        named[name] = source
    return named


def _local_name(source: str) -> str | None:
    """Return the last part of a path that exists, which is all that clients may see of it, or else None."""
    path = os.path.abspath(os.path.expanduser(source))  # noqa: PTH100, PTH111 (links keep their own names)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        return None
    return Path(path).name if Path(path).is_dir() else Path(path).stem


def _language_pairs(arguments: list[str], names: list[str]) -> dict[str, list[tuple[str, str]]]:
    """Parse the --languages flags into each named model's pairs of source and target."""
    pairs: dict[str, list[tuple[str, str]]] = {}
    for argument in arguments:
        name, _, codes = argument.rpartition("=")
        name = name or (names[0] if len(names) == 1 else "")
        if name not in names or codes.count(":") != 1:
            raise OptionError(
                f"--languages is {argument!r}. Write NAME=FROM:TO, as in {names[0]}=en:de,fr. "
                f"The names are {', '.join(names)}."
            )
        sources, targets = (side.replace(" ", "").split(",") for side in codes.split(":"))
        pairs.setdefault(name, []).extend((source, target) for source in sources for target in targets)
    return pairs


def _origin(text: str) -> str:
    """Validate an --allow-origin, and spell it as a browser would."""
    origin = _DEFAULT_PORT.sub(r"\1\2", text.lower().removesuffix("/"))
    if not _ORIGIN.fullmatch(origin):
        raise OptionError(
            f"--allow-origin is {text!r}. Give a scheme and a host with no path, such as "
            "http://localhost:3000, or '*' for every page."
        )
    return origin
