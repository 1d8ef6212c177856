"""Flags that several commands share, among them one for each field of `GenerationOptions`."""

import functools
import inspect
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from seq2onnx.cli.terminal import with_flags
from seq2onnx.errors import OptionError
from seq2onnx.options import GenerationOptions
from seq2onnx.options.generation import convert
from seq2onnx.options.tasks import language_pair

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hub id, a checkpoint, an export or an ONNX file.")
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="fp32, fp16, int8 or int4. Default: an export's first, or else fp32."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")]
EngineName = Annotated[
    str | None, typer.Option(metavar="NAME", help="native or onnxruntime. Default: the fastest that works.")
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Cores to use. Default: all physical cores.")]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="A branch, tag or commit on the Hub.")]
Subfolder = Annotated[
    str | None, typer.Option(metavar="NAME", help="The folder inside the checkpoint that holds the model.")
]
Variant = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Which weights: fp16 for model.fp16.safetensors, last for last.ckpt."),
]
TokenizerName = Annotated[
    str | None, typer.Option(metavar="MODEL", help="Take the tokenizer from this Hub id or folder.")
]

Command = Callable[..., None]

# By kind of option: the type that typer parses, the value's name in the help, and a hint for the help.
_KINDS: dict[str, tuple[Any, str | None, str]] = {
    "flag": (bool, None, ""),
    "integer": (int, "N", ""),
    "number": (float, "X", ""),
    "text": (str, "TEXT", ""),
    "stopping": (str, "true|false|never", ""),
    "tokens": (list[str], "IDS", " Such as 5,8."),
    "phrases": (list[str], "IDS", " Such as 8,9; repeat the flag for each sequence."),
    "strings": (list[str], "TEXT", " Repeat the flag for each."),
    "json": (str, "JSON", ""),
    "glossary": (Path, "FILE", " A .csv, .tsv or .xlsx table of terms."),
    "patterns": (bool, None, ""),
}
_PATTERN = Annotated[
    list[str] | None,
    typer.Option(
        metavar="REGEX",
        help="Protect what this matches. Repeat the flag for each.",
        rich_help_panel="Generation: constraints",
    ),
]


def with_generation_flags(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Replace a command's `**options` with flags. It receives the ones that were given, validated."""
    options = {field.name: field for field in fields(GenerationOptions) if field.name not in without}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def flagged(**arguments: Any) -> None:
            raw = {name: arguments.pop(name) for name in options}
            if patterns := arguments.pop("protect_pattern"):
                raw["protect"] = [True, *patterns] if raw["protect"] else patterns
            if raw.get("glossary"):
                raw["glossary"] = _read_glossary(raw)
            given = {
                name: _parse(options[name], value) for name, value in raw.items() if value not in (None, [])
            }
            command(**arguments, **given)

        own = list(inspect.signature(command).parameters.values())[:-1]
        pattern = inspect.Parameter(
            "protect_pattern", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_PATTERN
        )
        parameters = [*own, *map(_parameter, options.values()), pattern]
        flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return flagged

    return decorate


def _parameter(field: Field[Any]) -> inspect.Parameter:
    parsed, metavar, hint = _KINDS[field.metadata["kind"].name]
    flag = field.name.replace("_", "-")
    option = typer.Option(
        f"--{flag}/--no-{flag}" if parsed is bool else f"--{flag}",
        metavar=metavar,
        help=with_flags(field.metadata["help"]) + hint,
        rich_help_panel=f"Generation: {field.metadata['group'].lower()}",
        show_default=False,
    )
    annotation = Annotated[parsed | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _parse(field: Field[Any], value: Any) -> Any:
    kind = field.metadata["kind"].name
    if kind == "stopping":
        value = {"true": True, "false": False}.get(value.lower(), value.lower())
    elif kind == "tokens":
        value = [token for text in value for token in _parse_list(field.name, text)]
    elif kind == "phrases":
        lists = [_parse_list(field.name, text) for text in value]
        value = [phrase for ids in lists if ids for phrase in (ids if isinstance(ids[0], list) else [ids])]
    elif kind == "json":
        with suppress(ValueError, RecursionError):  # the text is then refused, with an example
            value = json.loads(value)
    convert(field.name, value)
    return value


def _read_glossary(flags: dict[str, Any]) -> list[tuple[str, str]]:
    """Read the glossary's file, for the languages that the flags or the task name."""
    from seq2onnx.jobs.glossary import read_glossary

    pair = language_pair(flags.get("task") or "")
    return read_glossary(
        flags["glossary"], *(flags.get(name) or pair.get(name) for name in ("src_lang", "tgt_lang"))
    )


def _parse_list(name: str, text: str) -> list[Any]:
    """Ids separated by commas or spaces, or a JSON list as it stands in generation_config.json."""
    try:
        if text.lstrip().startswith("["):
            return list(json.loads(text))
        return [int(part) for part in text.replace(",", " ").split()]
    except (ValueError, RecursionError):
        raise OptionError(f"--{name.replace('_', '-')} takes token ids such as 5,8, not {text!r}.") from None
