"""Read a date as people and spreadsheets write it, provided that it can be read in only one way."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

_DATES = ("%Y %m %d", "%d %m %Y", "%m %d %Y")
_NAMED_DATES = [order.replace("%m", month) for order in _DATES for month in ("%b", "%B")]
_WEEKDAY = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b", re.IGNORECASE)
_TIMES = [time + zone for time in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p") for zone in ("", "%z")]
_TIME_START = re.compile(r"(?<=[\sT])(?=\d{1,2}:\d\d)")
_SEPARATORS = re.compile(r"(?:(?<=\d)(?:st|nd|rd|th|T$)|(?<=[Ss]ep)t\b|[\s,./年月日-])+")


def readings(text: str) -> list[datetime]:
    """Every moment that the text could mean. The year must have four digits, and a zone is an offset, Z or UTC."""
    with suppress(ValueError):
        return [datetime.fromisoformat(text)]
    day, *rest = _TIME_START.split(text, maxsplit=1)
    weekday = _WEEKDAY.match(day)
    days = _parsed(_SEPARATORS.sub(" ", day[weekday.end() if weekday else 0 :]).strip(), [*_DATES, *_NAMED_DATES])
    days = [each for each in days if not weekday or each.ctime()[:3] == weekday[1].title()]
    times = _parsed("".join(rest[0].split()).replace("UTC", "Z") if rest else "0:00", _TIMES)
    return sorted({datetime.combine(day, time.timetz()) for day in days for time in times})


def _parsed(text: str, formats: Iterable[str]) -> list[datetime]:
    found = []
    for each in formats:
        with suppress(ValueError):
            found.append(datetime.strptime(text, each))
    return found
