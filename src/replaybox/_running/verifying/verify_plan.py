"""Lay a cassette out as a tree of states to visit, and name what checking a line can come to. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.history import Identity
from replaybox._cassette.lineage import Lineage, question_of
from replaybox._cassette.lines import Line

Status = Literal["unchecked", "fleeting", "same", "drifted"]
"""`fleeting` is an answer on the way to a poll's last one, which the backend was already past."""
BY_WEIGHT: tuple[Status, ...] = ("unchecked", "fleeting", "same", "drifted")


class Finding(NamedTuple):
    """What checking one line came to."""

    status: Status
    reason: str = ""
    """Why it is unchecked, or the option with which it would not have drifted."""
    differences: Sequence[Difference] = ()
    replacement: Line | None = None
    """The line with today's answer, if that can be stored truly."""
    is_outage: bool = False


@dataclass(eq=False)
class StateNode:
    """One state of the backend, with the way to it and what was recorded in it."""

    parent: StateNode | None = None
    step: Entry | None = None
    """None at the start, and for a poll after which nothing was recorded."""
    way: list[Entry] = field(default_factory=list)
    """The calls that lead here from the parent: polls, up to a write or a change."""
    checks: list[Entry] = field(default_factory=list)
    """The snapshot and the reads that were recorded here."""
    children: list[StateNode] = field(default_factory=list)
    is_polled: bool = False

    def add(self, step: Entry | None, way: list[Entry], *, is_polled: bool) -> StateNode:
        self.children.append(StateNode(self, step, way, is_polled=is_polled))
        return self.children[-1]

    def ancestors(self) -> list[StateNode]:
        """From the start down."""
        found, state = [], self.parent
        while state:
            found.append(state)
            state = state.parent
        return found[::-1]

    def soon_after(self) -> Iterator[StateNode]:
        """The states that the backend reaches from here by itself."""
        queue = [self]
        while queue:
            later = [child for child in queue.pop().children if child.is_polled]
            queue += later
            yield from later


def plan(lineage: Lineage) -> StateNode:
    """Polling moves the backend on, so it is a branch of its own, as a write is."""
    start = StateNode()
    queue = [start]
    changes = {entry for turns in lineage.turns.values() for entry in turns[1:]}
    while queue:
        state = queue.pop()
        entries = lineage.children.get(state.step, [])
        awaited = {step: lineage.source(step) for step in entries if step.line.changed}
        polled = set(awaited.values())
        polls: dict[Identity, list[Entry]] = {}
        for entry in entries:
            if entry.line.id:
                continue
            if entry in polled or question_of(entry) in lineage.turns:
                polls.setdefault(entry.query.identity, []).append(entry)
            else:
                state.checks.append(entry)
        state.checks.sort(key=lambda entry: entry.query is not SNAPSHOT)
        for step in entries:
            if step in awaited:
                way = polls.pop(step.query.identity, [])
                way += [last] if (last := awaited[step]) and last not in way else []
                queue.append(state.add(step, way, is_polled=True))
            elif step.line.id:
                queue.append(state.add(step, [step], is_polled=False))
        for way in polls.values():
            if len(state.children) == 1 and changes.isdisjoint(way):
                state.children[0].way[:0] = way  # Polls between the writes of one chain do not make it branch.
            else:
                state.add(None, way, is_polled=True)
    return start
