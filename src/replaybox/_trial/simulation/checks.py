"""Run each simulator on every recorded call of its tool, and compare its answer and next state with the recorded."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Generated
from replaybox._cassette.lines import Answer, Given, Line, Stamp, to_json
from replaybox._cassette.rules import Rules
from replaybox._cassette.wording import changes_for
from replaybox._data.settings import Settings
from replaybox._data.transcript import brief, call_text, difference_rows
from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._isolation.clock import frozen
from replaybox._redaction.secrets import Secrets
from replaybox._trial.simulation.simulator import Broken, Place, Simulated, Simulator, place_of
from replaybox._trial.simulation.states import BackendState, recorded_state
from replaybox._values import canonical

_MOST_EXAMPLES = 200

type FindSimulator = Callable[[str, Rules | None], Simulator | None]
"""From a tool's name and its recorded rules to its simulator, if that is known before the agent runs."""


class Example(NamedTuple):
    """A recorded call that a simulator gets wrong."""

    size: int
    text: str


@dataclass
class Check:
    """What the recordings say of one tool's simulator."""

    simulator: Simulator
    agreed: int = 0
    declined: int = 0
    without_state: int = 0
    """The recorded calls that have no snapshot before them, or for a write after them."""
    differed: int = 0
    calls_writes: bool = False
    """Whether the real tool calls other writes, which its simulator would hide from guards."""
    files: set[str] = field(default_factory=set)
    """The files that the real tool has written."""
    smallest: Example | None = None
    errors: set[tuple[type, Place]] = field(default_factory=set)
    """The exceptions that it raised where the real tool did too, and where they came from."""
    unshown: set[tuple[str, bytes]] = field(default_factory=set)
    """The values that it was right without being given."""

    origins: dict[bytes, tuple[Stamp | None, Given]] = field(default_factory=dict)
    """The code that gave the answers which it agrees with, and the values which that code held."""

    def has_seen(self, error: Exception) -> bool:
        """A `KeyError` for an unknown order does not vouch for one from a misspelt field, so the place counts."""
        if self.simulator.means(error):
            return any(kind is type(error) for kind, _ in self.errors)
        return (type(error), place_of(error)) in self.errors

    def complaint(self) -> str:
        assert self.smallest
        total = self.agreed + self.differed
        headline = f"The simulator of {self.simulator.name} differs from {self.differed:,} of {total:,} recorded calls."
        return f"{headline} The smallest:\n\n{self.smallest.text}"


class Checks:
    """The checks of one run's simulators. Each is made once: before the trials, or when its tool is first seen."""

    def __init__(
        self, cassettes: Callable[[], Iterable[Cassette]], find: FindSimulator, settings: Settings, secrets: Secrets
    ) -> None:
        self.recorded_calls: dict[str, int] = {}
        """By tool, with or without a simulator."""
        self._cassettes = cassettes
        self._find = find
        self._settings = settings
        self._secrets = secrets
        self._made: dict[object, Check] = {}
        self._mutex = threading.RLock()

    def of(self, simulator: Simulator) -> Check:
        """Raises `SandboxError` if the simulator cannot be used."""
        check = self._made.get(simulator.identity)
        if check is None:
            with self._mutex:  # The trials that waited here would otherwise each load every cassette again.
                if simulator.identity not in self._made:
                    self.make([simulator])
            check = self._made[simulator.identity]
        if check.differed:
            refuse([check])
        return check

    def make(self, also: Iterable[Simulator] = ()) -> list[Check]:
        """Check these simulators, and those of all recorded tools. Returns every check so far."""
        with self._mutex:
            new: dict[object, Check] = {each.identity: Check(each) for each in also if each.identity not in self._made}
            calls = self._recorded_calls(new)
            if new and self._settings.snapshot is None:
                name = min(check.simulator.name for check in new.values())
                raise SandboxError(
                    f"{name} has a simulator, but there is no `snapshot` to give it a state. Add "
                    "`snapshot=`, which returns the backend's state as a mapping, and record again."
                )
            for cassette, by_tool, entries in calls:
                with frozen(cassette.file.header.clock):
                    _CassetteCheck(cassette, by_tool, self._settings, self._secrets).run(entries)
            self._made |= new
            return list(self._made.values())

    def _recorded_calls(self, new: dict[object, Check]) -> list[tuple[Cassette, dict[str, Check], list[Entry]]]:
        """The calls to check, and each tool's check. The simulators that they lead to are added to `new`."""
        asked = [check.simulator for check in new.values()]
        calls, counts, examples = [], Counter[str](), defaultdict[object, list[Answer]](list)
        for cassette in self._cassettes():
            entries = [each for each in cassette.index.entries if each.query is not SNAPSHOT and not each.line.same_as]
            counts.update(entry.query.tool for entry in entries)
            by_tool = {}
            for name in {entry.query.tool for entry in entries}:
                simulator = self._simulator_for(name, cassette.recorded_rules.get(name), asked)
                if simulator and simulator.identity not in self._made:
                    by_tool[name] = new.setdefault(simulator.identity, Check(simulator))
            if wanted := [entry for entry in entries if entry.query.tool in by_tool]:
                calls.append((cassette, by_tool, wanted))
            for entry in wanted:
                if len(lines := examples[by_tool[entry.query.tool].simulator.identity]) < _MOST_EXAMPLES:
                    lines.append(entry.line)
        for identity, check in new.items():
            check.simulator.examples = examples[identity]
        self.recorded_calls = dict(counts)
        return calls

    def _simulator_for(self, name: str, recorded: Rules | None, asked: list[Simulator]) -> Simulator | None:
        """A function's recordings check no server's tool of that name, nor a namesake that has its own."""
        source, found = recorded.source if recorded else "", self._find(name, recorded)
        alike = [each for each in asked if each.name == name and bool(each.source) == bool(source)]
        exact = (each for each in (*alike, found) if each and each.source == source)
        return next(exact, None) or next(iter(alike), found)


