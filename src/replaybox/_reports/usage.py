"""Write cost and time for people."""

from collections.abc import Iterator, Sequence
from math import floor, log10

from replaybox._listing import some_of
from replaybox._scores.result import TaskResult
from replaybox._scores.usage import Usage


def money(dollars: float | None, unpriced: Sequence[str] = ()) -> str:
    """At least two significant digits, so that a small cost never reads as nothing."""
    if dollars is None:
        return "no price" if unpriced else ""
    return f"${dollars:,.{max(2, 2 - floor(log10(dollars))) if dollars else 2}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def per_trial(usage: Usage) -> dict[str, str]:
    """The means of a trial, by their headings. What was not measured is empty."""
    return {
        "cost": money(usage.per_trial(usage.cost), usage.unpriced),
        "judges": money(usage.per_trial(usage.judge_cost), usage.judge_unpriced),
        "time": duration(usage.per_trial(usage.seconds)),
    }


def usage_columns(tasks: Sequence[TaskResult]) -> list[tuple[str, ...]]:
    """Headings, then each task's means. With no model there are none: replay alone takes no time worth a column."""
    rows = [per_trial(task.usage) for task in tasks]
    names = [name for name in ("cost", "judges") if any(row[name] for row in rows)]
    names += ["time"] if names else []
    return [tuple(f"{name}/trial" for name in names), *(tuple(row[name] for name in names) for row in rows)]


def usage_text(usage: Usage) -> str:
    """Totals, with the means if there are several trials."""
    means, parts = per_trial(usage), []
    for payer, heading, cost, unpriced in (
        ("agent", "cost", usage.cost, usage.unpriced),
        ("judges", "judges", usage.judge_cost, usage.judge_unpriced),
    ):
        if unpriced:
            parts.append(f"{payer}: no price for {some_of(unpriced)}")
        elif cost is not None:
            parts.append(f"{payer} {money(cost)}" + (f" ({means[heading]} a trial)" if usage.trials > 1 else ""))
    if usage.trials:
        parts.append(f"{means['time']} a trial" if usage.trials > 1 else means["time"])
    return ", ".join(parts)


def usage_sentence(usage: Usage) -> str:
    has_model = any(per_trial(usage)[name] for name in ("cost", "judges"))
    return f"{'Cost and time' if has_model else 'Time'}: {usage_text(usage)}" if usage.trials else ""


def usage_changes(old: Usage, new: Usage) -> Iterator[str]:
    """Means are compared, since the two runs may differ in n."""
    before, after = per_trial(old), per_trial(new)
    for heading, title, total in (
        ("cost", "Cost", "cost"),
        ("judges", "Judges' cost", "judge_cost"),
        ("time", "Time", "seconds"),
    ):
        if old.trials and new.trials and (before[heading] or after[heading]):
            was, now = old.per_trial(getattr(old, total)), new.per_trial(getattr(new, total))
            change = f" ({now / was - 1:+.0%})" if was and now is not None else ""
            yield f"{title} per trial {before[heading] or 'none'} -> {after[heading] or 'none'}{change}"
