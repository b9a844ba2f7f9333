"""The scores of a run: what `suite.run()` returns and `--json` writes.

Only shapes live here. `scoring` fills them in, `comparison` sets two side by side and `result_file` reads one back.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from replaybox._scores.statistics import interval
from replaybox._scores.usage import NO_USAGE, Usage

Gate = Literal["passed", "failed", "unresolved"]
Metric = Literal["pass_rate", "pass_hat_k"]
Shape = Literal["solid", "broken", "flaky", "unresolved"]

KINDS = ("critical", "regression", "capability")
GATING_KINDS = ("critical", "regression")
WORST_FIRST: tuple[Gate, ...] = ("failed", "unresolved", "passed")
EXIT_CODES: dict[Gate, int] = {"passed": 0, "failed": 1, "unresolved": 3}


class _Frozen(BaseModel):
    """A model that cannot be changed, and whose validator is built on first use."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Range(_Frozen):
    """A metric with unresolved trials counted as failures (`low`) and as passes (`high`)."""

    low: float
    high: float


class Scores(_Frozen):
    """Counts of trials, and the metrics of one task or their mean over several."""

    n: int
    passed: int
    failed: int
    unresolved: int
    simulated: int = 0
    """How many of the verdicts rest on simulators."""
    simulated_unchecked: int = 0
    """How many of those rest on the simulator of a `never_run` tool, which no recording checks."""
    usage: Usage = NO_USAGE
    """Cost and time."""
    pass_rate: Range
    pass_at_k: Range
    pass_hat_k: Range


class TaskResult(Scores):
    """One task's scores."""

    id: str
    kind: str
    tags: tuple[str, ...] = ()
    shape: Shape
    reason: str = ""
    """The commonest reason why a trial failed or stayed unresolved."""
    reason_count: int = 0
    first_failed: int | None = None
    """The index of the first failed trial."""
    first_unresolved: int | None = None


class KindResult(Scores):
    """The totals of the critical, the regression or the capability tasks."""

    tasks: int
    pass_hat_k_interval: tuple[float, float]


class CurvePoint(_Frozen):
    """The suite's metrics at one k."""

    k: int
    pass_at_k: Range
    pass_hat_k: Range


class TaskChange(_Frozen):
    """One task in the baseline and in the new run."""

    id: str
    kind: str
    old: TaskResult
    new: TaskResult
    p: float
    """Fisher's one-sided p-value that the pass rate fell, in the best case for the unresolved trials."""
    dropped: bool
    """Whether that fall fails the gate by itself."""


class KindComparison(_Frozen):
    """The tasks of one kind that both runs hold, or the "critical and regression" tasks together."""

    kind: str
    tasks: int
    old: Range
    """pass^k in the baseline."""
    new: Range
    gate: Gate | None = None
    """None for capability tasks, which are not tested."""
    p: Range | None = None
    """The permutation test's p-value in the worst (`low`) and the best (`high`) case for the unresolved trials."""
    unseen_drop: float | None = None
    """About how far pass^k could fall below the baseline's, spread over the tasks, with no alarm."""
    unseen_task_drop: float | None = None
    """How far the pass rate of one solid task could fall with no alarm."""
    too_few_trials: tuple[str, ...] = ()
    """Tasks that could go from always passing to always failing with no alarm."""


class Variance(_Frozen):
    """Where the flakiness of one task comes from, going by a live and a replayed run."""

    id: str
    source: Literal["environment", "model and prompt", "unknown"]
    live: TaskResult
    replayed: TaskResult
    could_be_chance: bool = False
    """The flakiness vanished, but so few trials could show that by luck."""


class Comparison(_Frozen):
    """A run set beside its baseline."""

    suite: str
    baseline: str | None = None
    """The file or folder that the baseline was read from."""
    k: int
    gate: Gate
    gate_reason: str
    old_pass_rate: Range
    """Over the tasks that both runs hold."""
    new_pass_rate: Range
    old_usage: Usage = NO_USAGE
    """Likewise."""
    new_usage: Usage = NO_USAGE
    kinds: tuple[KindComparison, ...]
    moved: tuple[TaskChange, ...]
    """Tasks whose pass rate differs, the largest fall first."""
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: dict[str, tuple[str | None, str | None]]
    """What else differs, as (old, new): label, mode, model, commit, cassettes, graders, prompt, a task's kind."""
    variance: tuple[Variance, ...] | None = None
    """None unless exactly one of the runs was live."""

    @property
    def exit_code(self) -> int:
        """0 if no drop was detected, 1 if one was, 3 if these runs cannot tell."""
        return EXIT_CODES[self.gate]


class Difference(_Frozen):
    """One metric of two variants, each given by its position in `variants`."""

    better: int
    worse: int
    metric: Metric
    p: float
    """Two-sided, and adjusted for the number of comparisons."""
    significant: bool


class VarianceShares(_Frozen):
    """What decides whether a trial passes. The shares add up to 1."""

    tasks: int
    """How many tasks had enough decided trials to count."""
    task: float
    params: dict[str, float]
    fault: float | None
    interactions: float
    """What only a combination explains, such as a prompt that helps some tasks and harms others."""
    chance: float
    """Between trials of one task under one variant."""


def _is_absent(value: object) -> bool:
    return not value


class Result(Scores):
    """The scores of a run, and the gate's verdict on them. Metrics are means over tasks."""

    suite: str
    mode: str
    k: int
    gate: Gate
    gate_reason: str
    pass_hat_k_interval: tuple[float, float]
    """95%, for these tasks. It spans `pass_hat_k.low` to `pass_hat_k.high`."""
    curve: tuple[CurvePoint, ...]
    """For k from 1 to the smallest n."""
    kinds: dict[str, KindResult]
    """Only the kinds that the run has."""
    label: str | None = None
    run: str | None = None
    """The folder that holds the trials."""
    found_at: str | None = Field(None, exclude=True)
    """The file or folder that these scores were read from."""
    provenance: dict[str, str] = {}
    """Names or digests of what produced the run: model, commit, cassettes, graders, prompt."""
    comparison: Comparison | None = None
    tasks: tuple[TaskResult, ...]
    error: str | None = Field(None, exclude_if=_is_absent)
    """Why the run tested less than it was asked to: a fault that never struck."""
    variants: tuple[VariantResult, ...] = Field((), exclude_if=_is_absent)
    """Empty unless there are several. The scores above are then the worst one's, and `usage` is their sum."""
    differences: tuple[Difference, ...] = Field((), exclude_if=_is_absent)
    variance: VarianceShares | None = Field(None, exclude_if=_is_absent)

    @property
    def baseline_path(self) -> str | None:
        """Where the baseline that it was judged against was read from."""
        return next((each.comparison.baseline for each in (self, *self.variants) if each.comparison), None)

    @property
    def exit_code(self) -> int:
        """0 if the gate passed, 1 if it failed even in the best case, 3 if it could not decide; 2 for an `error`."""
        return 2 if self.error else EXIT_CODES[self.gate]

    def interval_at(self, k: int) -> tuple[float, float]:
        """The 95% interval for one point of the curve."""
        estimate = self.curve[k - 1].pass_hat_k
        return interval(estimate.low, estimate.high, (task.n for task in self.tasks), k)


class VariantResult(Result):
    """The scores of one variant of a run that has several."""

    name: str
    params: dict[str, Any]
    fault: str | None
    struck: int | None
    """In how many trials the fault struck."""
