"""Reads a workbook cell's value and text, as far as its number format decides them.

A format is applied where it gives a number its meaning: dates, and codes such as 00123. Formats that only
round or decorate, such as 0.0% or a currency, are not, so that no digit is lost.
"""

from __future__ import annotations

import datetime
import operator
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel

from seq2onnx.jobs.values import as_text
from seq2onnx.jobs.workbooks.sheet_xml import unescape_controls

# The built-in date formats of East Asian and Thai editions, which openpyxl does not know.
_LOCAL_DATE_FORMATS = {*range(27, 37), *range(50, 59), *range(71, 82)}
_MAX_FORMAT_CHARACTERS = 255  # Excel's limit
_FALSE_LEAP_DAY = 60  # Excel counts 29 February 1900
# Quoted text, a colour, condition or locale in brackets, a character with its escape, or any other character.
_TOKEN = re.compile(r'"[^"]*"|\[[^\[\]]*\]|[\\_*].|.', re.DOTALL)
_CONDITION = re.compile(r"\[([<>=]{1,2})([0-9]+)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}
_DIGITS = ("0", "#", "?")
_NOT_IN_CODES = set(".,%/Ee@")  # decimals, thousands, percentages, fractions, exponents and text


def read_cell(cell: Any, epoch: datetime.datetime) -> tuple[object, str]:
    """Return a cell's value and its text. The cell must hold a date as its serial number."""
    value = cell.value
    if isinstance(value, str):
        value = unescape_controls(value)
    elif type(value) in (int, float):
        code = _format_of(cell)
        if _is_date(code):
            return _date(value, code, epoch)
        value = _padded(value, code) or value
    return value, as_text(value)


def _format_of(cell: Any) -> str:
    try:
        is_local_date = cell.style_array.numFmtId in _LOCAL_DATE_FORMATS
        return "yyyy-mm-dd" if is_local_date else str(cell.number_format)[:_MAX_FORMAT_CHARACTERS]
    except IndexError:  # some programs refer to a style that they never wrote
        return "General"


_is_date = lru_cache(is_date_format)


def _date(serial: float, code: str, epoch: datetime.datetime) -> tuple[object, str]:
    """Convert an Excel serial number to a date or duration and its text. 20240105 and such stay numbers."""
    with suppress(OverflowError, ValueError):
        if is_timedelta_format(code):
            duration = from_excel(serial, epoch, timedelta=True)
            return duration, _hours(duration)
        if serial >= 0 and not (epoch == WINDOWS_EPOCH and int(serial) == _FALSE_LEAP_DAY):
            value = from_excel(serial, epoch)
            shows_time = any(token in "hHsS" for token in _sections(code)[0])
            is_day = serial >= 1 and serial % 1 == 0 and not shows_time
            return value, as_text(value.date() if is_day else value)
    return serial, as_text(serial)


def _hours(duration: datetime.timedelta) -> str:
    """Write a duration as a spreadsheet reads it: 26:00:00, and not "1 day, 2:00:00"."""
    hours, rest = divmod(abs(duration), datetime.timedelta(hours=1))
    return f"{'-' if duration.days < 0 else ''}{hours}{str(rest).removeprefix('0')}"


def _padded(number: float, code: str) -> str | None:
    """Return a whole number as its format shows it, if that is a format with leading zeros."""
    if number < 0 or number % 1 != 0:
        return None
    tokens = next((section for section in _sections(code) if _applies(section, number)), [])
    places = [token for token in tokens if token in _DIGITS]
    if "0" not in places[:-1] or _NOT_IN_CODES.intersection(tokens):
        return None
    digits = str(int(number)).zfill(len(places) - places.index("0"))
    # Digits fill the places from the right, and the first place takes any that are left over.
    shares = [""] * (len(places) - len(digits)) + list(digits)
    surplus = len(shares) - len(places)
    filling = iter(["".join(shares[: surplus + 1]), *shares[surplus + 1 :]])
    return "".join(next(filling) if token in _DIGITS else _literal(token) for token in tokens).strip()


@lru_cache
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _applies(section: list[str], number: float) -> bool:
    conditions = filter(None, map(_CONDITION.fullmatch, section))
    return all(_COMPARISONS.get(found[1], operator.ne)(number, int(found[2])) for found in conditions)


def _literal(token: str) -> str:
    if token[0] in "[_*":  # a colour, condition or locale, or spacing
        return ""
    return token[1:-1] if token[0] == '"' else token[-1]
