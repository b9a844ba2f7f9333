"""Read back the JSON that `--json` writes.

Only the counts are believed: every metric is computed again, so an edited file cannot contradict itself.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._scores.metrics import Count, Tally
from replaybox._scores.result import Comparison, Gate, Result
from replaybox._scores.scoring import choose_k, score
from replaybox._scores.variants import as_variant, combine


@dataclass(kw_only=True)
class _Task(Tally):
    """A task's counts in the file."""

    unresolved: Count

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if (total := self.passed + self.failed + self.unresolved) != self.n:
            raise ValueError(f"{self.id} has n={self.n}, but its passed, failed and unresolved add up to {total}")
        return self


class _Scores(BaseModel):
    """The part of the file that is believed."""

    model_config = ConfigDict(defer_build=True)

    suite: str
    mode: Literal["replay", "record", "record-reads", "live"]
    k: int
    gate: Gate
    gate_reason: str = ""
    error: str | None = None
    label: str | None = None
    run: str | None = None
    provenance: dict[str, str] = {}
    comparison: Comparison | None = None
    tasks: Annotated[list[_Task], Field(min_length=1)]

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        [(commonest, times)] = Counter(task.id for task in self.tasks).most_common(1)
        if times > 1:
            raise ValueError(f"it lists the task {commonest} {times} times")
        choose_k({task.id: task.n for task in self.tasks}, self.k)
        return self


class _Variant(_Scores):
    """An entry of `variants`."""

    name: str
    params: dict[str, Any]
    fault: str | None
    struck: Count | None = None


class _Run(_Scores):
    """The whole file."""

    variants: list[_Variant] = []

    @model_validator(mode="after")
    def _has_like_variants(self) -> Self:
        if len({(each.k, frozenset(each.params), *(task.id for task in each.tasks)) for each in self.variants}) > 1:
            raise ValueError("its variants differ in their k, their tasks or the names of their parameters")
        return self


def read_result(path: Path) -> Result:
    """The run that a JSON file describes."""
    try:
        stored = _Run.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise SandboxError(f"Cannot read the run {shown(path)}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SandboxError(
            f"{shown(path)} does not hold a run's scores: {_fault(error)}. "
            "Pass a file that `sandbox eval SUITE --json FILE` wrote."
        ) from None
    if not stored.variants:
        return _scored(stored)
    variants = [as_variant(_scored(each), each.name, each.params, each.fault, each.struck) for each in stored.variants]
    return combine(variants, stored.run)


def _scored(stored: _Scores) -> Result:
    about = stored.model_dump(include={"k", "label", "run", "provenance"})
    result = score(stored.suite, stored.mode, stored.tasks, **about)
    verdict = {name: getattr(stored, name) for name in ("gate", "gate_reason", "comparison", "error")}
    return result.model_copy(update=verdict)


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno} is not valid JSON ({error.msg})"
    if not isinstance(error, ValidationError):
        return f"it is not JSON text ({error})"
    first = error.errors()[0]
    is_no_object = first["type"] in ("model_type", "dataclass_type")
    message = "expected a JSON object" if is_no_object else first["msg"].removeprefix("Value error, ")
    where = ".".join(map(str, first["loc"]))
    return (f"{where}: {message}" if where else message).rstrip(".")
