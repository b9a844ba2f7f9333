"""Put the answers that `verify` found into a cassette, and drop what depended on the old ones."""

from collections.abc import Set
from itertools import pairwise
from typing import NamedTuple

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import Entry
from replaybox._cassette.history import Ledger
from replaybox._cassette.lineage import Lineage, is_write, question_of, reachable, rewrite
from replaybox._running.verifying.verifier import sees
from replaybox._running.verifying.verify_plan import Finding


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
