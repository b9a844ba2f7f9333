"""Score a run from its tasks' counts and put it through the gate."""

from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike, fspath
from typing import Any

from replaybox._errors import SandboxError
from replaybox._scores import gate
from replaybox._scores.metrics import Counted, Tally, at_range, curve, hat_range, shape
from replaybox._scores.result import KINDS, CurvePoint, KindResult, Result, TaskResult, VariantResult
from replaybox._scores.statistics import BadCount, interval
from replaybox._scores.usage import total_usage
from replaybox._scores.variants import as_variant, combine, counterpart, counterparts, require_a_strike
lazy from replaybox._scores.comparison import compare  # It loads NumPy.

LOOKS = "looks"
"""In a provenance: how often the run has been judged with another number of trials, if more than once."""


def looks_of(provenance: Mapping[str, str]) -> int:
    return int(text) if (text := provenance.get(LOOKS, "")).isdecimal() else 1


def choose_k(trials: Mapping[str, int], k: int | None) -> int:
    """`k`, checked against each task's number of trials; by default the smallest of those."""
    if not trials:
        raise SandboxError("There are no tasks to score.")
    fewest = min(trials, key=trials.__getitem__)
    k = trials[fewest] if k is None else k
    if k < 1:
        raise BadCount(f"k must be at least 1, not {k}.")
    if k > trials[fewest]:
        raise BadCount(f"k={k} is more than the n={trials[fewest]} trials of {fewest}. Run more trials or lower k.")
    return k


def score(
    suite: str,
    mode: str,
    tallies: Sequence[Counted],
    *,
    k: int | None = None,
    min_pass_k: float | None = None,
    baseline: Result | None = None,
    label: str | None = None,
    run: str | PathLike[str] | None = None,
    provenance: Mapping[str, str] | None = None,
) -> Result:
    """Score a run. `min_pass_k` and `baseline` each replace the default gate; given both, it must pass both."""
    k = choose_k({tally.id: tally.n for tally in tallies}, k)
    tasks = task_results(tallies, k)
    groups = {kind: group for kind in KINDS if (group := [task for task in tasks if task.kind == kind])}
    kinds = {kind: KindResult(tasks=len(group), **_totals(group, k)) for kind, group in groups.items()}
    totals = _totals(tasks, k)
    points = curve(tasks)
    # The curve is a running product of floats; at the run's own k it must agree with the totals to the last digit.
    points[k - 1] = CurvePoint(k=k, pass_at_k=totals["pass_at_k"], pass_hat_k=totals["pass_hat_k"])
    decision = gate.no_failures(tasks) if min_pass_k is None else gate.at_least(tasks, k, min_pass_k)
    result = Result(
        suite=suite,
        mode=mode,
        k=k,
        gate=decision.gate,
        gate_reason=decision.reason,
        curve=tuple(points),
        kinds=kinds,
        label=label,
        run=None if run is None else fspath(run),
        provenance=dict(provenance or {}),
        tasks=tasks,
        **totals,
    )
    result = _against(baseline, result, min_pass_k is not None) if baseline else result
    if (looks := looks_of(result.provenance)) > 1:
        # Each look is another chance of a false alarm, and of a lucky pass.
        risk = f", so false alarms may reach {min(5 * looks, 100)}%" if result.comparison else ""
        note = f"{'a second look' if looks == 2 else f'look {looks}'}: trials were added to a scored run{risk}"
        return result.model_copy(update={"gate_reason": f"{result.gate_reason} ({note})"})
    return result


def _against(baseline: Result, result: Result, keeps_own_gate: bool) -> Result:
    decision = gate.Decision(result.gate, result.gate_reason)
    if (old := counterpart(baseline, result.provenance)) is None:
        return result.model_copy(update={"gate_reason": f"{decision.reason} (the baseline has no such variant)"})
    comparison = compare(old, result)
    against_baseline = gate.Decision(comparison.gate, comparison.gate_reason)
    decision = gate.strictest([decision, against_baseline]) if keeps_own_gate else against_baseline
    return result.model_copy(update={"gate": decision.gate, "gate_reason": decision.reason, "comparison": comparison})


def rescore(result: Result, *, k: int | None = None, baseline: Result | None = None) -> Result:
    """The same counts at another k, or against a baseline."""
    if baseline:
        counterparts(baseline, [each.provenance for each in result.variants or [result]])

    def again(old: Result) -> Result:
        about = old.model_dump(include={"label", "run", "provenance"})
        return score(old.suite, old.mode, old.tasks, k=k or old.k, baseline=baseline, **about)

    def variant_again(old: VariantResult) -> VariantResult:
        return require_a_strike(as_variant(again(old), old.name, old.params, old.fault, old.struck))

    if result.variants:
        return combine([variant_again(each) for each in result.variants], result.run)
    return variant_again(result) if isinstance(result, VariantResult) else again(result)


def task_results(tallies: Sequence[Counted], k: int) -> tuple[TaskResult, ...]:
    @cache  # Most tasks of a large suite have the same few counts.
    def scores(n: int, passed: int, failed: int) -> dict[str, Any]:
        counts = Tally("", "regression", n, passed, failed)
        return {**_scores([counts], k), "shape": shape(counts)}

    return tuple(TaskResult(**vars(tally) | scores(tally.n, tally.passed, tally.failed)) for tally in tallies)


def _scores(tasks: Sequence[Counted], k: int) -> dict[str, Any]:
    n, passed, failed = sum(t.n for t in tasks), sum(t.passed for t in tasks), sum(t.failed for t in tasks)
    return {
        "n": n,
        "passed": passed,
        "failed": failed,
        "unresolved": n - passed - failed,
        "pass_rate": hat_range(tasks, 1),
        "pass_at_k": at_range(tasks, k),
        "pass_hat_k": hat_range(tasks, k),
    }


def _totals(tasks: Sequence[Counted], k: int) -> dict[str, Any]:
    scores = _scores(tasks, k)
    estimate = scores["pass_hat_k"]
    scores["simulated"] = sum(task.simulated for task in tasks)
    scores["simulated_unchecked"] = sum(task.simulated_unchecked for task in tasks)
    scores["usage"] = total_usage(task.usage for task in tasks)
    return {**scores, "pass_hat_k_interval": interval(estimate.low, estimate.high, (task.n for task in tasks), k)}
