"""Check a suite's cassettes against the live backend, and on request take its new answers."""

from __future__ import annotations

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import pairwise
from pathlib import Path

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.history import Ledger
from replaybox._cassette.index import Entry
from replaybox._errors import SandboxError
from replaybox._evaluation.stages import Stages
from replaybox._evaluation.suite import Suite
from replaybox._evaluation.upkeep.lineage import Lineage, is_write, question_of, reachable, rewrite
from replaybox._evaluation.upkeep.verify_plan import Finding, Status
from replaybox._evaluation.upkeep.verify_tour import Tour, sees
from replaybox._files import shown
from replaybox._sandbox.clock import real_now
from replaybox._sandbox.stage import load_cassette, opened
from replaybox._sandbox.task import Task
from replaybox._sandbox.tool import find_tool

Parameters = tuple[str, ...]


@dataclass
class Verification:
    """Of one task's cassette."""

    task: str
    path: Path
    age: timedelta | None = None
    problem: str = ""
    """Why nothing in it could be checked."""
    findings: dict[Entry, Finding] = field(default_factory=dict)
    signatures: dict[str, tuple[Parameters, Parameters]] = field(default_factory=dict)
    """The tools whose parameters have changed: as recorded, and today."""
    updated: set[Entry] = field(default_factory=set)
    dropped: set[Entry] = field(default_factory=set)
    not_updated: str = ""
    """Why drift remains in spite of `update`."""

    def remaining(self, status: Status) -> int:
        settled = self.updated | self.dropped
        return sum(finding.status == status and entry not in settled for entry, finding in self.findings.items())


def exit_code(checked: Sequence[Verification]) -> int:
    """1 if a cassette is known to be stale, 3 if that is not known of all of them."""
    if any(each.signatures or each.remaining("drifted") for each in checked):
        return 1
    return 3 if any(each.problem or each.remaining("unchecked") for each in checked) else 0


def verify(suite: Suite, tasks: Sequence[Task], cassettes: Path | None, *, update: bool) -> Iterator[Verification]:
    stages = Stages(suite, suite.settings, "record", suite.cassette_folder(cassettes), {})
    if not any(stages.path(task.id).exists() for task in tasks):
        raise SandboxError(f"There is no cassette to verify in {shown(stages.folder)}. Record with `sandbox record`.")

    @cache
    def suite_writes() -> Ledger:
        writes = Ledger()
        for path in filter(Path.exists, (stages.path(task.id) for task in suite.tasks)):
            for query in load_cassette(path, suite.settings, stages.secrets).index.writes.values():
                writes.add(query.scopes, 1)
        return writes

    outages: Counter[str] = Counter()
    loop = asyncio.new_event_loop()  # One for all async tools, so that module-level clients work.
    started = threading.Event()
    loop.call_soon(started.set)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    started.wait()
    try:
        for task in tasks:
            found = Verification(task.id, stages.path(task.id))
            if found.path.exists():
                with opened(suite.settings):
                    stage = stages.get(task.id)
                    assert stage.cassette
                    lineage = Lineage(stage.cassette.index)
                    _describe(found, stage.cassette)
                    if not found.problem:
                        found.findings = Tour(stage, lineage, loop, outages, suite_writes).run()
                    if update and found.remaining("drifted"):
                        _update(found, stage.cassette, lineage, has_setup=stage.setup is not None)
                    stages.close()
            elif task.state is None and task.files is None:
                found.problem = "it has no cassette"
            else:
                continue  # A local world may have nothing to record.
            yield found
    finally:
        loop.call_soon_threadsafe(loop.stop)


def _describe(found: Verification, cassette: Cassette) -> None:
    found.age, found.problem = real_now() - cassette.file.header.recorded, cassette.unusable or ""
    called = {entry.line.tool for entry in cassette.index.entries}
    for name, rules in cassette.recorded_rules.items():
        tool = find_tool(name, rules) if rules.source and name in called else None
        if tool and set(then := rules.parameters or ()) != set(today := tool.rules.parameters or ()):
            found.signatures[name] = then, today


def _update(found: Verification, cassette: Cassette, lineage: Lineage, *, has_setup: bool) -> None:
    if any(finding.is_outage for finding in found.findings.values()):
        found.not_updated = "an outage would leave it half old and half new"
        return
    drifted = {entry: finding.replacement for entry, finding in found.findings.items() if finding.status == "drifted"}
    dropped = _outdated(lineage, found.findings)
    # Such a line shares another's answer. Dropping it would hide the disagreement, not end it.
    shared = {entry for entry in drifted if entry.line.same_as} - dropped
    answers = {entry: line for entry, line in drifted.items() if line and entry not in dropped and entry not in shared}
    with cassette.writing():
        if cassette.index is not lineage.index or cassette.file.being_recorded:
            found.not_updated = "a recording is in progress, or was cut off. Let `sandbox record` finish it first"
            return
        if answers or dropped:
            rewrite(cassette, dropped, answers, has_setup=has_setup)
    found.updated, found.dropped = set(answers), dropped
    if shared:
        found.not_updated = "a write answers otherwise after other writes, so its `scope` or `ignore` is too generous"


def _outdated(lineage: Lineage, findings: dict[Entry, Finding]) -> set[Entry]:
    """What depended on an answer that has drifted, or may have and could not be checked."""
    users: dict[Entry | None, list[Entry]] = {}
    for entry in lineage.entries:
        if (source := lineage.source(entry)) is not entry:
            users.setdefault(source, []).append(entry)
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
            doubted += [entry] if finding.replacement is None else users.get(entry, [])
            doubted += lineage.children.get(entry, []) if is_write(entry) else []
    for entry, finding in findings.items():
        is_unseen = finding.status == "fleeting" and question_of(entry) not in lineage.turns
        if (is_unseen or finding.status == "unchecked") and sees(changed, entry.query):
            doubted.append(entry)
    return reachable(
        doubted, lambda entry: (*lineage.children.get(entry, ()), *users.get(entry, ()), next_repeat.get(entry))
    )
