"""Set a run beside its baseline: has pass^k dropped, what moved, and what else changed.

The tests themselves are in `exact_tests`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from replaybox._listing import some_of
from replaybox._scores import exact_tests
from replaybox._scores.exact_tests import LEVEL, TOGETHER, Finding, OpenPair, Pair, find_drops, fisher_p
from replaybox._scores.gate import Decision, check_baseline, strictest
from replaybox._scores.metrics import hat_range
from replaybox._scores.result import (
    GATING_KINDS,
    KINDS,
    Comparison,
    KindComparison,
    Range,
    Result,
    TaskChange,
    TaskResult,
    Variance,
)
from replaybox._scores.usage import total_usage


class _SharedTask(NamedTuple):
    """A task that both runs hold."""

    old: TaskResult
    new: TaskResult

    def __str__(self) -> str:
        return f"{self.new.id} ({self.old.passed}/{self.old.n} to {self.new.passed}/{self.new.n})"


def compare(old: Result, new: Result) -> Comparison:
    """Compare the tasks that both runs hold, at the new run's k and by their kinds in the new run."""
    before, after = ({task.id: task for task in run.tasks} for run in (old, new))
    check_baseline(old, new.suite, after, new.k)
    shared = [_SharedTask(before[task.id], task) for task in new.tasks if task.id in before]
    groups = {kind: group for kind in KINDS if (group := [task for task in shared if task.new.kind == kind])}
    kinds, decisions, dropped = _compare_kinds(groups, new.k)
    if not decisions and any(kind in new.kinds for kind in GATING_KINDS):
        decision = Decision("unresolved", "the baseline holds none of the critical or regression tasks")
    else:
        decision = strictest(list(decisions.values()))
    added, removed = tuple(id for id in after if id not in before), tuple(id for id in before if id not in after)
    if decision.gate == "passed" and (added or removed):
        counts = " and ".join(f"{len(ids):,} {how}" for how, ids in (("added", added), ("removed", removed)) if ids)
        decision = Decision("passed", f"{decision.reason} (tasks not compared: {counts})")
    variances = (_variance(*task) if old.mode == "live" else _variance(task.new, task.old) for task in shared)
    return Comparison(
        suite=new.suite,
        baseline=old.found_at,
        k=new.k,
        gate=decision.gate,
        gate_reason=decision.reason,
        old_pass_rate=hat_range([task.old for task in shared], 1),
        new_pass_rate=hat_range([task.new for task in shared], 1),
        old_usage=total_usage(task.old.usage for task in shared),
        new_usage=total_usage(task.new.usage for task in shared),
        kinds=tuple(kinds),
        moved=_moved(shared, dropped),
        added=added,
        removed=removed,
        changed=_changed(old, new, shared),
        variance=None if (old.mode == "live") == (new.mode == "live") else tuple(filter(None, variances)),
    )


def _compare_kinds(
    groups: Mapping[str, Sequence[_SharedTask]], k: int
) -> tuple[list[KindComparison], dict[str, Decision], set[str]]:
    """Each kind's comparison, the decisions on the kinds that gate, and the tasks that fail the gate by themselves."""
    gating = {kind: group for kind, group in groups.items() if kind in GATING_KINDS}
    best_pairs = {kind: [OpenPair.of(*task).best for task in group] for kind, group in gating.items()}
    worst_pairs = {kind: [OpenPair.of(*task).worst for task in group] for kind, group in gating.items()}
    best = find_drops(best_pairs, k)
    worst = best if worst_pairs == best_pairs else find_drops(worst_pairs, k)

    if TOGETHER in best:
        groups = {**gating, TOGETHER: [task for group in gating.values() for task in group], **groups}

    kinds: list[KindComparison] = []
    decisions: dict[str, Decision] = {}
    for kind, group in groups.items():
        old, new = hat_range([task.old for task in group], k), hat_range([task.new for task in group], k)
        compared = KindComparison(kind=kind, tasks=len(group), old=old, new=new)
        if kind in gating:
            others = [worst_pairs[other] for other in gating if other != kind]
            unseen = exact_tests.unseen_failures(worst_pairs[kind], others)
            each_task = {
                "unseen_task_drop": max(failures / new_n for (_, new_n), failures in unseen.items()),
                "too_few_trials": tuple(task.new.id for task in group if unseen[task.old.n, task.new.n] == task.new.n),
            }
            compared = compared.model_copy(update=each_task)
        if kind in best:
            decision = _decide(compared, group, k, best[kind], worst[kind])
            if kind != TOGETHER or decision.gate not in (each.gate for each in decisions.values()):
                decisions[kind] = decision
            as_a_whole = {
                "gate": decision.gate,
                "p": Range(low=min(worst[kind].p, best[kind].p), high=best[kind].p),
                "unseen_drop": exact_tests.unseen_fall(
                    [OpenPair.of(*task).worst for task in group], k, worst[kind].level
                ),
            }
            compared = compared.model_copy(update=as_a_whole)
        kinds.append(compared)
    return kinds, decisions, {group[at].new.id for kind, group in gating.items() for at in best[kind].dropped}


