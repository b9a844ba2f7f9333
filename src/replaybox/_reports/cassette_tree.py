"""Draw a cassette as a tree of states: the writes as branches, the reads under each.

It shows the file as it was recorded, so it needs no suite. Nothing here recurses: a cassette may be thousands of
writes deep.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from replaybox._cassette.file import CassetteFile, Numbered
from replaybox._cassette.lines import Line as Stored
from replaybox._cassette.lines import from_json
from replaybox._cassette.rules import Rules
from replaybox._data.transcript import call_text
from replaybox._files import shown
from replaybox._reports.numbers import count
from replaybox._reports.terminal import Line, clip, one_line
from replaybox._reports.transcript import answer_text
from replaybox._values import render

_DEEPEST_INDENT = 12
_UNICODE = ("├─ ", "└─ ", "│  ")
_ASCII = ("+- ", "`- ", "|  ")


@dataclass(slots=True)
class _State:
    """The world after `step`, or at the start."""

    number: int = 0
    step: Stored | None = None
    parent: _State | None = None
    depth: int = 0
    reads: Numbered = field(default_factory=list)
    branches: list[_State] = field(default_factory=list)


def cassette_lines(path: Path, *, width: int | None, ascii_only: bool = False) -> Iterator[Line]:
    """`width` cuts each argument and answer."""
    file = CassetteFile(path)
    stored = file.read()
    states = _states(file, stored)
    header = file.header
    writes = sum(bool(state.step and not state.step.changed) for state in states.values())
    reads = sum(line.args is not None for state in states.values() for _, line in state.reads)
    yield (shown(path), "bold"), (f": {count(reads, 'read')}, {count(writes, 'write')}", "")
    unfinished = "" if header.finished else "; its first recording never finished"
    yield [(f"clock {header.clock.isoformat()}, recorded {header.recorded:%Y-%m-%d}{unfinished}", "")]
    for tool, rules in {line.tool: line.options for _, line in stored if line.options is not None}.items():
        yield [(f"  {one_line(tool)}: {_options(rules)}", "dim")]
    yield []
    yield from _tree(states, width, *(_ASCII if ascii_only else _UNICODE))


def _states(file: CassetteFile, stored: Numbered) -> dict[str, _State]:
    states = {"": _State()}
    for number, line in stored:
        if line.options is not None:
            continue
        parent = states.get(line.after)
        if parent is None:
            problem = f"it follows the write {line.after!r}, which no earlier line holds"
            raise file.damaged(number, problem, "Delete the lines that follow a deleted write")
        if not line.id:
            parent.reads.append((number, line))
        elif (known := states.get(line.id)) is None:
            states[line.id] = _State(number, line, parent, parent.depth + 1)
            parent.branches.append(states[line.id])
        elif known.step and known.step.started:
            known.number, known.step = number, line
    return states


def _tree(states: dict[str, _State], width: int | None, fork: str, last: str, trunk: str) -> Iterator[Line]:
    pending = [(states[""], "", "", "")]
    while pending:
        state, outer, joint, inner = pending.pop()
        if state.step is None or state.parent is None:
            yield [("start", "bold")]
        else:
            deep = f", depth {state.depth} after line {state.parent.number}" * (state.depth > _DEEPEST_INDENT)
            call, answer = _step(state.step, states, width)
            yield (outer + joint, "dim"), (call, "bold"), (answer, ""), (f"  [line {state.number}{deep}]", "dim")
        margin = outer + inner + (trunk if state.branches else "   ")
        for number, line in state.reads:
            yield (margin, "dim"), (_read(line, width), ""), (f"  [line {number}]", "dim")
        below = outer + inner if state.depth < _DEEPEST_INDENT else outer
        for at, branch in enumerate(reversed(state.branches)):
            pending.append((branch, below, fork, trunk) if at else (branch, below, last, "   "))


def _step(line: Stored, states: dict[str, _State], width: int | None) -> tuple[str, str]:
    call = _call(line, width)
    if line.changed:
        return f"change in {call}", f", seen on repeat {line.repeat}"
    if line.started:
        return f"write {call}", " was sent, and never answered"
    if line.same_as:
        source = states.get(line.same_as)
        return f"write {call}", f" -> as on line {source.number}" if source else " -> (its answer is gone)"
    return f"write {call}", f" -> {clip(answer_text(line), width)}"


def _read(line: Stored, width: int | None) -> str:
    if line.args is None:
        return f"snapshot {clip(render(from_json(line.snapshot)), width)}"
    repeat = f", repeat {line.repeat}" * bool(line.repeat)
    return f"read {_call(line, width)}{repeat} -> {clip(answer_text(line), width)}"


def _call(line: Stored, width: int | None) -> str:
    return call_text(one_line(line.tool), line.args or {}, width)


def _options(rules: Rules) -> str:
    given = {"scope": rules.scope, "ignore": rules.ignore or None, "volatile": rules.volatile or None}
    listed = [f"{name}={list(value)}" for name, value in given.items() if value is not None]
    return ", ".join(["read_only" if rules.read_only else "write", *listed])
