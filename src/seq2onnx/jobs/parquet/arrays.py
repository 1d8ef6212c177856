"""Converts Arrow's arrays and scalars to Python values, and loses nothing on the way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from seq2onnx.errors import InputError

_OUT_OF_RANGE = "<value out of range"  # what Arrow makes of a date that it cannot print


def is_text(kind: Any) -> bool:
    """Tell whether an Arrow type holds strings. A column of nulls alone counts too."""
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def unwrap(value: Any) -> object:
    """Convert an Arrow scalar one level deep: a struct, map or list to a dict, and a string to `str`.

    Bytes that are not UTF-8 become surrogates, since writers may not check.
    """
    if not isinstance(value, pa.Scalar):
        return value
    if not value.is_valid:
        return None
    if isinstance(value, pa.DictionaryScalar | pa.ExtensionScalar):
        return unwrap(value.value)
    if isinstance(value, pa.StructScalar):
        return {field.name: value[index] for index, field in enumerate(value.type)}
    if isinstance(value, pa.MapScalar):
        return {str(entry[0].as_py()): entry[1] for entry in value.values}
    if isinstance(value, pa.ListScalar):
        return {str(index): each for index, each in enumerate(value.values)}
    return value.as_buffer().to_pybytes().decode(errors="surrogateescape") if is_text(value.type) else value


def leaves(array: Any) -> Iterator[Any]:
    """Yield the flat arrays inside an array of structs, lists or maps, or else the array itself."""
    if pa.types.is_struct(array.type):
        children = array.flatten()
    elif pa.types.is_nested(array.type):
        children = [array.values]
    else:
        children = []
        yield array
    for child in children:
        yield from leaves(child)


def python_values(column: Any, name: str) -> list[object]:
    """Convert an Arrow column to a list of Python values. Times that Python cannot hold become text."""
    if is_text(column.type):
        plain = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        encoded = plain.cast(pa.large_binary()).to_pylist()
        return [None if data is None else data.decode(errors="replace") for data in encoded]
    try:
        for leaf in leaves(column):
            if leaf.type == pa.time64("ns"):
                leaf.cast(pa.time64("us"))  # this raises where to_pylist would drop nanoseconds
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # Python's times lack nanoseconds, and years after 9999
        return _printed(column, name)


def _printed(column: Any, name: str) -> list[object]:
    refusal = InputError(
        f"The column {name!r} holds {column.type} values that only Parquet can keep. "
        "Give --output a name that ends in .parquet."
    )
    try:
        texts = column.cast(pa.string()).to_pylist()
    except pa.ArrowException as error:
        raise refusal from error
    if any(text and text.startswith(_OUT_OF_RANGE) for text in texts):
        raise refusal
    return list(texts)