def _decide(compared: KindComparison, group: Sequence[_SharedTask], k: int, best: Finding, worst: Finding) -> Decision:
    if best.dropped:
        return Decision("failed", f"a drop in {some_of(str(group[at]) for at in best.dropped)}")
    if best.alarm:
        fall = f"from {compared.old.low:.3g} to {compared.new.high:.3g}"
        return Decision("failed", f"pass^{k} of the {compared.kind} tasks dropped {fall} (p={best.p:.2g})")
    if worst.alarm:
        open_tasks = some_of(task.new.id for task in group if task.old.unresolved or task.new.unresolved)
        culprits = f" in {open_tasks}" if open_tasks else ""
        return Decision("unresolved", f"unresolved trials{culprits} decide whether the {compared.kind} tasks dropped")
    if too_few := compared.too_few_trials:
        return Decision(
            "unresolved",
            f"n is too small to detect even a dead task ({some_of(too_few)}); give both runs more trials with -n",
        )
    return Decision("passed", "no drop detected")


def _moved(shared: Sequence[_SharedTask], dropped: set[str]) -> tuple[TaskChange, ...]:
    def rise(task: _SharedTask) -> float:
        return task.new.pass_rate.low + task.new.pass_rate.high - task.old.pass_rate.low - task.old.pass_rate.high

    moved = sorted((task for task in shared if task.old.pass_rate != task.new.pass_rate), key=rise)
    return tuple(
        TaskChange(
            id=task.new.id,
            kind=task.new.kind,
            old=task.old,
            new=task.new,
            p=fisher_p(OpenPair.of(*task).best),
            dropped=task.new.id in dropped,
        )
        for task in moved
    )


def _changed(old: Result, new: Result, shared: Sequence[_SharedTask]) -> dict[str, tuple[str | None, str | None]]:
    facts: dict[str, tuple[str | None, str | None]] = {"label": (old.label, new.label), "mode": (old.mode, new.mode)}
    # A file of bare counts says nothing of what produced it, which is no sign of a change.
    if old.provenance and new.provenance:
        names = new.provenance | old.provenance
        facts |= {name: (old.provenance.get(name), new.provenance.get(name)) for name in names}
    facts |= {f"kind of {task.new.id}": (task.old.kind, task.new.kind) for task in shared}
    return {name: (was, now) for name, (was, now) in facts.items() if was != now}


def _variance(live: TaskResult, replayed: TaskResult) -> Variance | None:
    if replayed.shape == "flaky":
        return Variance(id=live.id, source="model and prompt", live=live, replayed=replayed)
    if live.shape in ("solid", "broken"):
        return None
    if replayed.shape == "unresolved" or (live.shape == "unresolved" and "outage" not in live.reason):
        return Variance(id=live.id, source="unknown", live=live, replayed=replayed)
    agreeing = live.passed if replayed.shape == "solid" else live.failed
    by_chance = fisher_p(Pair(replayed.n, replayed.n, live.n, agreeing)) > 2 * LEVEL
    return Variance(id=live.id, source="environment", live=live, replayed=replayed, could_be_chance=by_chance)
