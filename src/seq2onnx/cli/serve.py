"""`seq2onnx serve`."""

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


def _limit(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text, rich_help_panel="Limits")


@with_generation_flags(without=["num_return_sequences"])
def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="SEQ2ONNX_API_KEY", help="Require this key.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Answer only to this model name.")
    ] = None,
    max_queue: Annotated[int, _limit("Requests running or waiting. More get 429.")] = Config.max_queue,
    max_body_bytes: Annotated[int, _limit("Bytes in a request.")] = Config.max_body_bytes,
    max_inputs: Annotated[int, _limit("Prompts or sentences in a request.")] = Config.max_inputs,
    max_output_tokens: Annotated[int, _limit("The highest max_tokens.")] = Config.max_output_tokens,
    max_width: Annotated[int, _limit("The highest num_beams and n.")] = Config.max_width,
    precision: Precision = None,
    device: Device = "cpu",
    engine: EngineName = None,
    threads: Threads = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
    **options: Any,
) -> None:
    """Serve OpenAI's completions API. Generation flags set the defaults for requests.

    Example: seq2onnx serve google-t5/t5-small --port 8000
    """
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise OptionError("The API key is empty or has spaces around it. Correct it, or leave it out.")
    if not all(map(find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise Seq2OnnxError("The server's libraries are missing. Run: pip install 'seq2onnx[serve]'")

    from seq2onnx.loading.choice import ModelChoice
    from seq2onnx.server.running import bind, is_loopback, run_server

    config = Config(
        name or model,
        checks_name=bool(name),
        api_key=api_key,
        options=options,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        max_inputs=max_inputs,
        max_output_tokens=max_output_tokens,
        max_width=max_width,
    )
    with bind(host, port) as listener:
        if not api_key and not is_loopback(listener):
            warn(f"Anyone who can reach {host} can use this server. To require a key, pass --api-key.")
        with ProgressBars() as progress:
            loaded = ModelChoice(model, precision, device, threads, revision, tokenizer, engine).load(
                progress
            )
        run_server(loaded.runner, config, listener, lambda url: say(f"Serving {config.name} at {url}"))
