"""Join the scores of a run's variants, and find each one's counterpart in a baseline."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from replaybox._data.params import Params, params_text
from replaybox._errors import SandboxError
from replaybox._listing import clip, some_of
from replaybox._scores.gate import Decision, strictest
from replaybox._scores.result import WORST_FIRST, Result, VariantResult
from replaybox._scores.usage import total_usage
from replaybox._scores.variance import variance_shares
lazy from replaybox._scores.contrasts import differences  # It loads NumPy.

_LONGEST_VALUE = 40


def variant_names(variants: Sequence[tuple[Params, str | None]]) -> list[str]:
    """Each is named by the parameters that vary, and by its fault."""
    varying = [name for name in variants[0][0] if len({params_text({name: each[name]}) for each, _ in variants}) > 1]
    words = [
        [f"{name}={_brief(params[name])}" for name in varying] + [f"fault={fault}"] * bool(fault)
        for params, fault in variants
    ]
    names = [" ".join(each) or "clean" for each in words]
    # Long values may differ only where they were cut.
    return names if len(set(names)) == len(names) else [f"{name} ({at})" for at, name in enumerate(names, 1)]


def _brief(value: object) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return clip(text, _LONGEST_VALUE)


def as_variant(result: Result, name: str, params: Params, fault: str | None, struck: int | None) -> VariantResult:
    """`struck` is None for a clean variant."""
    return VariantResult(**dict(result), name=name, params=params, fault=fault, struck=struck)


def require_a_strike(variant: VariantResult) -> VariantResult:
    """Trials that met no fault say nothing of how the agent copes with one."""
    if variant.struck != 0:
        return variant
    if variant.unresolved:
        doubt = Decision("unresolved", f"the fault {variant.fault} has struck in no trial yet")
        gate, reason = strictest([Decision(variant.gate, variant.gate_reason), doubt])
        return variant.model_copy(update={"gate": gate, "gate_reason": reason})
    reason = f"the fault {variant.fault} struck in none of {variant.n:,} trials, so it has tested nothing"
    error = f"T{reason[1:]}. Name a tool and a call that the agent makes; with no tool, a lost reply needs a write."
    gate = "failed" if variant.gate == "failed" else "unresolved"
    return variant.model_copy(update={"gate": gate, "gate_reason": reason, "error": error})


def severity(result: Result) -> tuple[int, float, float]:
    """Sorts the worst first."""
    return WORST_FIRST.index(result.gate), result.pass_hat_k.low, result.pass_rate.low


def combine(variants: Sequence[VariantResult], run: str | None) -> Result:
    """The run's own scores are its worst variant's, since a mean would describe no agent. Its usage is the sum."""
    worst = min(variants, key=severity)
    if worst.gate == "passed":
        reason = f"in all {len(variants)} variants, " + "; ".join(dict.fromkeys(each.gate_reason for each in variants))
    else:
        others = [each.name for each in variants if each.gate == worst.gate and each is not worst]
        reason = f"with {worst.name}, {worst.gate_reason}" + (f"; also with {some_of(others)}" if others else "")
    changes: dict[str, Any] = {
        "gate_reason": reason,
        "run": run,
        "usage": total_usage(each.usage for each in variants),
        "error": next((f"With {each.name}: {each.error}" for each in variants if each.error), None),
        "variants": tuple(variants),
        "differences": differences(variants, worst.k),
        "variance": variance_shares(variants),
    }
    return Result(**{name: getattr(worst, name) for name in Result.model_fields} | changes)


def conditions(params: Params | None, fault: str | None) -> dict[str, str]:
    """The entries of a provenance that say which variant it is, even in a run that has no other."""
    return ({"params": params_text(params)} if params else {}) | ({"fault": fault} if fault else {})


def counterpart(baseline: Result, provenance: Mapping[str, str]) -> Result | None:
    """A baseline of one variant serves for all. In any other, it is the one with the same fault and parameters."""
    if not baseline.variants:
        return baseline
    params: Params = {}
    with suppress(ValueError, TypeError):  # A file of scores may have been edited.
        params = dict(json.loads(provenance.get("params", "{}")))
    same_fault = [each for each in baseline.variants if each.fault == provenance.get("fault")]
    same = [each for each in same_fault if params_text(each.params | params) == params_text(params | each.params)]
    found = same or same_fault
    return found[0].model_copy(update={"found_at": baseline.found_at}) if len(found) == 1 else None


def counterparts(baseline: Result, provenances: Sequence[Mapping[str, str]]) -> list[Result]:
    """Raises if the baseline could judge none of a run's variants."""
    if found := [each for provenance in provenances if (each := counterpart(baseline, provenance))]:
        return found
    raise SandboxError(
        f"The baseline has no variant like this run's: it holds {some_of(each.name for each in baseline.variants)}. "
        "Use the same --param and --fault, or pass one variant of it, such as RUN/variant-1."
    )
