"""The lines of a cassette. docs/file-formats.md describes them for people."""

from datetime import datetime
from hashlib import blake2b
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec
from msgspec import Raw

from replaybox._cassette.project_paths import without_roots
from replaybox._cassette.rules import Rules
from replaybox._values import Json, canonical, decode
from replaybox._values.collector import collector_paused

FORMAT_VERSION = 2
NOTHING = Raw()
VARIANT = "<variant>"
"""The argument that tells a call from an earlier one which was `given` other values."""
MODULE, FILE = "<module>", "file:"
"""In `given`, the name of the tool's own file, and the start of the name of a file that it read."""
EARLIER_WRITE = "write"
"""In `code`, this says that a write before the line has been checked with other code, and the line has not."""
_DOLLAR = ord("$")
"""Looking for a number in bytes is several times quicker than looking for bytes."""
_LARGE = 100_000
_PARTS = ("result", "yields", "error", "snapshot", "arguments")

type Stamp = dict[str, str]
"""A digest for each piece of code, and each part of the task, that an answer depends on."""
type Given = dict[str, str | None]
"""A digest for each value that a tool read besides its arguments. None for one that is the backend's own state."""

to_json = msgspec.json.Encoder().encode
from_json = msgspec.json.Decoder().decode

if TYPE_CHECKING:
    Moment = Annotated[datetime, msgspec.Meta(tz=True)]
else:
    # freezegun swaps `datetime` in every module for a subclass that msgspec refuses, but not inside an alias.
    Moment = Annotated[next(each for each in datetime.__mro__ if each.__module__ == "datetime"), msgspec.Meta(tz=True)]


class Origin(msgspec.Struct, forbid_unknown_fields=True):
    """Where an imported cassette came from."""

    file: str
    trace: str
    digest: str
    """Of its lines as they were imported."""


