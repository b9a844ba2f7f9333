"""Draw a cassette as a tree of states: the writes as branches, the reads under each.

It shows the file as it was recorded, so it needs no suite. Nothing here recurses: a cassette may be thousands of
writes deep.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from replaybox._cassette.file import CassetteFile, Numbered
from replaybox._cassette.lines import Line as CassetteLine
from replaybox._cassette.lines import from_json
from replaybox._cassette.rules import Rules
from replaybox._data.transcript import call_text
from replaybox._files import shown
from replaybox._listing import clip
from replaybox._reports.numbers import count
from replaybox._reports.terminal import Line, one_line
from replaybox._reports.transcript import answer_text
from replaybox._values import render

_DEEPEST_INDENT = 12
_UNICODE = ("├─ ", "└─ ", "│  ")
_ASCII = ("+- ", "`- ", "|  ")


@dataclass(slots=True)
class _Node:
    """The backend's state after `step`, or at the start."""

    number: int = 0
    step: CassetteLine | None = None
    parent: _Node | None = None
    depth: int = 0
    reads: Numbered = field(default_factory=list)
    branches: list[_Node] = field(default_factory=list)


def cassette_lines(path: Path, *, width: int | None, ascii_only: bool = False) -> Iterator[Line]:
    """`width` cuts each argument and answer."""
    file = CassetteFile(path)
    stored = file.read()
    nodes = _nodes(file, stored)
    header = file.header
    writes = sum(bool(node.step and not node.step.changed) for node in nodes.values())
    reads = sum(line.args is not None for node in nodes.values() for _, line in node.reads)
    yield (shown(path), "bold"), (f": {count(reads, 'read')}, {count(writes, 'write')}", "")
    unfinished = "" if header.finished else "; its first recording never finished"
    yield [(f"clock {header.clock.isoformat()}, recorded {header.recorded:%Y-%m-%d}{unfinished}", "")]
    if origin := header.imported:
        yield [(one_line(f"imported from {origin.file}, trace {origin.trace}"), "")]
    for tool, rules in {line.tool: line.options for _, line in stored if line.options is not None}.items():
        yield [(f"  {one_line(tool)}: {_options(rules)}", "dim")]
    yield []
    yield from _tree(nodes, width, *(_ASCII if ascii_only else _UNICODE))


def _nodes(file: CassetteFile, stored: Numbered) -> dict[str, _Node]:
    nodes = {"": _Node()}
    for number, line in stored:
        if line.options is not None or line.member or line.sample_of:
            continue
        parent = nodes.get(line.after)
        if parent is None:
            problem = f"it follows the write {line.after!r}, which no earlier line holds"
            raise file.damaged(number, problem, "Delete the lines that follow a deleted write")
        if not line.id:
            parent.reads.append((number, line))
        elif (known := nodes.get(line.id)) is None:
            nodes[line.id] = _Node(number, line, parent, parent.depth + 1)
            parent.branches.append(nodes[line.id])
        elif known.step and known.step.started:
            known.number, known.step = number, line
    return nodes


def _tree(nodes: dict[str, _Node], width: int | None, fork: str, last: str, trunk: str) -> Iterator[Line]:
    pending = [(nodes[""], "", "", "")]
    while pending:
        node, outer, joint, inner = pending.pop()
        if node.step is None or node.parent is None:
            yield [("start", "bold")]
        else:
            deep = f", depth {node.depth} after line {node.parent.number}" if node.depth > _DEEPEST_INDENT else ""
            call, answer = _step(node.step, nodes, width)
            yield (outer + joint, "dim"), (call, "bold"), (answer, ""), (f"  [line {node.number}{deep}]", "dim")
        margin = outer + inner + (trunk if node.branches else "   ")
        for number, line in node.reads:
            yield (margin, "dim"), (_read(line, width), ""), (f"  [line {number}]", "dim")
        below = outer + inner if node.depth < _DEEPEST_INDENT else outer
        for at, branch in enumerate(reversed(node.branches)):
            pending.append((branch, below, fork, trunk) if at else (branch, below, last, "   "))


def _step(line: CassetteLine, nodes: dict[str, _Node], width: int | None) -> tuple[str, str]:
    call = _call(line, width)
    if line.changed:
        return f"change in {call}", f", seen on repeat {line.repeat}"
    if line.started:
        return f"write {call}", " was sent, and never answered"
    if line.same_as:
        source = nodes.get(line.same_as)
        return f"write {call}", f" -> as on line {source.number}" if source else " -> (its answer is gone)"
    return f"write {call}", f" -> {clip(answer_text(line), width)}"


def _read(line: CassetteLine, width: int | None) -> str:
    if line.args is None:
        return f"snapshot {clip(render(from_json(line.snapshot)), width)}"
    repeat = f", repeat {line.repeat}" if line.repeat else ""
    return f"read {_call(line, width)}{repeat} -> {clip(answer_text(line), width)}"


def _call(line: CassetteLine, width: int | None) -> str:
    return call_text(one_line(line.tool), line.args or {}, width)


def _options(rules: Rules) -> str:
    kind = [] if "read_only" in rules.computed else ["read_only" if rules.read_only else "write"]
    given = {"scope": rules.scope, "ignore": rules.ignore or None, "volatile": rules.volatile or None}
    given["unordered"] = rules.unordered or None
    listed = [f"{name}={list(value)}" for name, value in given.items() if value is not None]
    return ", ".join([*kind, *listed, *(f"{option} by a function" for option in rules.computed)])
