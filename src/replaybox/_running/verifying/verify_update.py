"""Put what `verify` found into a cassette: new answers, without what depended on the old, and today's fingerprints.

Recording does the same for the lines whose code or task has changed, as far as that can be done with no agent.
"""

from collections import Counter
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.history import Ledger
from replaybox._cassette.lineage import Lineage, is_write, question_of, reachable, restamp, rewrite
from replaybox._running.verifying.verifier import Verifier, sees
from replaybox._running.verifying.verify_plan import Finding
from replaybox._trial.task_context import CannotCall, TaskContext
from replaybox._trial.tool import Tool


class Update(NamedTuple):
    """What `--update` did to one cassette."""

    replaced: Set[Entry] = frozenset()
    dropped: Set[Entry] = frozenset()
    obstacle: str = ""
    """Why drift remains."""


def take_answers(cassette: Cassette, lineage: Lineage, findings: dict[Entry, Finding], *, has_setup: bool) -> Update:
    if any(finding.is_outage for finding in findings.values()):
        return Update(obstacle="an outage would leave it half old and half new")
    drifted = {entry: finding.replacement for entry, finding in findings.items() if finding.status == "drifted"}
    dropped = _outdated(lineage, findings)
    # Such a line shares another's answer. Dropping it would hide the disagreement, not end it.
    shared = {entry for entry in drifted if entry.line.same_as} - dropped
    answers = {entry: line for entry, line in drifted.items() if line and entry not in dropped and entry not in shared}
    with cassette.writing():
        if cassette.index is not lineage.index or cassette.file.being_recorded:
            return Update(obstacle="a recording is in progress, or was cut off. Let `sandbox record` finish it first")
        if answers or dropped:
            rewrite(cassette, dropped, answers, has_setup=has_setup)
    obstacle = "a write answers otherwise after other writes, so its `scope` or `ignore` is too generous"
    return Update(answers.keys(), dropped, obstacle if shared else "")


def _outdated(lineage: Lineage, findings: dict[Entry, Finding]) -> set[Entry]:
    """What depended on an answer that has drifted, or may have and could not be checked."""
    # A poll without its later answers would hold an early one for ever, so one that changed goes as a whole.
    next_repeat = {
        entry: following
        for question, repeats in lineage.repeats.items()
        for entry, following in pairwise([*repeats, *repeats[: question in lineage.turns]])
    }
    doubted, changed = [], Ledger()
    for entry, finding in findings.items():
        if finding.status == "drifted" and not entry.line.same_as:
            changed.add(entry.query.scopes, 1)
            doubted += [entry] if finding.replacement is None else lineage.users.get(entry, [])
            doubted += lineage.children.get(entry, []) if is_write(entry) else []
    for entry, finding in findings.items():
        is_unseen = finding.status == "fleeting" and question_of(entry) not in lineage.turns
        if (is_unseen or finding.status == "unchecked") and sees(changed, entry.query):
            doubted.append(entry)
    return reachable(doubted, lambda entry: (*lineage.followers(entry), next_repeat.get(entry)))


def check_stale_lines(context: TaskContext, outages: Counter[str]) -> None:
    """Keep those that the backend confirms, and take its new answers for the others."""
    if (cassette := context.cassette) is None or not any(each.line.code for each in cassette.index.entries):
        return
    stale = {entry for entry in cassette.index.entries if _is_stale(context, entry)}
    if not (stale and context.fingerprints.gives_setup_known_values()):
        return

    @cache
    def suite_writes() -> Ledger:
        return Ledger.of(write for each in (cassette, *cassette.neighbours()) for write in each.index.writes.values())

    lineage = Lineage(cassette.index)
    findings = Verifier(context, lineage, outages, suite_writes).run()
    # Drift that no change of code explains is for the user to look at, with `verify`.
    findings = {
        entry: finding
        for entry, finding in findings.items()
        if finding.status != "drifted" or not stale.isdisjoint((entry, *entry.ancestors()))
    }
    update = take_answers(cassette, lineage, findings, has_setup=bool(context.setup))
    stamp_checked(context, findings, update.replaced)


def stamp_checked(context: TaskContext, findings: Mapping[Entry, Finding], replaced: Set[Entry]) -> None:
    """Give today's fingerprints to the lines that were as recorded, and to those that have taken a new answer."""
    assert context.cassette
    stamps = {}
    for entry, finding in findings.items():
        if (finding.status in ("same", "fleeting") or entry in replaced) and entry.line.data():
            with suppress(CannotCall):
                stamps[entry] = context.fingerprints.stamp(_tool_of(context, entry))
    if replaced or any(stamp != entry.line.code for entry, stamp in stamps.items()):
        restamp(context.cassette, stamps)


def _is_stale(context: TaskContext, entry: Entry) -> bool:
    try:
        return bool(entry.line.code and context.fingerprints.changes(entry.line.code, _tool_of(context, entry)))
    except CannotCall:
        return False  # Only a trial can make this call, and it checks the line when it gets there.


def _tool_of(context: TaskContext, entry: Entry) -> Tool | None:
    assert context.cassette
    if entry.query is SNAPSHOT:
        return None
    recorded = context.cassette.recorded_rules.get(entry.query.tool)
    return context.tools.callable(context.settings, entry.query, recorded)[0]
