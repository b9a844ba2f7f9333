"""The standard library's value types, each stored under one tag: `{"$decimal": "1.50"}`."""

import base64
import datetime as dt
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
lazy import fractions
lazy import ipaddress
lazy import zoneinfo

from replaybox._values import stand_ins
from replaybox._values.forms import Fields, Json

_SURROGATE = re.compile("([\ud800-\udfff])")
# Zones with no name of their own, which a value's repr shows all the same.
PYDANTIC_ZONE = "[tz=pydantic]"
_DATEUTIL_UTC = "[tz=dateutil]"


def write_text(text: str) -> Json:
    """The text itself, unless it holds lone surrogates, which UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return {"$str": [ord(part) if i % 2 else part for i, part in enumerate(_SURROGATE.split(text)) if part]}
    return text


def write_big_int(number: int) -> Fields:
    # Python refuses to convert between very long integers and decimal text.
    return {"$int": str(number) if number.bit_length() < 2000 else hex(number)}


def write_bytes(content: bytes) -> Fields:
    """Text where possible, so that it can be read and edited."""
    if b"\0" not in content:
        with suppress(UnicodeDecodeError):
            return {"$bytes": content.decode()}
    return {"$base64": base64.b64encode(content).decode()}


def _write_moment(moment: dt.datetime | dt.time) -> str:
    text, zone = moment.isoformat(), moment.tzinfo
    kind = type(zone).__name__
    if key := getattr(zone, "key", None) or getattr(zone, "zone", None):
        text += f"[{key}]"
    elif kind == "TzInfo":
        text += PYDANTIC_ZONE
    elif kind == "tzutc":
        text += _DATEUTIL_UTC
    elif isinstance(zone, dt.timezone) and zone.tzname(None) != dt.timezone(zone.utcoffset(None)).tzname(None):
        text += f"[name={zone.tzname(None)}]"
    return f"{text}[fold]" if moment.fold else text


def _read_moment(kind: Any, text: str) -> Any:
    stamp, *notes = text.split("[")
    moment = kind.fromisoformat(stamp)
    for note in notes:
        change = {"fold": 1} if note == "fold]" else {"tzinfo": _read_zone(f"[{note}", moment)}
        moment = moment.replace(**change)
    return moment


def _read_zone(note: str, moment: Any) -> Any:
    if note == PYDANTIC_ZONE:
        core = sys.modules.get("pydantic_core")
        return core.TzInfo(moment.utcoffset().total_seconds()) if core else moment.tzinfo
    if note == _DATEUTIL_UTC:
        zones = sys.modules.get("dateutil.tz")
        return zones.tzutc() if zones else moment.tzinfo
    if note.startswith("[name="):
        return dt.timezone(moment.utcoffset(), note[len("[name=") : -1])
    return zoneinfo.ZoneInfo(note[1:-1])


def _write_path(tag: str) -> Callable[[Any], Fields]:
    return lambda path: {tag: write_text(path.as_posix())}


# By package and class name, so that a type's module need not be imported to recognise it.
WRITERS: dict[str, Callable[[Any], Fields]] = {
    "builtins.bytes": write_bytes,
    "builtins.bytearray": lambda value: {"$bytearray": write_bytes(bytes(value))},
    "builtins.complex": lambda value: {"$complex": repr(value)},
    "datetime.date": lambda value: {"$date": value.isoformat()},
    "datetime.datetime": lambda value: {"$datetime": _write_moment(value)},
    "datetime.time": lambda value: {"$time": _write_moment(value)},
    "datetime.timedelta": lambda value: {"$timedelta": [value.days, value.seconds, value.microseconds]},
    "datetime.timezone": lambda value: {"$timezone": _write_moment(dt.time(tzinfo=value))},
    "decimal.Decimal": lambda value: {"$decimal": str(value)},
    "fractions.Fraction": lambda value: {"$fraction": [str(value.numerator), str(value.denominator)]},
    "pathlib.PosixPath": _write_path("$path"),
    "pathlib.WindowsPath": _write_path("$path"),
    "pathlib.PurePosixPath": _write_path("$posixpath"),
    "pathlib.PureWindowsPath": _write_path("$windowspath"),
    "uuid.UUID": lambda value: {"$uuid": str(value)},
    "zoneinfo.ZoneInfo": lambda value: {"$zone": value.key},
}
WRITERS["freezegun.FakeDate"] = WRITERS["datetime.date"]
WRITERS["freezegun.FakeDatetime"] = WRITERS["datetime.datetime"]
for _version in ("IPv4", "IPv6"):
    WRITERS[f"ipaddress.{_version}Address"] = lambda value: {"$ip": str(value)}
    WRITERS[f"ipaddress.{_version}Network"] = lambda value: {"$network": str(value)}
    WRITERS[f"ipaddress.{_version}Interface"] = lambda value: {"$interface": str(value)}

# Each is given the decoded content of its tag. The lambdas keep the lazy imports from loading until they are needed.
READERS: dict[str, Callable[[Any], Any]] = {
    "$base64": lambda text: base64.b64decode(text, validate=True),
    "$bytearray": lambda content: bytearray(memoryview(content)),
    "$bytes": str.encode,
    "$complex": complex,
    "$date": stand_ins.date_for,
    "$datetime": lambda text: (
        _read_moment(dt.datetime, text) if "[" in text else dt.datetime.fromisoformat(stand_ins.moment_for(text))
    ),
    "$decimal": lambda text: Decimal(stand_ins.number_for(text)),
    "$float": stand_ins.float_for,
    "$fraction": lambda parts: fractions.Fraction(*map(int, parts)),
    "$int": lambda text: int(stand_ins.number_for(text), 0),
    "$interface": lambda text: ipaddress.ip_interface(text),
    "$ip": lambda text: ipaddress.ip_address(text),
    "$network": lambda text: ipaddress.ip_network(text),
    "$path": Path,
    "$posixpath": PurePosixPath,
    "$str": lambda parts: "".join(chr(part) if isinstance(part, int) else part for part in parts),
    "$time": lambda text: _read_moment(dt.time, text),
    "$timedelta": lambda parts: dt.timedelta(*parts),
    "$timezone": lambda text: _read_moment(dt.time, text).tzinfo,
    "$uuid": stand_ins.uuid_for,
    "$windowspath": PureWindowsPath,
    "$zone": lambda key: zoneinfo.ZoneInfo(key),
}
