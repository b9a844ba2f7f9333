"""Lay out the plot of pass@k and pass^k against k, in the coordinates of its SVG."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from replaybox._scores.result import Range, Result

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 464, 12, 202
_MOST_POINTS = 24
_MOST_TICKS = 10


class Point(NamedTuple):
    """The scores at one k, and where that k lies on the horizontal axis."""

    k: int
    x: float
    pass_at_k: Range
    pass_hat_k: Range
    interval: tuple[float, float]


class Series(NamedTuple):
    """The coordinates of a curve's two bounds. Those of a score differ only where trials are unresolved."""

    low: list[tuple[float, float]]
    high: list[tuple[float, float]]


class Plot(NamedTuple):
    """All that the template needs to draw the plot."""

    points: list[Point]
    ticks: list[Point]
    levels: list[tuple[str, float]]
    pass_at_k: Series
    pass_hat_k: Series
    interval: Series
    left: int = _LEFT
    right: int = _RIGHT
    bottom: int = _BOTTOM


def plot(result: Result) -> Plot:
    last = len(result.curve)
    points = []
    for k in sorted({*_spread(range(1, last + 1), _MOST_POINTS), result.k}):
        share = (k - 1) / (last - 1) if last > 1 else 0.5
        x, metrics = round(_LEFT + 14 + share * (_RIGHT - _LEFT - 28), 1), result.curve[k - 1]
        points.append(Point(k, x, metrics.pass_at_k, metrics.pass_hat_k, result.interval_at(k)))

    def series(bounds: Iterable[tuple[float, float]]) -> Series:
        pairs = [((point.x, _y(low)), (point.x, _y(high))) for point, (low, high) in zip(points, bounds, strict=True)]
        return Series([low for low, _ in pairs], [high for _, high in pairs])

    return Plot(
        points,
        [points[at] for at in _spread(range(len(points)), _MOST_TICKS)],
        [(f"{level:g}", _y(level)) for level in (0, 0.25, 0.5, 0.75, 1)],
        series((point.pass_at_k.low, point.pass_at_k.high) for point in points),
        series((point.pass_hat_k.low, point.pass_hat_k.high) for point in points),
        series(point.interval for point in points),
    )


def _spread(numbers: Sequence[int], most: int) -> Sequence[int]:
    """At most so many, evenly spaced, with the first and the last."""
    if len(numbers) <= most:
        return numbers
    return [numbers[round(at * (len(numbers) - 1) / (most - 1))] for at in range(most)]


def _y(value: float) -> float:
    return round(_BOTTOM - value * (_BOTTOM - _TOP), 1)
