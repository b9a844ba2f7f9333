"""Bring up to date the lines whose code or task has changed, as far as that can be done with no agent."""

from collections import Counter
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import cache

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.history import Ledger
from replaybox._cassette.lineage import Lineage, restamp
from replaybox._running.verifying.verifier import Verifier
from replaybox._running.verifying.verify_plan import Finding
from replaybox._running.verifying.verify_update import take_answers
from replaybox._trial.task_context import CannotCall, TaskContext
from replaybox._trial.tool import Tool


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
