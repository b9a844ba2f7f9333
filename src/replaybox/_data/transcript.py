"""The events of a trial, in the form in which they are both graded and stored."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any, Literal

import msgspec

from replaybox._cassette.lines import Answer, storable_text, value_in
from replaybox._listing import clip
from replaybox._values import Json, decode, render
from replaybox._values.diff import MISSING, Path, dotted
from replaybox._values.walk import KEY

Source = Literal["cassette", "live", "stub", "always_run", "simulator", "fault", "miss"]


class Effect(msgspec.Struct, gc=False):
    """What a tool answered before a fault took the answer's place."""

    source: Source
    answer: Answer


class Call(msgspec.Struct, tag="call", omit_defaults=True, gc=False):
    """One call of a tool, an HTTP endpoint or an MCP server."""

    tool: str
    encoded_args: dict[str, Json] = msgspec.field(name="args")
    source: Source
    """Where the answer came from."""
    write: bool = False
    answer: Answer | None = None
    """None if the trial was stopped before the call had one."""
    inner_writes: list[Call] | None = None
    """The writes that the tool called in its turn. They have no answers."""
    fault: str = ""
    """The name of the fault that struck it."""
    effect: Effect | None = None
    """Set if it took effect all the same."""

    @property
    def effective(self) -> Call:
        """The call as the backend saw it. Its source stays `fault` if it never got there."""
        effect = self.effect
        return msgspec.structs.replace(self, source=effect.source, answer=effect.answer) if effect else self

    @property
    def args(self) -> dict[str, Any]:
        """The arguments by name, with defaults filled in."""
        args: dict[str, Any] = decode(self.encoded_args, lenient=True)
        return args

    @property
    def result(self) -> Any:
        """What the tool returned; for a generator, the list of what it yielded."""
        raw = self.answer and (self.answer.yields or self.answer.result)
        return value_in(raw, lenient=True) if raw else None

    @property
    def error(self) -> BaseException | None:
        """What the tool raised."""
        raw = self.answer and self.answer.error
        error: BaseException | None = value_in(raw, lenient=True) if raw else None
        return error

    def __str__(self) -> str:
        return call_text(self.tool, self.encoded_args)

    def __repr__(self) -> str:
        return f"<Call {self}>"


def is_refusal(result: object) -> bool:
    """Whether it is an MCP error result or an HTTP error status, which are answers although the call failed."""
    match result:
        case {"isError": True, "content": list()}:
            return True
        case {"status": int(status), **rest} if "headers" in rest or rest.keys() <= {"json", "text"}:
            return status >= 400
    return False


class Note(msgspec.Struct, tag="note", gc=False):
    """A line from `trial.note`."""

    text: str

    def __post_init__(self) -> None:
        self.text = storable_text(self.text)


class Message(msgspec.Struct, tag="message", gc=False):
    """A turn of the conversation with the model."""

    role: str
    text: str

    def __post_init__(self) -> None:
        self.text = storable_text(self.text)


Event = Call | Note | Message


def call_text(tool: str, args: dict[str, Json], width: int | None = None) -> str:
    return f"{tool}({', '.join(f'{name}={brief(value, width)}' for name, value in args.items())})"


def brief(data: Json, width: int | None = 80) -> str:
    return clip(render(data), width)


def difference_rows(
    found: Sequence[tuple[Path, Json, Json]], verb: str, most: int, width: int, old_verb: str = "recorded"
) -> list[str]:
    """A row for each difference: its field, and both values, cut around the first place where they differ."""
    rows = []
    for path, *values in found[:most]:
        texts = ["nothing" if value is MISSING else render(value) for value in values]
        start = sum(1 for _ in takewhile(bool, map(eq, *texts, strict=False))) - width // 4
        if start > 3 and max(map(len, texts)) > width:
            texts = [f"...{text[start:]}" for text in texts]
        old, new = (clip(text, width) for text in texts)
        steps = (str(step).removeprefix(KEY) for step in path)
        rows.append((dotted(tuple(step for step in steps if step[:1] != "$")), f"{old_verb} {old}, {verb} {new}"))
    longest = max((len(name) for name, _ in rows), default=0)
    lines = [f"{name:{longest}}  {values}" for name, values in rows]
    return lines if len(found) <= most else [*lines, f"and {len(found) - most:,} more"]
