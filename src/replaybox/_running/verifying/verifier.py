"""Visit each state of one cassette on the live backend, and compare what was recorded there.

A branch costs a `setup` and the writes that lead to it. A chain of writes is walked once.
"""

import time
from collections import Counter
from collections.abc import Callable

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.history import START, Ledger
from replaybox._cassette.lineage import Lineage, Question, is_write, question_of, repeat_of
from replaybox._cassette.rules import Query
from replaybox._running.verifying.verify_plan import BY_WEIGHT, Finding, StateNode, plan
from replaybox._running.verifying.verify_session import Failed, Stuck, VerifySession
from replaybox._trial.backend.checker import Data, poll_pauses
from replaybox._trial.task_context import CannotCall, TaskContext

_MOST_OUTAGES = 3
"""In a row, before a tool is taken to be down. Each has already been retried."""
_NO_SETUP = "with no `setup`, a recorded write is not made again, and what it may have changed cannot be compared"
_AFTER_UNCHECKED = "it follows a write that could not be checked"
_SAME, _FLEETING = Finding("same"), Finding("fleeting")
_NOT_RESET = Finding("unchecked", "`setup` left the backend as recorded writes did, so they are not made again")
_TOO_LATE = Finding("unchecked", "it was made during a poll that now ends sooner")


class _DeadEnd(Exception):
    """The backend cannot be brought to this state, nor to any after it."""

    def __init__(self, reason: str, *, is_outage: bool = False) -> None:
        self.finding = Finding("unchecked", reason, is_outage=is_outage)


