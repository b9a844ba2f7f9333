"""Split a run's tasks into shards, and join the shards' runs into the one that would have been made whole."""

from collections.abc import Callable, Sequence
from pathlib import Path

from replaybox._data.settings import Mode
from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._listing import some_of
from replaybox._redaction.secrets import Secrets
from replaybox._runs.folders import start_run
from replaybox._runs.store import PlannedTask, Run, RunInfo
from replaybox._scores.result import Result
from replaybox._scores.scoring import looks_of
from replaybox._scores.variants import conditions


def shard_of(whole: RunInfo, number: int, count: int) -> RunInfo:
    """A shard holds whole tasks, and whole worlds if it records: a pass^k or a cassette is the work of one shard."""
    if count > len(whole.tasks):
        raise SandboxError(f"There are more shards ({count}) than tasks ({len(whole.tasks)}). Use fewer shards.")
    if not _share(whole.tasks, whole.mode, count, count):
        raise SandboxError(
            f"There are more shards ({count}) than cassettes, and one shard records all the tasks of a world. "
            "Use fewer shards, or --workers."
        )
    mine = _share(whole.tasks, whole.mode, number, count)
    return whole.model_copy(
        update={
            "shard": (number, count),
            "tasks": tuple(task for task in whole.tasks if task.id in mine),
            "whole": tuple(task.model_copy(update={"prompt": ""}) for task in whole.tasks),
            "provenance": whole.provenance | {"shard": f"{number}/{count}"},
        }
    )


def _share(tasks: Sequence[PlannedTask], mode: Mode, number: int, count: int) -> set[str]:
    """Tasks are dealt in an order that does not depend on the suite's, which may differ from machine to machine."""
    groups: dict[str, list[PlannedTask]] = {}
    for task in tasks:
        groups.setdefault(task.id if mode in ("replay", "live") else task.world or task.id, []).append(task)
    names = sorted(groups, key=lambda name: (-sum(task.trials for task in groups[name]), name))
    return {task.id for name in names[number - 1 :: count] for task in groups[name]}


def merge(
    shards: Sequence[Run], *, min_pass_k: float | None, baseline: Result | None, label: str | None, out: Path | None
) -> tuple[Run, Result]:
    """Trials that a shard never finished stay unresolved, and `--resume` runs them."""
    info = _merged_info(shards)
    info = info.model_copy(update={"min_pass_k": min_pass_k, "label": Secrets().conceal(label) or info.label})
    if out and any(out.resolve() == run.folder.resolve() for run in shards):
        raise SandboxError(f"--out {shown(out)} is one of the shards. Give the merged run a folder of its own.")
    holders = {task.id: run for run in shards for task in run.info.tasks}
    info.check_gates(baseline)
    merged = start_run(info, out)
    for at, part in enumerate(merged.parts):
        with part.appending() as add:
            for task in info.tasks:
                for line in holders[task.id].parts[at].lines(task.id):
                    add(line)
    return merged, merged.conclude(baseline)


def _merged_info(shards: Sequence[Run]) -> RunInfo:
    """Raises unless these are all the shards of one run, each once."""
    by_number: dict[int, Run] = {}
    for run in shards:
        if run.info.shard is None:
            raise SandboxError(
                f"{shown(run.folder)} is a whole run, not a shard, so its trials would overlap with any other's. "
                "Merge runs that were made with --shard."
            )
        _check_match(shards[0], run)
        number, count = run.info.shard
        if number in by_number:
            raise SandboxError(
                f"{shown(by_number[number].folder)} and {shown(run.folder)} overlap: both are shard {number}/{count}. "
                "Pass each shard once."
            )
        if {task.id for task in run.info.tasks} != _share(run.info.whole, run.info.mode, number, count):
            raise SandboxError(f"{shown(run.folder)} does not hold the tasks of shard {number}/{count}. Run it again.")
        by_number[number] = run
    if missing := [f"{number}/{count}" for number in range(1, count + 1) if number not in by_number]:
        which = f"Shards {some_of(missing)} are" if len(missing) > 1 else f"Shard {missing[0]} is"
        raise SandboxError(f"{which} missing. Pass all {count}; to make one: sandbox eval SUITE --shard {missing[0]}")
    _check_replayed_alike(shards)
    first = by_number[1].info
    tasks = {task.id: task for run in shards for task in run.info.tasks}
    shared = [pair for pair in first.provenance.items() if all(pair in run.info.provenance.items() for run in shards)]
    return first.model_copy(
        update={
            "shard": None,
            "whole": (),
            "tasks": tuple(tasks[task.id] for task in first.whole),
            "fresh": False,
            "label": first.label if all(run.info.label == first.label for run in shards) else None,
            "started": min(run.info.started for run in shards),
            "provenance": {name: value for name, value in shared if name != "shard"},
        }
    )


_MUST_MATCH: dict[str, Callable[[RunInfo], object]] = {
    "suite": lambda info: info.suite,
    "number of shards": lambda info: info.shard and info.shard[1],
    "mode": lambda info: info.mode,
    "--no-simulators": lambda info: not info.simulators,
    "tasks": lambda info: frozenset(task.id for task in info.whole),
    "trials (-n)": lambda info: frozenset(f"{task.id} x{task.trials}" for task in info.whole),
    "kinds": lambda info: frozenset(f"{task.id} {task.kind}" for task in info.whole),
    "--param and --fault": lambda info: ", ".join(
        " ".join(conditions(each.params, each.fault).values()) or "none" for each in info.parts
    ),
    "k": lambda info: info.k,
    "looks (--resume with -n)": lambda info: looks_of(info.provenance),
    "commit": lambda info: info.provenance.get("commit"),
    "prompts": lambda info: info.provenance.get("prompt"),
    "graders": lambda info: info.provenance.get("graders"),
}


def _check_match(first: Run, other: Run) -> None:
    for name, read in _MUST_MATCH.items():
        if (ours := read(first.info)) != (theirs := read(other.info)):
            if isinstance(ours, frozenset) and isinstance(theirs, frozenset):
                ours, theirs = (some_of(sorted(only), 3) or "no others" for only in (ours - theirs, theirs - ours))
            raise _mismatch(first, other, name, ours, theirs)


def _check_replayed_alike(shards: Sequence[Run]) -> None:
    models = {run: found for run in shards if (found := {each.model for each in run.summaries() if each.model})}
    for other in models:
        first = next(iter(models))
        if models[other].isdisjoint(models[first]):
            raise _mismatch(first, other, "model", min(models[first]), min(models[other]))
    # A shard that recorded has rightly changed its own tasks' cassettes.
    if shards[0].info.mode == "replay" and not any(each.new_calls for run in shards for each in run.summaries()):
        digests = {run: digest for run in shards if (digest := run.info.provenance.get("cassettes"))}
        for other in digests:
            first = next(iter(digests))
            if digests[first] != digests[other]:
                raise _mismatch(first, other, "cassettes", digests[first], digests[other])


def _mismatch(first: Run, other: Run, name: str, ours: object, theirs: object) -> SandboxError:
    return SandboxError(
        f"{shown(first.folder)} and {shown(other.folder)} are mismatched shards: they differ in {name} ({ours} "
        f"against {theirs}). Run every shard from one checkout, with the same options."
    )
