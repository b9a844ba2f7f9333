"""The options of one run, as `suite.run` and the command both take them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from replaybox._data.settings import RECORDING, Mode
from replaybox._data.task import Kind
from replaybox._validation import Names, as_tuple, invalid

_Count = Annotated[int, Field(ge=1)]


def _parse_shard(value: object) -> object:
    text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    parts = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not (parts and 1 <= int(parts[1]) <= int(parts[2])):
        raise ValueError(f"write it as I/N with I from 1 to N, such as 1/4, not {text!r}")
    return int(parts[1]), int(parts[2])


def _as_choices(value: object) -> object:
    return value if isinstance(value, list | tuple | range) else (value,)


_Choices = Annotated[tuple[Any, ...], BeforeValidator(_as_choices), Field(min_length=1)]


class RunArguments(TypedDict, total=False):
    """The keywords of `suite.run`, for type checkers. `RunOptions` documents and validates them."""

    trials: int | None
    k: int | None
    jobs: int | None
    workers: int | None
    dask: str | None
    shard: str | tuple[int, int] | None
    tasks: str | Sequence[str]
    tags: str | Sequence[str]
    kinds: str | Sequence[str]
    params: Mapping[str, Any]
    faults: str | Sequence[str]
    label: str | None
    cassettes: str | os.PathLike[str] | None
    out: str | os.PathLike[str] | None
    fresh: bool
    simulators: bool
    min_pass_k: float | None
    baseline: Any
    resume: str | os.PathLike[str] | None
    requests_per_minute: float | None
    max_cost: float | None
    stop_early: bool


class RunOptions(BaseModel):
    """The options of one run, checked."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Mode | None = None
    """Default: replay; with `resume`, that run's."""
    trials: _Count | None = None
    """For each task that does not set its own. Default: 8. With `resume`, the new total."""
    same_trials: bool = False
    """`trials` holds for every task, as it does for `sandbox record`."""
    k: _Count | None = None
    jobs: _Count | None = None
    """The most trials at once. Default: 8; with `workers` or `dask`, one for each worker or Dask thread."""
    workers: _Count | None = None
    """Run the trials in this many processes, one at a time in each."""
    dask: Annotated[str, Field(min_length=1)] | None = None
    """The address of a Dask scheduler to run the trials on."""
    shard: Annotated[tuple[int, int], BeforeValidator(_parse_shard)] | None = None
    """`"2/4"` or `(2, 4)`: run only the second of four shares of the tasks."""
    tasks: Names = ()
    """Ids, or patterns such as `refund-*`."""
    tags: Names = ()
    kinds: Annotated[tuple[Kind, ...], BeforeValidator(as_tuple)] = ()
    params: dict[str, _Choices] = {}
    """For each parameter, a value or a list of values to try. Every combination is a variant."""
    faults: Names = ()
    """Each is `NAME` or `NAME:TOOL`, and adds a variant beside every clean one."""
    label: str | None = None
    cassettes: Path | None = None
    out: Path | None = None
    fresh: bool = False
    simulators: bool = True
    """False leaves as misses the calls that simulators would answer."""
    min_pass_k: float | None = None
    baseline: Any = None
    """A run's folder, its JSON file, `last`, or a result."""
    resume: Any = None
    requests_per_minute: float | None = None
    max_cost: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """US dollars, for the agent and the judges together. Once they are spent, no further trial starts."""
    stop_early: bool = False
    """Start no further trial once the gate's verdict is certain."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.fresh and self.mode not in RECORDING:
            raise ValueError("--fresh records, so it needs record mode: `sandbox record` or `sandbox eval --record`")
        if self.workers and self.dask:
            raise ValueError("--workers and --dask are two places to run trials. Choose one")
        planned: dict[str, object] = {"--task": self.tasks, "--tag": self.tags, "--kind": self.kinds}
        planned |= {"--out": self.out, "--fresh": self.fresh, "--shard": self.shard}
        planned |= {"--param": self.params, "--fault": self.faults}
        if self.resume and (given := [flag for flag, value in planned.items() if value]):
            raise ValueError(f"--resume finishes a run as it was planned, so leave out {given[0]}")
        return self


def parse_run_options(options: Mapping[str, Any]) -> RunOptions:
    try:
        return RunOptions.model_validate(options)
    except ValidationError as error:
        raise invalid("Cannot run", error, RunArguments.__annotations__) from None
