"""Name graders, and word their reasons."""

import string
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from replaybox._data.outcome import Outcome
from replaybox._values import describe, render
from replaybox._values.diff import MISSING

type Verdict = tuple[bool, str]
type Check = Callable[[Outcome], Verdict]

_LONGEST_NAME = 80
_LONGEST_VALUE = 200
_MOST_FAULTS = 3
_INSIDE_A_WORD = string.ascii_letters + string.digits + string.punctuation.replace("'", "").replace('"', "")


def named[F: Callable[..., Any]](name: str, *, guard: bool = False, slow: bool = False) -> Callable[[F], F]:
    """Give a grader the name that reports show, and the marks that the runner reads."""
    if len(name) > _LONGEST_NAME:
        # Grades are told apart by name, so two long names must not shorten to the same one.
        name = f"{_cut(name, _LONGEST_NAME - 13)}#{zlib.crc32(name.encode(errors='replace')):08x})"

    def mark(grader: F) -> F:
        grader.__name__ = grader.__qualname__ = name
        vars(grader).update(guard=guard, slow=slow)
        return grader

    return mark


def spelled(value: Any) -> str:
    """A value in full, the same in every process: no addresses, and sets in order."""
    if value is MISSING:
        return "nothing"
    if callable(value):
        return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"
    if type(value) is dict:
        return f"{{{', '.join(f'{key!r}: {spelled(item)}' for key, item in value.items())}}}"
    if type(value) is list:
        return f"[{', '.join(map(spelled, value))}]"
    return render(describe(value))


def shown(value: Any) -> str:
    """A value, short enough for a reason."""
    text = spelled(value)
    return text if len(text) <= _LONGEST_VALUE else _cut(text, _LONGEST_VALUE)


def _cut(text: str, length: int) -> str:
    # Between words: redaction comes later, and would not recognise the first half of a secret.
    return f"{text[:length].rstrip(_INSIDE_A_WORD)}..."


def call_text(tool: str, arguments: Mapping[str, Any], spell: Callable[[Any], str] = shown) -> str:
    return f"{tool}({', '.join(f'{name}={spell(value)}' for name, value in arguments.items())})"


def verdict(faults: Sequence[str]) -> Verdict:
    """A pass if there are no faults, else a failure that gives the first few."""
    more = f"; and {len(faults) - _MOST_FAULTS} more" if len(faults) > _MOST_FAULTS else ""
    return not faults, "; ".join(faults[:_MOST_FAULTS]) + more
