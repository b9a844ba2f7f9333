"""Split the variance of a trial's verdict between the task, each parameter, the fault and chance.

A cell is one task under one variant. Cells' pass rates differ partly by chance, so that much is taken off each
factor's spread. Without that, a parameter that does nothing would seem to matter whenever n is small.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
lazy from statistics import fmean, pvariance

from replaybox._data.params import params_text
from replaybox._scores.result import VarianceShares, VariantResult

_ROUNDING = 1e-12


def variance_shares(variants: Sequence[VariantResult]) -> VarianceShares | None:
    """Over the decided trials of the tasks that have two or more in every cell. None if those all agree."""
    rows = zip(*(each.tasks for each in variants), strict=True)
    usable = [row for row in rows if all(task.passed + task.failed > 1 for task in row)]
    if not usable:
        return None
    cells = [task for row in usable for task in row]
    sizes = [task.passed + task.failed for task in cells]
    rates = [task.passed / n for task, n in zip(cells, sizes, strict=True)]
    chances = [rate * (1 - rate) * n / (n - 1) for rate, n in zip(rates, sizes, strict=True)]
    noise_of_a_level = sum(chance / n for chance, n in zip(chances, sizes, strict=True)) / len(cells) ** 2

    def spread(levels: Sequence[Hashable]) -> float:
        """An unbiased estimate of the variance between the true means of the cells' levels."""
        groups = defaultdict(list)
        for level, rate in zip(levels, rates, strict=True):
            groups[level].append(rate)
        return pvariance(map(fmean, groups.values())) - noise_of_a_level * (len(groups) - 1)

    by_task = spread([task.id for task in cells])
    by_fault = spread([each.fault for each in variants] * len(usable))
    levels = {name: [params_text({name: each.params[name]}) for each in variants] for name in variants[0].params}
    by_param = {name: spread(values * len(usable)) for name, values in levels.items() if len(set(values)) > 1}
    together = spread(range(len(cells))) - by_task - by_fault - sum(by_param.values())
    total = sum(max(part, 0) for part in (by_task, by_fault, together, fmean(chances), *by_param.values()))
    if total < _ROUNDING:
        return None

    def share(part: float) -> float:
        return part / total if part > _ROUNDING else 0

    return VarianceShares(
        tasks=len(usable),
        task=share(by_task),
        params={name: share(part) for name, part in by_param.items()},
        fault=share(by_fault) if any(each.fault for each in variants) else None,
        interactions=share(together),
        chance=share(fmean(chances)),
    )
