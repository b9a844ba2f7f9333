"""The options of one run, as `suite.run` and the command both take them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from replaybox._sandbox.settings import Mode
from replaybox._sandbox.task import Kind
from replaybox._validation import Names, as_tuple, invalid

_Count = Annotated[int, Field(ge=1)]


class RunArguments(TypedDict, total=False):
    """For type checkers. `RunOptions` documents and validates them."""

    trials: int | None
    k: int | None
    jobs: int
    tasks: str | Sequence[str]
    tags: str | Sequence[str]
    kinds: str | Sequence[str]
    label: str | None
    cassettes: str | os.PathLike[str] | None
    out: str | os.PathLike[str] | None
    fresh: bool
    min_pass_k: float | None
    baseline: Any
    resume: str | os.PathLike[str] | None
    requests_per_minute: float | None


class RunOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Mode | None = None
    """Default: replay; record with `fresh`; with `resume`, that run's."""
    trials: _Count | None = None
    """For each task that does not set its own. Default: 8."""
    same_trials: bool = False
    """`trials` holds for every task, as it does for `sandbox record`."""
    k: _Count | None = None
    jobs: _Count = 8
    """How many trials run at once."""
    tasks: Names = ()
    """Ids, or patterns such as `refund-*`."""
    tags: Names = ()
    kinds: Annotated[tuple[Kind, ...], BeforeValidator(as_tuple)] = ()
    label: str | None = None
    cassettes: Path | None = None
    out: Path | None = None
    fresh: bool = False
    min_pass_k: float | None = None
    baseline: Any = None
    """A run's folder, its JSON file, `last`, or a result."""
    resume: Any = None
    requests_per_minute: float | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.fresh and self.mode not in (None, "record"):
            raise ValueError(f"--fresh records, so it cannot go with --{self.mode}")
        fixed = {"-n": self.trials, "--task": self.tasks, "--tag": self.tags, "--kind": self.kinds}
        fixed_too = {"--out": self.out, "--fresh": self.fresh}
        if self.resume and (given := [flag for flag, value in (fixed | fixed_too).items() if value]):
            raise ValueError(f"--resume finishes a run as it was planned, so leave out {given[0]}")
        return self


def parse_run_options(options: Mapping[str, Any]) -> RunOptions:
    try:
        return RunOptions.model_validate(options)
    except ValidationError as error:
        raise invalid("Cannot run", error, RunArguments.__annotations__) from None
