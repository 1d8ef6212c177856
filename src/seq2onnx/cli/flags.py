"""Declares the flags that commands share, among them one for each field of `GenerationOptions`."""

import functools
import inspect
import json
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import Field, dataclass, is_dataclass
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seq2onnx.cli.terminal import flag_for, with_flags
from seq2onnx.errors import OptionError
from seq2onnx.options.generation import EVERYDAY, OPTIONS, convert
from seq2onnx.options.tasks import language_pair

if TYPE_CHECKING:
    from seq2onnx.loading.api import ModelChoice


def flag(metavar: str | None, text: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    """Declare a flag. `metavar` names its value in the help, and `panel` is the section that lists it."""
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **more)


_model = functools.partial(flag, panel="Model")
Texts = Annotated[
    list[str] | None, typer.Argument(metavar="TEXT", help="The inputs. Default: each line of standard input.")
]
Threads = Annotated[int | None, flag("N", "Cores to use. Default: all physical cores.")]
Revision = Annotated[str | None, _model("NAME", "A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, _model("NAME", "The folder inside the checkpoint that holds the model.")]
Variant = Annotated[
    str | None, _model("NAME", "Which weights: fp16 for model.fp16.safetensors, last for last.ckpt.")
]
TokenizerName = Annotated[str | None, _model("MODEL", "Take the tokenizer from this Hub id or folder.")]


@dataclass(frozen=True)
class ModelFlags:
    """The argument and the flags that choose a model and say how to run it."""

    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a checkpoint, an export or an ONNX file.")
    ]
    precision: Annotated[
        str | None, flag("NAME", "fp32, fp16, int8 or int4. Default: an export's first, or else fp32.")
    ] = None
    threads: Threads = None
    device: Annotated[str, _model("NAME", "cpu or cuda.")] = "cpu"
    engine: Annotated[
        str | None, _model("NAME", "native or onnxruntime. Default: the fastest that works.")
    ] = None
    revision: Revision = None
    tokenizer: TokenizerName = None

    def choice(self) -> "ModelChoice":
        """Return the flags as arguments for `load`. This imports the runtime, which --help never needs."""
        from seq2onnx.loading.api import ModelChoice

        return ModelChoice(**vars(self))


Command = Callable[..., None]

# By kind of option: the type that typer parses, the value's name in the help, and a hint for the help.
_KINDS: dict[str, tuple[Any, str | None, str]] = {
    "flag": (bool, None, ""),
    "integer": (int, "N", ""),
    "number": (float, "X", ""),
    "text": (str, "TEXT", ""),
    "format": (str, "text|html|markdown|xml|icu", ""),
    "stopping": (str, "true|false|never", ""),
    "tokens": (list[str], "IDS", " Such as 5,8."),
    "phrases": (list[str], "IDS", " Such as 8,9; repeat the flag for each sequence."),
    "strings": (list[str], "TEXT", " Repeat the flag for each."),
    "json": (str, "JSON", ""),
    "glossary": (Path, "FILE", " A .csv, .tsv or .xlsx table of terms."),
    "patterns": (bool, None, ""),
}
_PATTERN = flag(
    "REGEX", "Protect what this matches. Repeat the flag for each.", panel="Generation: constraints"
)


def with_generation_flags(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Make a decorator that gives a command a flag for each generation option, but for those `without`.

    The command's `**options` receives the ones that were given, validated. A parameter whose type is a
    dataclass, such as `ModelFlags`, likewise becomes one flag for each of its fields.
    """
    options = [option for name, option in OPTIONS.items() if name not in without]

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]

        @functools.wraps(command)
        def flagged(**arguments: Any) -> None:
            passed = {each.name: _take_argument(each, arguments) for each in own}
            command(**passed, **_given_options(arguments))

        parameters = [flat.replace(kind=flat.KEYWORD_ONLY) for each in own for flat in _flattened(each)]
        parameters += map(_option_parameter, options)
        parameters += [] if "protect" in without else [_parameter("protect_pattern", list[str], _PATTERN)]
        flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flagged.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return flagged

    return decorate


def _flattened(parameter: Parameter) -> Iterable[Parameter]:
    """List a parameter's flags: the fields of a dataclass, or else the parameter itself."""
    group = parameter.annotation
    return inspect.signature(group).parameters.values() if is_dataclass(group) else [parameter]  # type: ignore[arg-type]


def _take_argument(parameter: Parameter, arguments: dict[str, Any]) -> Any:
    """Remove one parameter's flags from the parsed arguments, and return its value."""
    values = {each.name: arguments.pop(each.name) for each in _flattened(parameter)}
    return parameter.annotation(**values) if is_dataclass(parameter.annotation) else values[parameter.name]  # type: ignore[operator]


def _parameter(name: str, parsed: Any, option: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[parsed | None, option])


def _option_parameter(field: Field[Any]) -> Parameter:
    parsed, metavar, hint = _KINDS[field.metadata["kind"].name]
    name = flag_for(field.name)
    names = f"{name}/--no-{name.removeprefix('--')}" if parsed is bool else name
    panel = None if EVERYDAY in field.metadata["facts"] else f"Generation: {field.metadata['group'].lower()}"
    option = flag(metavar, with_flags(field.metadata["help"]) + hint, names, panel=panel, show_default=False)
    return _parameter(field.name, parsed, option)


def _given_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Parse the generation flags that the user typed into a dict of validated generation options."""
    if patterns := flags.pop("protect_pattern", None):
        flags["protect"] = [True, *patterns] if flags["protect"] else patterns
    if flags.get("glossary"):
        flags["glossary"] = _read_glossary(flags)
    return {name: _parse(OPTIONS[name], value) for name, value in flags.items() if value not in (None, [])}


def _parse(field: Field[Any], value: Any) -> Any:
    """Turn what was typed for a flag into its option's value, and validate it."""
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
    """Parse ids that are separated by commas or spaces, or a JSON list of them."""
    try:
        if text.lstrip().startswith("["):
            return list(json.loads(text))
        return [int(part) for part in text.replace(",", " ").split()]
    except (ValueError, RecursionError):
        raise OptionError(f"{flag_for(name)} takes token ids such as 5,8, not {text!r}.") from None
