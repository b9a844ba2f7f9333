"""Write metrics and counts for people."""

from replaybox._scores.result import KindResult, Range, Result, Scores


def number(value: float, digits: int = 2) -> str:
    """Rounded, but never up to a perfect 1 or down to 0."""
    step = 10**-digits
    return f"{value if value in (0, 1) else min(max(value, step), 1 - step):.{digits}f}"


def span(metric: Range, digits: int = 2) -> str:
    return number(metric.low, digits) + ("" if metric.low == metric.high else f"-{number(metric.high, digits)}")


def between(interval: tuple[float, float]) -> str:
    return " to ".join(map(number, interval))


def scores_row(name: str, tasks: int, scores: KindResult | Result) -> tuple[str, ...]:
    """A row for the table that `scores_header` heads."""
    metrics = (span(metric, 3) for metric in (scores.pass_rate, scores.pass_at_k, scores.pass_hat_k))
    return name, f"{tasks:,}", *metrics, between(scores.pass_hat_k_interval)


def scores_header(k: int) -> tuple[str, ...]:
    return "kind", "tasks", "pass rate", f"pass@{k}", f"pass^{k}", "95% interval"


def count(amount: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ss") else f"{noun}s"
    return f"{amount:,} {noun if amount == 1 else plural}"


def on_simulators(scores: Scores) -> str:
    text = f"{count(scores.simulated, 'verdict')} {'rests' if scores.simulated == 1 else 'rest'} on simulators"
    return text + f" ({scores.simulated_unchecked:,} on never_run tools, unchecked)" * bool(scores.simulated_unchecked)


def tally(scores: Scores) -> str:
    others = {"failed": scores.failed, "unresolved": scores.unresolved}
    listed = [f"{amount:,} {verdict}" for verdict, amount in others.items() if amount]
    listed += [on_simulators(scores)] if scores.simulated else []
    return ", ".join([f"{scores.passed:,} of {count(scores.n, 'trial')} passed", *listed])
