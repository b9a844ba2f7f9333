"""Write metrics and counts for people."""

from __future__ import annotations

from replaybox._evaluation.scores.result import Range, Scores


def number(value: float, digits: int = 2) -> str:
    """Rounded, but never up to a perfect 1 or down to 0."""
    step = 10**-digits
    return f"{value if value in (0, 1) else min(max(value, step), 1 - step):.{digits}f}"


def span(metric: Range, digits: int = 2) -> str:
    return number(metric.low, digits) + ("" if metric.low == metric.high else f"-{number(metric.high, digits)}")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def tally(scores: Scores) -> str:
    others = {"failed": scores.failed, "unresolved": scores.unresolved}
    listed = [f"{amount:,} {verdict}" for verdict, amount in others.items() if amount]
    return ", ".join([f"{scores.passed:,} of {count(scores.n, 'trial')} passed", *listed])