class Header(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The first line of a cassette."""

    replaybox: int
    clock: Moment
    recorded: Moment
    finished: bool = True
    """False until the first recording ends well."""
    edition: str = ""
    """Names a fresh recording. Only the lines that carry this name count."""
    replaces: tuple[str, ...] = ()
    """The editions before this one."""
    dropped: dict[str, int] = {}
    """The names of the lines that were dropped or replaced, each with the revision that did so."""
    imported: Origin | None = None


class Answer(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """What came back, kept as JSON text: it is decoded afresh for each call, so no caller can change it."""

    result: Raw = NOTHING
    yields: Raw = NOTHING
    error: Raw = NOTHING
    snapshot: Raw = NOTHING
    arguments: Raw = NOTHING
    """The arguments that the tool changed in place, as it left them."""
    awaited: bool = False
    """Whether `yields` came from an async generator."""

    @classmethod
    def of(cls, data: dict[str, Json], **fields: Any) -> Self:
        fields.update({part: Raw(to_json(value)) for part, value in data.items()})
        return cls(**fields)

    def data(self) -> dict[str, Json]:
        return {part: from_json(raw) for part in _PARTS if (raw := getattr(self, part))}

    def text(self) -> bytes:
        return b"\0".join([getattr(self, part) for part in _PARTS])

    def with_text_replaced(self, old: bytes, new: bytes) -> Answer:
        parts = {part: Raw(bytes(raw).replace(old, new)) for part in _PARTS if (raw := getattr(self, part))}
        return Answer(**parts, awaited=self.awaited)


class InnerWrite(msgspec.Struct, forbid_unknown_fields=True):
    """A write that a recorded tool called."""

    tool: str
    args: dict[str, Any]


class Line(Answer, forbid_unknown_fields=True):
    """A call and its answer, a snapshot, a tool's options, or a step of history that has no answer of its own."""

    tool: str = ""
    args: dict[str, Any] | None = None
    id: str = ""
    """Names a write or a change, for the lines that follow it."""
    after: str = ""
    repeat: Annotated[int, msgspec.Meta(ge=0)] = 0
    folder: str = ""
    """A digest of `trial.dir`, if the tool looked into it."""
    stubs: dict[str, list[str]] | None = None
    """The stubbed writes that the tool called, with their scopes."""
    writes: list[InnerWrite] | None = None
    files: list[str] | None = None
    """The files that the tool wrote."""
    attributes: list[str] | None = None
    """The paths to those that the tool changed, in the objects that it holds."""
    moved: str = ""
    """The fields of the snapshot that changed across this read. Only a poll may do that."""
    settled: bool = False
    """This read shows that the state had moved on since the latest write, so it is a step of history."""
    same_as: str = ""
    """This write was answered by that one, which came in another order or with other ignored values."""
    changed: bool = False
    """This read answered differently from the time before."""
    started: bool = False
    """This write was sent. Until a line with the same id answers it, nobody knows whether it took effect."""
    sample_of: str = ""
    """This is that line's answer once more, given with other ignored values. It is a step of no history."""
    ignored: dict[str, dict[str, Any]] | None = None
    """A second sample's ignored values, by the id of their write, and under "" for the call itself."""
    edition: str = ""
    revision: int = 0
    """With `edition`, this tells the line from a dropped one that a merge has brought back. See `dropped_lines`."""
    given: Given | None = None
    code: Stamp | None = None
    span: str = ""
    """Its place in the trace that it was imported from."""
    traced: str | None = None
    """Its tool was not known then, so it lacks defaults and types. This is the text that its result was read from."""
    options: Rules | None = None
    member: str = ""
    """This task of a world was seen to start in the cassette's first state."""
    state: str = ""
    """Names a large snapshot. This and the next four are only in the file: see `packing`."""
    base: str = ""
    edits: Raw = NOTHING
    """What makes this snapshot out of the one named `base`."""
    shared: str = ""
    """Names a `value`, on the line that holds it and on each call whose result it is."""
    value: Raw = NOTHING
    recording: bool = False
    """A process was appending. Only then can the last line have been cut short by a crash."""

    def name(self) -> str:
        """The same wherever the line comes to stand in the file, and however its answer is edited."""
        return self.id or step_id(self.after, self.tool, self.args or {}, f"read {self.repeat}")

    def problem(self) -> str | None:
        """What is wrong with a line whose fields each have the right type."""
        if self.result and self.tool and self.args is not None and not (self.snapshot or self.state or self.value):
            return "this step needs an `id`" if not self.id and (self.same_as or self.changed or self.started) else None
        if self.edits or self.base:
            is_whole = self.edits and self.base and self.state and not self.snapshot and self.args is None
            return None if is_whole else "`edits` go with `state` and `base`, in place of a `snapshot`"
        if self.value:
            return None if self.shared and self.args is None else "a `value` needs only its `shared` name"
        if self.state and not self.snapshot:
            return "a `state` needs `snapshot` or `edits`"
        if self.recording or self.member or self.sample_of or (self.options is not None and self.tool):
            return None
        if self.snapshot:
            is_alone = self.args is None and not (self.id or self.started)
            return None if is_alone and memoryview(self.snapshot)[0] == ord("{") else "a snapshot is one JSON object"
        if not self.tool or self.args is None:
            return "a call needs `tool` and `args`"
        if self.same_as or self.changed or self.started:
            return None if self.id else "this step needs an `id`"
        is_answered = self.result or self.shared or self.yields or self.error
        return None if is_answered else "a call needs `result`, `yields` or `error`"


def storable_text(text: str) -> str:
    """Half of a surrogate pair, such as an emoji that was cut in two, has no UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def value_in(raw: Raw, *, lenient: bool = False) -> Any:
    """A new copy of the value that one part of an answer holds."""
    if len(text := bytes(raw)) < _LARGE:
        data = from_json(text)
    else:
        with collector_paused():
            data = from_json(text)
    # Most answers are plain JSON, which has no tag to look for.
    return decode(data, lenient=lenient) if _DOLLAR in text and b'"$' in text else data


def without_variant(args: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in args.items() if name != VARIANT} if VARIANT in args else args


def step_id(after: str, tool: str, args: dict[str, Json], detail: str = "") -> str:
    """Made from content, so that recordings from two git branches agree on it."""
    return blake2b(without_roots(canonical([after, tool, args, detail])), digest_size=6).hexdigest()
