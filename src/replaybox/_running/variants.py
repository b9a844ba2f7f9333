"""Plan a run's variants, and give each trial its parameters and its fault."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from replaybox._data.faults import Fault, PlacedFault, find_fault
from replaybox._data.params import Params, check_params, params_text, parse_param
from replaybox._errors import SandboxError
from replaybox._redaction.secrets import Secrets
from replaybox._running.run_options import RunOptions
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._runs.records import TrialSummary
from replaybox._runs.store import PlannedVariant, Run
from replaybox._scores.variants import variant_names
from replaybox._trial.faults import calls_to_spare, matching_calls
from replaybox._trial.view import seed_of
from replaybox._validation import suggestion


class Conditions(msgspec.Struct, frozen=True):
    """What a trial gets from its variant. It is plain data, so that it can be sent to a worker."""

    variant: int = 0
    """Counts from 1 in a run that has several."""
    params: Params | None = None
    fault: str | None = None
    calls_spared: int = 0

    def placed_fault(self, suite: SuiteDefinition) -> PlacedFault | None:
        return PlacedFault(self.fault, find_fault(self.fault, suite.faults), self.calls_spared) if self.fault else None


NO_CONDITIONS = Conditions()


class DueTrial(NamedTuple):
    """A trial of some task that is still to run."""

    trial: int
    variant: int
    """Its position among the run's variants."""


type Due = dict[str, list[DueTrial]]


def plan_variants(suite: SuiteDefinition, options: RunOptions) -> list[PlannedVariant]:
    """Every combination of the parameters, first clean and then under each fault."""
    choices = {name: [default] for name, default in suite.params.items()}
    for name, values in options.params.items():
        if name not in suite.params:
            hint = suggestion(name, suite.params) if suite.params else f"Declare it: Suite(params={{{name!r}: ...}})."
            raise SandboxError(f"The suite has no parameter {name!r}. {hint}")
        parsed = [parse_param(name, each, suite.params[name]) if isinstance(each, str) else each for each in values]
        distinct = {params_text(check_params({name: each}, "Cannot run")): each for each in parsed}
        choices[name] = list(distinct.values())
    for name in options.faults:
        find_fault(name, suite.faults)
    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    faults = (None, *dict.fromkeys(options.faults))
    return [PlannedVariant(params=params, fault=fault) for params in combinations for fault in faults]


def resumed_variants(run: Run, suite: SuiteDefinition) -> list[PlannedVariant]:
    return [PlannedVariant(params=_real_params(each.params, suite), fault=each.fault) for each in run.info.parts]


def as_stored(variants: Sequence[PlannedVariant], secrets: Secrets) -> dict[str, Any]:
    """The fields of `run.json` that describe these variants. With only one, it holds just the parameters."""
    hidden = [(secrets.conceal(each.params), each.fault) for each in variants]
    if len(hidden) == 1:
        return {"params": hidden[0][0] or None}
    names = variant_names(hidden)
    named = zip(names, hidden, strict=True)
    return {"variants": tuple(PlannedVariant(name=name, params=params, fault=fault) for name, (params, fault) in named)}


def _real_params(stored: Params | None, suite: SuiteDefinition) -> Params:
    """A stored run's parameters with their secrets put back, and today's defaults for those added since."""
    if not stored:
        return suite.params
    secrets = Secrets(suite.settings.redact)
    defaults = secrets.conceal(suite.params)
    others = {
        name: value for name, value in stored.items() if name not in defaults or not _is_same(defaults[name], value)
    }
    return suite.params | dict(secrets.reveal(others))


def _is_same(first: object, second: object) -> bool:
    return type(first) is type(second) and first == second


def position_of(trial: TrialSummary, variants: Sequence[PlannedVariant]) -> int:
    """A variant that was regraded alone keeps its number, in a run that has no other."""
    return trial.variant - 1 if len(variants) > 1 else 0


def stored_conditions(run: Run, suite: SuiteDefinition, task: str, index: int) -> Conditions:
    """For playing a stored trial again."""
    spared = run.summary(task, index).calls_spared
    return Conditions(run.info.variant or 0, _real_params(run.info.params, suite), run.info.fault, spared)


def split_off_first_clean(due: Due, variants: Sequence[PlannedVariant]) -> tuple[Due, Due]:
    """Each task's first trial in the clean variants, which shows the calls that a fault can strike; and the rest."""
    first: Due = {}
    rest: Due = {}
    for task, trials in due.items():
        for trial in trials:
            is_first = trial.trial == 0 and not variants[trial.variant].fault
            (first if is_first else rest).setdefault(task, []).append(trial)
    return first, rest


class VariantTrials:
    """Gives each trial of one variant what it starts from."""

    def __init__(self, part: Run, params: Params, suite: SuiteDefinition) -> None:
        self._part = part
        self._conditions = Conditions(part.info.variant or 0, params, part.info.fault)
        self._fault = find_fault(part.info.fault, suite.faults) if part.info.fault else None
        self._begun = {(each.task, each.index): each.calls_spared for each in part.summaries()}
        same = params_text(part.info.params or {})
        clean = (each for each in part.whole.parts if not each.info.fault)
        self._clean = next((each for each in clean if params_text(each.info.params or {}) == same), None)
        self._usual_calls: dict[str, int] = {}

    def start(self, task: str, index: int) -> tuple[bytes | None, Conditions]:
        """The stored line that the trial continues, if it has one, and its conditions."""
        if (spared := self._begun.get((task, index))) is not None:
            return self._part.line(task, index), replace(self._conditions, calls_spared=spared)
        if self._fault is None:
            return None, self._conditions
        spared = calls_to_spare(self._fault, seed_of(task, index), self._count_calls(task, self._fault))
        return None, replace(self._conditions, calls_spared=spared)

    def _count_calls(self, task: str, fault: Fault) -> int:
        """A seed can choose only among calls that the task is known to make: those of its first clean trial."""
        if task not in self._usual_calls:
            first = next(self._clean.trials(task), None) if self._clean and fault.is_placed_by_seed else None
            self._usual_calls[task] = matching_calls(fault, first.calls if first else ())
        return self._usual_calls[task]
