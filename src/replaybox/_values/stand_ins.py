"""Give a hidden number, UUID or date a made-up value of its own type, and know that value when the agent passes it on.

Most spell out the digest of their placeholder. Floats, dates and datetimes have no room for it, so they are remembered.
"""

import re
from collections.abc import Callable
from datetime import date, datetime, timedelta
from itertools import count
from uuid import UUID

from replaybox._values.forms import Json

MARK = "REDACTED-"
_NUMBER = "73273800"
_UUID = "5ec2e7ed-0000-"
TAGS = ("$int", "$decimal", "$uuid", "$float", "$date", "$datetime")
_YEAR_1000, _DAYS_IN_500_YEARS = 364_878, 182_000
_MICROSECONDS = 732738
_UTC_OFFSET = re.compile(r"(?=[+-]\d\d:\d\d$)")
_remembered: dict[str, str] = {}
_STAND_IN = re.compile(
    rf"{_NUMBER}(?P<number>[01]\d{{24}})|5ec2e7ed-?0000-?(?P<uuid>[0-9a-f]{{4}}-?[0-9a-f]{{4}}-?[0-9a-f]{{12}})"
    rf"|{_NUMBER}\.\d+|1[0-4]\d\d-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d\.{_MICROSECONDS})?"
)


def number_for(text: str) -> str:
    """The text of a stored number, or that of its stand-in if it is a placeholder."""
    return f"{_NUMBER}{int(text.removeprefix(MARK), 16):025}" if str(text).startswith(MARK) else text


def uuid_for(text: str) -> UUID:
    return UUID(text.replace(MARK, _UUID))


def float_for(text: str) -> float:
    if not str(text).startswith(MARK):
        return float(text)
    return _unused(text, lambda number: float(f"{_NUMBER}.{number % 10**6:06}1"))


def date_for(text: str) -> date:
    if not text.startswith(MARK):
        return date.fromisoformat(text)
    return _unused(text, lambda number: date.fromordinal(_YEAR_1000 + number % _DAYS_IN_500_YEARS))


def split_offset(moment: str) -> tuple[str, str]:
    """A hidden datetime keeps its offset from UTC, so that it can still be compared with others."""
    local, *offset = _UTC_OFFSET.split(moment)
    return local, "".join(offset)


def moment_for(text: str) -> str:
    """The text of a stored datetime, or that of its stand-in if it starts with a placeholder."""
    if not text.startswith(MARK):
        return text
    placeholder, offset = split_offset(text)
    start = datetime.fromordinal(_YEAR_1000).replace(microsecond=_MICROSECONDS)
    seconds = _DAYS_IN_500_YEARS * 24 * 60 * 60
    local = _unused(placeholder, lambda number: start + timedelta(seconds=number % seconds))
    return local.isoformat() + offset


def _unused[T](placeholder: str, make: Callable[[int], T]) -> T:
    """A value that stands for no other placeholder."""
    values = map(make, count(int(placeholder.removeprefix(MARK), 16)))
    return next(value for value in values if _remembered.setdefault(str(value), placeholder) == placeholder)


def in_data(data: Json) -> Json:
    """Encoded data with the placeholder for each stand-in."""
    if type(data) is float:
        return {"$float": _remembered[str(data)]} if str(data) in _remembered else data
    if type(data) is dict:
        return {to_placeholders(key): in_data(item) for key, item in data.items()}
    if type(data) is list:
        return [in_data(item) for item in data]
    return to_placeholders(data) if type(data) is str else data


def might_be_in(text: str) -> bool:
    return _NUMBER in text or _UUID[:8] in text or bool(_remembered and _STAND_IN.search(text))


def to_placeholders(text: str) -> str:
    """The text with the placeholder for each stand-in."""

    def placeholder(match: re.Match[str]) -> str:
        if not match.lastgroup:
            return _remembered.get(match[0].replace("T", " "), match[0])
        return MARK + (f"{int(match['number']):020x}" if match["number"] else match["uuid"].replace("-", ""))

    return _STAND_IN.sub(placeholder, text) if might_be_in(text) else text
