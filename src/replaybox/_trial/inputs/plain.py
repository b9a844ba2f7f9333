"""Tell plain values from handles, and write them so that they are equal on every machine."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from pathlib import Path, PurePath
from uuid import UUID

from pydantic import BaseModel

from replaybox._files import project_root
from replaybox._trial.inputs.reach import digest

_SCALARS = (type(None), str, bytes, int, float, Decimal, Fraction, date, time, timedelta, UUID, Enum, PurePath)
_LOOPBACK_PORT = re.compile(r"(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):\d+")
_ABSOLUTE_PATH = re.compile(r"(^|^file:(?://)?|=|:///)((?:/|[A-Za-z]:[\\/])[^\n]*)")


def is_plain(value: object) -> bool:
    """Whether it is data that cannot change."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS) or (isinstance(value, frozendict) and all(map(is_plain, value.values())))


def digest_of(value: object) -> str:
    """Cassettes hold only this, since a value that was never an argument may be private."""
    return _digest_of_simple(value) if type(value) in (str, int, bool) else digest(_text(value))


@lru_cache(maxsize=1024, typed=True)
def _digest_of_simple(value: object) -> str:
    return digest(_text(value))


def _text(value: object, depth: int = 20) -> str:
    if isinstance(value, Enum):
        return value.name or str(value.value)  # An empty flag has no name.
    if isinstance(value, str | PurePath):
        return repr(portable(str(value)))
    if type(value) is tuple and len(value) == 2 and _LOOPBACK_PORT.fullmatch(f"{value[0]}:{value[1]}"):
        return "localhost"
    if isinstance(value, _SCALARS):
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    elif isinstance(value, BaseModel):
        value = dict(value)
    if depth and isinstance(value, Mapping):
        return str(sorted((_text(key, depth - 1), _text(each, depth - 1)) for key, each in value.items()))
    if depth and isinstance(value, list | tuple | set | frozenset):
        items = [_text(each, depth - 1) for each in value]
        return str(items if isinstance(value, list | tuple) else sorted(items))
    return type(value).__name__


def portable(text: str) -> str:
    """Without a loopback port, and with an absolute path cut down to what does not depend on the machine."""
    text = _LOOPBACK_PORT.sub("localhost", text)
    return _ABSOLUTE_PATH.sub(lambda found: found[1] + _portable_path(Path(os.path.normpath(found[2]))), text)


def _portable_path(path: Path) -> str:
    if path.is_relative_to(root := project_root(Path.cwd())):
        return path.relative_to(root).as_posix()
    if path.is_relative_to(temporary := tempfile.gettempdir()):
        # A temporary folder's name is random, and pytest's lies two levels further down, or three under xdist.
        parts = [part for part in path.relative_to(temporary).parts if not part.startswith("popen-gw")]
        return "/".join(parts[3:] if parts and parts[0].startswith("pytest-of-") else parts[1:])
    return path.relative_to(Path.home()).as_posix() if path.is_relative_to(Path.home()) else path.as_posix()
