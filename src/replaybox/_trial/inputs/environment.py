"""Find the environment variables that may select a tool's answer.

Libraries read many of the machine's. So one counts only if the user's code names it, or if the agent itself has set it
and something then reads it for the tool. `digests` says how their values are compared.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._isolation import patches
from replaybox._isolation.callers import Unintercepted, caller, recording_call
from replaybox._isolation.control import TrialControl
from replaybox._isolation.patches import Patch
from replaybox._trial.inputs.reach import Reach
from replaybox._trial.inputs.source import is_users_doing

VARIABLE = "environ."
"""In `given`, the start of a variable's name."""
OF_THE_RUN = re.compile(
    r"(?i)(USER(NAME)?|LOGNAME|TERM|LANG|LC_\w+|CI|PYTHON\w+|traceparent|tracestate|baggage"
    r"|([^=]*[-_])?(PATH|PORT|DEBUG|LOG[-_]?LEVEL|(REQUEST|CORRELATION|TRACE|RUN)[-_]?ID))="
)
"""The start of a setting, as `name=value`, that describes the machine or the run."""

set_by_agent: WeakKeyDictionary[TrialControl, set[str]] = WeakKeyDictionary()
set_by_backend: set[str] = set()
"""What `setup` or a tool sets is the backend's state, and is not there in replay."""


@cache
def watch_writes() -> None:
    patches.register("os", lambda os: [Patch(os._Environ, "__setitem__", _set)])


@cache
def watch_reads() -> None:
    patches.register("os", lambda os: [Patch(os._Environ, "__getitem__", _get)])


def _set(original: Callable[..., None], environ: object, name: Any, value: Any) -> None:
    original(environ, name, value)
    here = caller.get()
    if isinstance(here, Unintercepted) and not here.grading:
        set_by_backend.add(name)
    elif isinstance(here, TrialControl) and type(name) is str and is_users_doing():
        set_by_agent.setdefault(here, set()).add(name)


def _get(original: Callable[..., Any], environ: object, name: Any) -> Any:
    if seen := recording_call():
        seen.variables_read.add(name)
    return original(environ, name)


def named_by(reach: Reach) -> list[str]:
    """Those that the code reads, and those that are set here and whose name it passes on, to a helper or a library."""
    return [*sorted(reach.environment), *(name for name in _possible_names(reach) if name in os.environ)]


def built_by(reach: Reach, read: Iterable[str]) -> list[str]:
    """Those of the variables that were read whose names the code may have built."""
    return [name for pattern in reach.variable_patterns for name in read if fnmatchcase(str(name), pattern)]


@lru_cache(maxsize=1024)
def _possible_names(reach: Reach) -> frozenset[str]:
    mentioned = reach.attributes - reach.only_logged
    names = {name for name in mentioned if name.isupper() and name.isidentifier()}
    for namespace, name in reach.globals:
        kind = value if isinstance(value := namespace.get(name), type) else type(value)
        if issubclass(kind, getattr(sys.modules.get("pydantic_settings"), "BaseSettings", ())):
            prefix, fields = kind.model_config["env_prefix"], kind.model_fields  # type: ignore[attr-defined]
            names |= {(prefix + field).upper() for field in mentioned.intersection(fields)}
    return frozenset(names.difference(reach.environment, reach.unused_variables))


@contextmanager
def put_back(values: Mapping[str, str | None]) -> Iterator[None]:
    """Give variables their earlier values for a while."""
    today = {name: now for name, then in values.items() if (now := os.environ.get(name)) != then}
    _put({name: values[name] for name in today})
    try:
        yield
    finally:
        _put(today)


def _put(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        with caller.set(None):
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
