"""Reads a request's JSON into a pydantic model, and refuses a bad field in OpenAI's terms."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
import regex
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationInfo, WrapValidator
from starlette.datastructures import Headers
from starlette.types import Scope

from seq2onnx.errors import OptionError, respell
from seq2onnx.options.generation import convert
from seq2onnx.server.config import ApiError, Config

MAX_FIELDS = 256
_MAX_FIELD_SIZE = 4096  # characters or token ids
_INPUT_FIELDS = ("prompt", "messages", "sources", "targets", "texts")  # these may be of any size
# Python's Unicode normalization is quadratic in a run of combining marks, and holds the GIL throughout.
_MAX_MARKS = 255
_MARK = r"[\p{Mark}\p{Grapheme_Extend}]"
_TOO_MANY_MARKS = regex.compile(rf"(?<!{_MARK}){_MARK}{{{_MAX_MARKS + 1}}}")

_Body = TypeVar("_Body", bound="Body")


def must_be(expected: str) -> WrapValidator:
    """Build a validator that replaces pydantic's error for a field with one that says what was `expected`."""

    def validate(value: object, check: Callable[[object], object], info: ValidationInfo) -> object:
        try:
            return check(value)
        except pydantic.ValidationError:
            sent = "" if value is None else f", not {reprlib.repr(value)}"
            raise ApiError(f"{info.field_name} must be {expected}{sent}.", info.field_name) from None

    return WrapValidator(validate)


class Body(BaseModel, strict=True):
    """Holds the fields that every POST route takes. Each route's subclass adds its own.

    A generation option needs no field here, because the option's own definition checks its value.
    """

    option_of: ClassVar[Mapping[str, str]]  # the generation option that each field's name stands for

    model: str | None = None
    user: Annotated[str | None, must_be("a string")] = None  # it names the caller, and is not used

    @classmethod
    def check(cls: type[_Body], fields: dict[str, Any], config: Config) -> tuple[_Body, dict[str, Any]]:
        """Validate a request's JSON fields. Return the parsed body, and its generation options apart."""
        for name, value in fields.items():
            if name not in _INPUT_FIELDS and _is_large(value):
                message = f"{name[:100]} has over {_MAX_FIELD_SIZE:,} characters or ids. Shorten it."
                raise ApiError(message, name[:100])
        # As a null, a missing input gets its own field's message.
        body = cls.model_validate(dict.fromkeys(_INPUT_FIELDS) | fields, context=config)
        checked, own = fields | dict(body), cls.model_fields.keys() - cls.option_of.keys()
        return body, {name: checked[name] for name in fields if name not in own}

    def convert(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a request's JSON fields into validated generation options under their Python names."""
        options, sent_as = {}, dict[str, str]()
        for name, value in given.items():
            option = self.option_of.get(name, name)
            if sent_as.setdefault(option, name) != name:
                first, second = sorted((sent_as[option], name), key=len)
                raise ApiError(f"{first} and {second} mean the same. Send only one.", first)
            try:
                options[option] = convert(option, value)
            except OptionError as error:
                raise ApiError(respell(error, sent_as), name[:100]) from None
        return options


def read_fields(body: bytes) -> dict[str, Any]:
    """Parse a request's JSON body, and return its non-null fields."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON in UTF-8 ({error}).") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object that holds the request's fields.")
    if (count := len(fields)) > MAX_FIELDS:
        raise ApiError(f"The body has {count:,} fields, and this server takes {MAX_FIELDS}. Send fewer.")
    return {name: value for name, value in fields.items() if value is not None}


def bearer_key(scope: Scope) -> str | None:
    """Return the API key in a request's Authorization header, if it has one."""
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return (
        key.encode("latin-1").decode(errors="surrogateescape").strip() if scheme.lower() == "bearer" else None
    )


def refuse_many_marks(inputs: Iterable[object], name: str | None) -> None:
    """Refuse a text with a run of combining marks, such as accents, far longer than any script needs."""
    for text in inputs:
        if isinstance(text, str) and _TOO_MANY_MARKS.search(text, concurrent=True):
            raise ApiError(f"{name} has over {_MAX_MARKS} combining marks in a row. Remove them.", name)


def _is_large(value: object) -> bool:
    """Tell whether a JSON value has too many characters and items, counted at every depth."""
    size, unseen = 0, [value]
    while unseen and size <= _MAX_FIELD_SIZE:
        item = unseen.pop()
        if isinstance(item, str | list | dict):
            size += len(item)
        if isinstance(item, list | dict):
            unseen += [*item, *item.values()] if isinstance(item, dict) else item
    return size > _MAX_FIELD_SIZE


def _as_batch(value: object) -> object:
    """Put a lone text, or a lone list of token ids, in a list."""
    match value:
        case str() | [int(), *_]:
            return [value]
    return value


def check_batch(batch: Sequence[object], name: str | None, config: Config) -> None:
    """Refuse a field that has more inputs than the server takes at once, or a text that would stall it."""
    if len(batch) > config.max_inputs:
        message = f"{name} has {len(batch):,} inputs, and this server takes {config.max_inputs:,} at once."
        raise ApiError(f"{message} Send them in several requests.", name)
    refuse_many_marks(batch, name)


def _check_batch(batch: list[object], info: ValidationInfo) -> list[object]:
    assert isinstance(info.context, Config)
    check_batch(batch, info.field_name, info.context)
    return batch


# The tokenizer checks each input, and says what is wrong with it.
Inputs = Annotated[
    list[object],
    Field(min_length=1),
    BeforeValidator(_as_batch, json_schema_input_type=str | list[int] | list[str | list[int]]),
    must_be("a string, a list of token ids, or a list of either"),
    AfterValidator(_check_batch),
]
Flag = Annotated[bool, must_be("true or false")]
