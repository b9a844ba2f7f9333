"""Check a suite's cassettes against the live backend, and on request take its new answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.entry import Entry
from replaybox._cassette.history import Ledger
from replaybox._cassette.lineage import Lineage
from replaybox._data.task import Task, by_cassette
from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._integrations.hooks import opened
from replaybox._isolation.clock import real_now
from replaybox._running.suite import Suite
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.verifying.verifier import Verifier
from replaybox._running.verifying.verify_plan import Finding, Status
from replaybox._running.verifying.verify_update import Update, stamp_checked, take_answers
from replaybox._trial.known_tools import KnownTools

Parameters = tuple[str, ...]


@dataclass
class Verification:
    """Of the cassette of one task or world."""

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
    contexts = TaskContexts(suite, suite.settings, "record", suite.cassette_folder(cassettes), {})
    if not any(contexts.path(task.id).exists() for task in tasks):
        raise SandboxError(f"There is no cassette to verify in {shown(contexts.folder)}. Record with `sandbox record`.")

    @cache
    def suite_writes() -> Ledger:
        paths = filter(Path.exists, {contexts.path(task.id) for task in suite.tasks})
        return Ledger.of(write for path in paths for write in contexts.load(path).index.writes.values())

    outages: Counter[str] = Counter()
    for name, (task, *_) in by_cassette(tasks).items():
        found = Verification(name, contexts.path(task.id))
        if found.path.exists():
            with opened(suite.settings), closing(contexts):
                task_context = contexts.get(task.id)
                assert task_context.cassette
                lineage = Lineage(task_context.cassette.index)
                _describe(found, task_context.cassette, contexts.known)
                if not found.problem:
                    found.findings = Verifier(task_context, lineage, outages, suite_writes).run()
                if update and found.remaining("drifted"):
                    found.update = take_answers(
                        task_context.cassette, lineage, found.findings, has_setup=bool(task_context.setup)
                    )
                stamp_checked(task_context, found.findings, found.update.replaced)
        elif task.state is None and task.files is None:
            found.problem = "it has no cassette"
        else:
            continue  # A local world may have nothing to record.
        yield found


def _describe(found: Verification, cassette: Cassette, known: KnownTools) -> None:
    found.age, found.problem = real_now() - cassette.file.header.recorded, cassette.unusable or ""
    called = {entry.line.tool for entry in cassette.index.entries}
    for name, rules in cassette.recorded_rules.items():
        tool = known.likeliest(name, rules) if rules.source and name in called else None
        if tool and set(then := rules.parameters or ()) != set(today := tool.rules.parameters or ()):
            found.signatures[name] = then, today
