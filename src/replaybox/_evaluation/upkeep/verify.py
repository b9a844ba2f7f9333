"""Check a suite's cassettes against the live backend, and on request take its new answers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.history import Ledger
from replaybox._cassette.index import Entry
from replaybox._errors import SandboxError
from replaybox._evaluation.stages import Stages
from replaybox._evaluation.suite import Suite
from replaybox._evaluation.upkeep.lineage import Lineage
from replaybox._evaluation.upkeep.verify_plan import Finding, Status
from replaybox._evaluation.upkeep.verify_tour import Tour
from replaybox._evaluation.upkeep.verify_update import Update, take_answers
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
    update: Update = field(default_factory=Update)

    def remaining(self, status: Status) -> int:
        settled = self.update.replaced | self.update.dropped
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
    for task in tasks:
        found = Verification(task.id, stages.path(task.id))
        if found.path.exists():
            with opened(suite.settings), closing(stages):
                stage = stages.get(task.id)
                assert stage.cassette
                lineage = Lineage(stage.cassette.index)
                _describe(found, stage.cassette)
                if not found.problem:
                    found.findings = Tour(stage, lineage, outages, suite_writes).run()
                if update and found.remaining("drifted"):
                    found.update = take_answers(stage.cassette, lineage, found.findings, has_setup=bool(stage.setup))
        elif task.state is None and task.files is None:
            found.problem = "it has no cassette"
        else:
            continue  # A local world may have nothing to record.
        yield found


def _describe(found: Verification, cassette: Cassette) -> None:
    found.age, found.problem = real_now() - cassette.file.header.recorded, cassette.unusable or ""
    called = {entry.line.tool for entry in cassette.index.entries}
    for name, rules in cassette.recorded_rules.items():
        tool = find_tool(name, rules) if rules.source and name in called else None
        if tool and set(then := rules.parameters or ()) != set(today := tool.rules.parameters or ()):
            found.signatures[name] = then, today