class Verifier:
    """Checks one cassette."""

    def __init__(
        self, context: TaskContext, lineage: Lineage, outages: Counter[str], suite_writes: Callable[[], Ledger]
    ) -> None:
        """`outages` and `suite_writes`, the recorded writes of every task, are shared between a suite's verifiers."""
        self._findings: dict[Entry, Finding] = {}
        self._context = context
        self._lineage = lineage
        self._outages = outages
        self._suite_writes = suite_writes
        self._session = VerifySession(context)
        self._at: StateNode | None = None
        self._recorded_writes = Ledger.of(() if context.setup else lineage.index.writes.values())
        self._skipped_writes = Ledger()
        self._is_reset = True
        self._overtaken: dict[Question, Query] = {}
        """Polls in which the backend is ahead of the recording."""

    def run(self) -> dict[Entry, Finding]:
        stack: list[tuple[StateNode, Finding | None]] = [(plan(self._lineage), None)]
        stuck = None
        with self._session:
            while stack and self._lineage.entries:
                state, excuse = stack.pop()
                try:
                    if not (excuse := excuse or stuck):
                        self._visit(state)
                except _DeadEnd as end:
                    self._at, excuse = None, end.finding
                except Failed as why:
                    excuse = stuck = Finding("unchecked", str(why), is_outage=True)
                if excuse:
                    for entry in (*state.way, *state.checks):
                        self._findings.setdefault(entry, excuse)
                stack += [(child, excuse) for child in reversed(state.children)]
        return dict(sorted(self._findings.items(), key=lambda pair: pair[0].number))

    def _visit(self, state: StateNode) -> None:
        if self._at is None or self._at is not state.parent:
            self._skipped_writes, self._overtaken = Ledger(), {}
            self._session.set_up()
            for earlier in state.ancestors():
                self._enter(earlier, again=True)
        self._enter(state, again=False)
        self._at = state

    def _enter(self, state: StateNode, *, again: bool) -> None:
        index = self._lineage.index
        for entry in state.way:
            is_poll = state.is_polled or question_of(entry) in self._lineage.turns
            finding = self._note(entry, self._check(entry, state, is_poll=is_poll))
            # Recording would stop here too: the writes that follow might do something else than they did.
            leads_here = is_write(entry) or (state.step and state.is_polled and entry is state.way[-1])
            if leads_here and finding.status == "drifted":
                raise _DeadEnd(f"it follows {'a write' if is_write(entry) else 'a poll'} that drifted")
            if leads_here and finding.is_outage:
                raise _DeadEnd(finding.reason, is_outage=True)
            if leads_here and finding.status == "unchecked":
                self._skipped_writes.add(entry.query.scopes, 1)
        for entry in state.checks:
            if not again:
                self._note(entry, self._check(entry, state))
            elif entry.key == START or index.hands_out_generated_values(entry):
                self._check(entry, state)  # Only to see that `setup` worked, and to learn today's values.

    def _note(self, entry: Entry, finding: Finding) -> Finding:
        earlier = self._findings.setdefault(entry, finding)
        if BY_WEIGHT.index(finding.status) > BY_WEIGHT.index(earlier.status):
            self._findings[entry] = finding
        return finding

    def _check(self, entry: Entry, state: StateNode, *, is_poll: bool = False) -> Finding:
        query = entry.query
        if sees(self._recorded_writes, query):
            return Finding("unchecked", _NO_SETUP)
        if sees(self._skipped_writes, query):
            return Finding("unchecked", _AFTER_UNCHECKED)
        if is_write(entry) and not self._is_reset:
            return _NOT_RESET
        if self._outages[query.tool] >= _MOST_OUTAGES:
            return Finding("unchecked", f"outage: {query.tool or '`snapshot`'} keeps failing", is_outage=True)
        if not is_poll and any(query is SNAPSHOT or query.overlaps(poll) for poll in self._overtaken.values()):
            return _TOO_LATE if is_write(entry) else _FLEETING
        try:
            finding = self._poll(entry) if is_poll else self._compare(entry, state)
        except CannotCall as why:
            return Finding("unchecked", str(why))
        except Stuck:
            raise
        except Failed as why:
            self._outages[query.tool] += 1
            return Finding("unchecked", str(why), is_outage=True)
        self._outages[query.tool] = 0
        if finding.status == "drifted" and not self._context.setup and sees(self._suite_writes(), query):
            reason = "it differs, but with no `setup` another task's recorded write may be why"
            return Finding("unchecked", reason, finding.differences)
        return finding

    def _compare(self, entry: Entry, state: StateNode) -> Finding:
        live = self._session.ask(entry)
        if not (found := self._session.differences(entry, live)):
            return _SAME
        later = () if is_write(entry) else (each for soon in state.soon_after() for each in soon.checks)
        if any(each.query.identity == entry.query.identity and self._matches(each, live) for each in later):
            return _FLEETING
        drift = self._drift(entry, live, found)
        if not is_write(entry) and entry.query is not SNAPSHOT:
            self._session.distrust(entry, found)
        if entry.key == START and self._is_reset:
            snapshots = (each for each in self._lineage.entries if each.query is SNAPSHOT)
            self._is_reset = not any(self._matches(each, live) for each in snapshots)
        return drift

    def _poll(self, entry: Entry) -> Finding:
        """How long a job takes is no part of its answer: wait for each change, and allow for having missed it."""
        question = question_of(entry)
        assert question
        turns = self._lineage.turns.get(question, [entry])
        is_last = repeat_of(entry) >= repeat_of(turns[-1])
        if question in self._overtaken and not is_last:
            return _FLEETING
        is_awaited = len(turns) == 1 or repeat_of(entry) >= repeat_of(turns[1])
        pauses = poll_pauses()
        while found := self._session.differences(entry, live := self._session.ask(entry)):
            if not is_last and any(self._matches(each, live) for each in (turns[-1:] if is_awaited else turns[1:])):
                self._overtaken[question] = entry.query
                return _FLEETING
            if not is_awaited or self._has_drifted(question) or (pause := next(pauses, None)) is None:
                return self._drift(entry, live, found)
            time.sleep(pause)
        self._overtaken.pop(question, None)
        return _SAME

    def _has_drifted(self, question: Question) -> bool:
        """Whether the poll's last answer has already been waited for in vain."""
        turns = self._lineage.turns.get(question)
        return bool(turns and self._findings.get(turns[-1], _SAME).status == "drifted")

    def _matches(self, entry: Entry, live: Data) -> bool:
        return not self._session.differences(entry, live)

    def _drift(self, entry: Entry, live: Data, found: list[Difference]) -> Finding:
        return Finding(
            "drifted", self._session.advice(entry, live, found), found, self._session.replacement(entry, live)
        )


def sees(writes: Ledger, query: Query) -> bool:
    return bool(writes.total if query is SNAPSHOT else writes.seen(query.scopes))
