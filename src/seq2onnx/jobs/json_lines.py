"""Reads JSON Lines files. Values are never converted, so 1.10 and a 30-digit id come out as typed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from seq2onnx.errors import InputError
from seq2onnx.jobs.lines import BYTE_ORDER_MARK, InputFile, Line
from seq2onnx.jobs.nested import check_path, first_step, text_at
from seq2onnx.jobs.rows import Row, Sheet, find_column, fold

_MAX_NAMES = 16_384  # a spreadsheet's columns
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_BETWEEN = re.compile(r"[\s,:]*")


def read_json_lines(file: InputFile, column: str | None) -> Sheet:
    """Open a JSON Lines file as a job's input. A first pass gathers field names, as any row may add one."""
    found: dict[str, None] = {}
    first_problem = None
    for line in _filled_lines(file):
        fields = _parse(line)
        if isinstance(fields, str):
            first_problem = first_problem or f"Line {line.number}: {fields}"
        else:
            found.update(dict.fromkeys(fields))
        if len(found) > _MAX_NAMES:
            raise InputError(f"{file.path} has over {_MAX_NAMES:,} field names. Nest the ones that vary.")
    if first_problem and not found:
        raise InputError(f"{file.path} is not JSON Lines. {first_problem}")
    names = list(found)
    chosen = _choose_field(file, names, column) if names else column or ""
    return Sheet(names, chosen, lambda: (_row(line, chosen) for line in _filled_lines(file)))


def _choose_field(file: InputFile, names: list[str], wanted: str | None) -> str:
    """Return the dotted path of the JSON field that holds the input text, such as translation.en."""
    rest = ""
    if wanted is not None:
        wanted, rest = first_step(names, wanted) or (wanted, "")
    # Rows may spell the name differently, and each row is searched for it.
    spellings = {fold(name): name for name in reversed(names)}
    if wanted is not None and wanted in names:
        spellings[fold(wanted)] = wanted
    distinct = [name for name in names if spellings[fold(name)] == name]
    root = distinct[find_column(distinct, wanted, file.path)]
    path, folded = f"{root}.{rest}" if rest else root, fold(root)
    objects = (fields for fields in map(_parse, _filled_lines(file)) if isinstance(fields, dict))
    holders = ({name: each[name] for name in each if fold(name) == folded} for each in objects)
    check_path(holders, path, _unwrap, file.path)
    return path


def cells_of(typed: str) -> dict[str, str]:
    """Turn a valid JSON object into table cells: a string's text, nothing for null, and the rest as typed."""
    cells, position = {}, _skip(typed, 1)
    while typed[position] != "}":
        name, position = _DECODER.raw_decode(typed, position)
        start = _skip(typed, position)
        value, end = _DECODER.raw_decode(typed, start)
        if isinstance(value, str | None):
            cells[name] = value or ""
        else:
            cells[name] = typed[start:end]
        position = _skip(typed, end)
    return cells


def _skip(typed: str, position: int) -> int:
    match = _BETWEEN.match(typed, position)
    return match.end() if match else position


def _filled_lines(file: InputFile) -> Iterator[Line]:
    lines = (line._replace(text=line.text.lstrip(BYTE_ORDER_MARK)) for line in file.lines())
    return (line for line in lines if line.problem or line.text.strip())


def _parse(line: Line) -> dict[str, object] | str:
    """Return a line's fields, or a message that says what is wrong with the line."""
    try:
        fields = _DECODER.decode(line.text.strip())
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return line.problem or f"It is not valid JSON ({cause}). Write one object on each line."
    except RecursionError:
        return "It is nested too deeply. Flatten it."
    return fields if isinstance(fields, dict) else 'It is not an object. Write it like {"text": "..."}.'


def _row(line: Line, column: str) -> Row:
    fields = _parse(line)
    if isinstance(fields, str):
        return Row(line.number, [], problem=fields, json="{}")
    text, problem = text_at(fields, column, _unwrap)
    return Row(line.number, [], text, line.problem or problem, json=line.text.strip())


def _unwrap(value: object) -> object:
    return {str(index): each for index, each in enumerate(value)} if isinstance(value, list) else value
