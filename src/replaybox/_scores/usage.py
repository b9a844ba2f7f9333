"""The money and time that trials took."""

from collections.abc import Iterable
from math import fsum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Usage(BaseModel):
    """Totals over the trials that ran. A cost is in US dollars, and is None if it is not known: never zero."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    trials: Annotated[int, Field(ge=0)] = 0
    seconds: _Amount = 0
    cost: _Amount | None = None
    """Of the agent's models."""
    judge_cost: _Amount | None = None
    """Of the graders' models."""
    unpriced: tuple[str, ...] = ()
    """The agent's models that have no price."""
    judge_unpriced: tuple[str, ...] = ()

    def per_trial(self, total: float | None) -> float | None:
        """One of the totals, as a mean."""
        return total / self.trials if self.trials and total is not None else None


NO_USAGE = Usage.model_construct()


def total_usage(parts: Iterable[Usage]) -> Usage:
    parts = list(parts)
    cost, unpriced = total_cost((part.cost, part.unpriced) for part in parts)
    judge_cost, judge_unpriced = total_cost((part.judge_cost, part.judge_unpriced) for part in parts)
    return Usage(
        trials=sum(part.trials for part in parts),
        seconds=round(fsum(part.seconds for part in parts), 4),
        cost=cost,
        judge_cost=judge_cost,
        unpriced=unpriced,
        judge_unpriced=judge_unpriced,
    )


def total_cost(parts: Iterable[tuple[float | None, tuple[str, ...]]]) -> tuple[float | None, tuple[str, ...]]:
    """Adds up costs and their unpriced models. A sum that left a model out would flatter, so there is none."""
    parts = list(parts)
    known = [cost for cost, _ in parts if cost is not None]
    unpriced = tuple(sorted({model for _, models in parts for model in models}))
    return round(fsum(known), 10) if known and not unpriced else None, unpriced
