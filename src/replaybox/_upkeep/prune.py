"""Find the cassettes that no task has and the lines that no run needed, and delete them on request."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.file import CassetteFile
from replaybox._cassette.lineage import Lineage, Question, question_of, reachable, rewrite
from replaybox._cassette.lines import to_json
from replaybox._data.task import by_cassette
from replaybox._errors import SandboxError
from replaybox._files import cassette_path, disk_errors, shown
from replaybox._integrations.hooks import TOOLS
from replaybox._redaction.secrets import Secrets
from replaybox._running.loading import cassettes_of
from replaybox._running.suite import Suite
from replaybox._runs.store import Run
from replaybox._trial.known_tools import look_for_tools
from replaybox._trial.task_context import load_cassette


@dataclass
class Pruning:
    """What `prune` found."""

    orphans: list[Path] = field(default_factory=list)
    unused: dict[Path, list[Entry]] = field(default_factory=dict)
    spared: dict[str, list[str]] = field(default_factory=dict)
    """Tasks that were left alone, by reason."""


class _Spared(Exception):
    """Why there is no telling what a task needs."""


def prune(suite: Suite, runs: Sequence[Run], cassettes: Path | None, *, write: bool) -> Pruning:
    folder, secrets = suite.cassette_folder(cassettes), Secrets(suite.settings.redact)
    planned: dict[str, dict[Run, int]] = {}
    groups = {name: [task.id for task in group] for name, group in by_cassette(suite.tasks).items()}
    ids = {task.id for task in suite.tasks}
    retired: dict[str, str] = {}
    for run in (part for whole in runs for part in whole.parts):
        _check_run(run, suite, folder)
        for each in run.info.tasks:
            planned.setdefault(each.id, {})[run] = each.trials
            if each.id not in ids:
                retired[each.id] = each.world or each.id
    if not folder.is_dir():
        raise SandboxError(f"There are no cassettes at {shown(folder)}. Record them, or pass --cassettes.")
    found = Pruning(orphans=list(_orphans(folder, [*groups, *retired.values()])))
    for id, name in retired.items():
        if name in groups:
            groups[name].append(id)
        elif cassette_path(folder, name).exists():
            found.spared.setdefault("not in the suite, but in a given run", []).append(id)
    look_for_tools(suite.settings, suite.agent)
    called = {call.tool for run in runs for trial in run.trials() for call in trial.calls}
    for name, members in groups.items() if runs else ():
        if (path := cassette_path(folder, name)).exists():
            try:
                used = {line for id in members for line in _used(id, planned.get(id, {}))}
                if dropped := _prune_one(suite, secrets, path, used, called, write=write):
                    found.unused[path] = dropped
            except _Spared as why:
                found.spared.setdefault(str(why), []).append(name)
    for path in found.orphans if write else ():
        with CassetteFile(path).lock, disk_errors("delete", path):
            path.unlink()
    return found


def _check_run(run: Run, suite: Suite, folder: Path) -> None:
    name = shown(run.folder)
    if run.info.suite != suite.name:
        raise SandboxError(f"{name} is a run of the suite {run.info.suite!r}, not {suite.name!r}. Pass its own runs.")
    if run.info.mode == "live":
        raise SandboxError(f"{name} is a live run, which uses no cassette. Pass a replayed or recorded run.")
    if (theirs := cassettes_of(run, suite)).resolve() != folder.resolve():
        raise SandboxError(f"{name} used the cassettes in {shown(theirs)}, not {shown(folder)}. Pass --cassettes.")


def _orphans(folder: Path, names: list[str]) -> Iterator[Path]:
    # In lower case, because on some file systems a name in another case is the same file.
    known = {cassette_path(folder, name).name.lower() for name in names}
    for path in sorted(folder.glob("*.jsonl")):
        if path.name.lower() not in known and path.is_file():
            try:
                CassetteFile(path).read_header()
            except SandboxError:
                continue  # Someone else's file.
            yield path


def _used(task_id: str, planned: dict[Run, int]) -> set[str]:
    """The fingerprints of the lines that a task's trials used."""
    if not planned:
        raise _Spared("did not run")
    used: set[str] = set()
    for run, trials in planned.items():
        finished = 0
        for trial in run.trials(task_id):
            finished += (trial.finished or trial.struck) and trial.verdict != "unresolved"
            used.update(trial.used)
        if finished < trials or run.info.fresh:
            raise _Spared("did not finish every trial")
    return used


def _prune_one(
    suite: Suite, secrets: Secrets, path: Path, used: set[str], called: set[str], *, write: bool
) -> list[Entry]:
    cassette = load_cassette(path, suite.settings, secrets, TOOLS, suite.root)
    with cassette.writing() if write else nullcontext():
        lineage = Lineage(cassette.index)
        if cassette.file.being_recorded or not cassette.file.header.finished:
            raise _Spared("recording in progress, or cut off")
        if cassette.unusable or not used <= lineage.by_fingerprint.keys():
            raise _Spared("cassette changed since the run")
        tools, recorded = cassette.index.tools, cassette.recorded_rules
        simulated = {name for name in tools if TOOLS.simulator(suite.settings, name, recorded.get(name))}
        # No trial may need these, but they check the simulators that answer in their place.
        checks = {entry.fingerprint() for entry in lineage.entries if entry.query.tool in simulated}
        kept = _needed(lineage, used | checks, called)
        dropped = [entry for entry in lineage.entries if entry not in kept]
        if write and dropped:
            rewrite(cassette, dropped, {}, has_setup=suite.settings.setup is not None)
        return dropped


def _needed(lineage: Lineage, used: set[str], called: set[str]) -> set[Entry]:
    asked: set[Question] = set()

    def snapshots(step: Entry | None) -> list[Entry]:
        return [entry for entry in lineage.children.get(step, ()) if entry.query is SNAPSHOT]

    def needs(entry: Entry) -> Iterator[Entry | None]:
        yield from (entry.parent, lineage.source(entry), *snapshots(entry))
        # Without its rival, an answer that is a miss today would be served.
        yield from (lineage.index.answers.get(entry.key), entry.rival)
        # A poll's last answer holds for ever, so one that lost its later answers would never end.
        if (question := question_of(entry)) and question not in asked:
            asked.add(question)
            yield from lineage.repeats[question]

    kept = reachable([*(lineage.by_fingerprint[name] for name in used), *snapshots(None)], needs)
    return kept | reachable(_evidence(lineage, kept, called), needs)


def _evidence(lineage: Lineage, kept: set[Entry], called: set[str]) -> Iterator[Entry]:
    """Lines without which an ignored value's echo would be a miss, or fixed text would pass for one."""
    wordings = {to_json(value) for entry in kept for value in entry.query.free.values() if value and type(value) is str}
    for entry in lineage.entries:
        is_earlier_text = not (entry.worded or entry.line.id) and any(
            each[1:-1] in entry.line.text() for each in wordings
        )
        # Another task's trials may rest on a second sample, if they call the same tool.
        tool = (entry.parent or entry).query.tool if entry.query is SNAPSHOT else entry.query.tool
        if is_earlier_text or (entry.samples and tool in called):
            yield entry