def refuse(checks: Iterable[Check]) -> None:
    """Raise if any of these simulators differs from the recordings."""
    if complaints := [check.complaint() for check in checks if check.differed]:
        fix = (
            "Mend the simulator, or have it `return NotImplemented` for such calls. If the backend generates the "
            "field, name it in `volatile`. --no-simulators runs without them."
        )
        raise SandboxError("\n\n".join([*complaints, fix]))


class _CassetteCheck:
    """Checks simulators against one cassette, a state at a time, so that each snapshot is decoded once."""

    def __init__(self, cassette: Cassette, checks: dict[str, Check], settings: Settings, secrets: Secrets) -> None:
        self._cassette = cassette
        self._checks = checks
        self._settings = settings
        self._secrets = secrets

    def run(self, entries: list[Entry]) -> None:
        by_step = defaultdict[Entry | None, list[Entry]](list)
        for entry in entries:
            by_step[entry.parent].append(entry)
        for step, calls in by_step.items():
            state = self._state_after(step)
            for entry, simulated in self._simulated(state, calls) if state else ():
                self._compare(entry, state, simulated)
            for entry in () if state else calls:
                self._checks[entry.query.tool].without_state += 1

    def _simulated(self, state: BackendState, calls: list[Entry]) -> Iterator[tuple[Entry, Simulated | Broken | None]]:
        reads = [entry for entry in calls if entry.query.rules.read_only]
        own = state.copy() if reads and state.shared is None else None
        found = [self._run(entry, state, own) for entry in reads]
        with suppress(SandboxError):
            if own is None or BackendState.of(own).equals(state):
                yield from zip(reads, found, strict=True)
                calls = [entry for entry in calls if not entry.query.rules.read_only]
        # If a read has changed the one copy, each gets its own, which shows which of them it was.
        yield from ((entry, self._run(entry, state, None)) for entry in calls)

    def _run(self, entry: Entry, state: BackendState, own: Any) -> Simulated | Broken | None:
        try:
            return self._checks[entry.query.tool].simulator.run(state, entry.query, self._settings, self._secrets, own)
        except Broken as why:
            return why

    def _compare(self, entry: Entry, before: BackendState | None, simulated: Simulated | Broken | None) -> None:
        check, index, query = self._checks[entry.query.tool], self._cassette.index, entry.query
        check.calls_writes |= bool(entry.line.writes or entry.line.stubs)
        check.files.update(entry.line.files or ())
        if simulated is None:
            check.declined += 1
            return
        if isinstance(simulated, Broken):
            self._note_difference(entry, [f"it cannot answer: {simulated}"])
            return
        generated, recorded, answer = Generated(), entry.line.data(), self._concealed(simulated.data)
        found = generated.compare(query, recorded, answer, index.tolerance(query.rules))
        if found and simulated.error and "error" not in recorded:
            raised = f"{type(simulated.error).__name__}: {simulated.error}"
            self._note_difference(entry, [f"it raised {raised}", f"recorded {brief(recorded.get('result'))}"])
            return
        after = before if query.rules.read_only else self._state_after(entry)
        if not found and after and simulated.state is not after and simulated.state.text != after.text:
            state = self._concealed(simulated.state.data())
            found = generated.compare(SNAPSHOT, after.data(), state, index.tolerance(SNAPSHOT.rules))
        if found:
            self._note_difference(entry, difference_rows(found, "simulated", 8, 80))
        elif after is None:
            check.without_state += 1
        else:
            check.agreed += 1
            origin = entry.line.code, entry.line.given or {}
            check.origins[to_json(origin)] = origin
            check.unshown.update((name, canonical(value)) for name, value in check.simulator.unshown(query).items())
            if simulated.error:
                check.errors.add((type(simulated.error), place_of(simulated.error)))

    def _concealed(self, data: dict[str, Any]) -> dict[str, Any]:
        """As recording would have stored it."""
        if not self._secrets.might_hold(to_json(data)):
            return data
        return {part: self._secrets.conceal(value) for part, value in data.items()}

    def _note_difference(self, entry: Entry, rows: list[str]) -> None:
        check, query = self._checks[entry.query.tool], entry.query
        check.differed += 1
        size = len(to_json(query.args)) + len(entry.line.text()) + 100 * sum(1 for _ in entry.ancestors())
        if check.smallest is None or size < check.smallest.size:
            where = f"{shown(self._cassette.file.path)} line {entry.number}"
            lines = [f"  {call_text(query.tool, query.args, 80)}, in {where}", *(f"    {row}" for row in rows)]
            check.smallest = Example(size, self._secrets.conceal("\n".join(lines)))

    def _state_after(self, step: Entry | None) -> BackendState | None:
        index = self._cassette.index
        snapshot = index.answers.get(index.history_at(step).snapshot_key())
        if snapshot is None or snapshot.rival:
            return None
        line = snapshot.line
        if step and snapshot.parent is not step:
            # It was recorded after the same writes, but they may have had other ignored values.
            writes = {each.key: each.query for each in (step, *step.ancestors())}
            if changes := changes_for(snapshot, SNAPSHOT, writes):
                try:
                    line = Line.of(self._cassette.echoes.retell(snapshot, changes))
                except Unproven:
                    return None
        return recorded_state(line.snapshot)
