"""What the writing and the reading half of the codec agree on."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

type Json = Any
type Fields = dict[str, Any]

MAX_DEPTH = 128
MAX_SIZE = 100_000_000
INT_LIMIT = 2**63
ATOMS = frozenset({str, int, float, bool, type(None)})

when_unusable: list[Callable[[Any], None]] = []
"""Each is given the error of a rebuilt value that was asked for what it does not hold, and may stop the trial."""


class Writer(Protocol):
    """Encodes the parts of an object."""

    may_read_streams: bool

    def value(self, value: object) -> Json: ...

    def fields(self, fields: Mapping[Any, object]) -> Fields:
        """Encode a mapping, whose entries can then sit beside "$class"."""

    def loosely(self, value: object) -> Json:
        """Encode a part that is not worth refusing the whole for: what cannot be stored is described."""


class Form(NamedTuple):
    """How the instances of one class are stored.

    `build` takes the decoded fields and, apart from them, the decoded "$" entries. It must not call the class's own
    `__init__`, validators or hooks: they ran when the tool made the value, and a cassette must not choose code to run.
    """

    take_apart: Callable[[Any, Writer], Fields]
    build: Callable[[dict[Any, Any], Fields], Any]


class Refusal(Exception):
    """A part cannot be stored. The containers that this passes on its way out add their keys to `path`."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem = problem
        self.fix = fix
        self.path: list[object] = []
