"""Tell how a run's variants compare, as rows and sentences that every report shares."""

from collections.abc import Iterator

from rich.console import Console

from replaybox._listing import some_of
from replaybox._reports.commands import run_argument
from replaybox._reports.numbers import between, count, span
from replaybox._reports.terminal import one_line, print_table, say
from replaybox._reports.usage import per_trial, usage_text
from replaybox._runs.store import Run
from replaybox._scores.result import Difference, Result, VarianceShares, VariantResult
from replaybox._scores.variants import severity

_MOST_DIFFERENCES = 12


def variant_rows(result: Result) -> list[tuple[str, ...]]:
    """A header, then a row for each variant."""
    variants, k = result.variants, result.k
    spent = [per_trial(each.usage) for each in variants]
    columns: dict[str, list[str]] = {
        "variant": [each.name for each in variants],
        "passed": [f"{each.passed}/{each.n}" for each in variants],
        "pass rate": [span(each.pass_rate, 3) for each in variants],
        f"pass^{k}": [span(each.pass_hat_k, 3) for each in variants],
        "95% interval": [between(each.pass_hat_k_interval) for each in variants],
        "struck": ["" if each.struck is None else f"{each.struck}/{each.n}" for each in variants],
        **{f"{name}/trial": [each[name] for each in spent] for name in spent[0]},
        "gate": [each.gate for each in variants],
    }
    return list(zip(*((name, *cells) for name, cells in columns.items() if any(cells)), strict=True))


def variant_remarks(result: Result) -> Iterator[str]:
    """Which differences are more than chance, and where the variance lies."""
    pairs: dict[tuple[int, int], list[Difference]] = {}
    for each in result.differences:
        if each.significant:
            pairs.setdefault((each.better, each.worse), []).append(each)
    allowing = f"allowing for {count(len(result.differences), 'comparison')}"
    yield f"More than chance, {allowing}:" if pairs else f"No difference is more than chance, {allowing}."
    for (better, worse), found in sorted(pairs.items())[:_MOST_DIFFERENCES]:
        metrics = [
            f"{'pass rate' if each.metric == 'pass_rate' else f'pass^{result.k}'} ({_p(each)})" for each in found
        ]
        yield f"  {result.variants[better].name} beats {result.variants[worse].name} on {' and '.join(metrics)}"
    if len(pairs) > _MOST_DIFFERENCES:
        yield f"  and {len(pairs) - _MOST_DIFFERENCES:,} more; --json lists them all"
    yield _variance(result.variance, result)
    if any(per_trial(result.usage)[name] for name in ("cost", "judges")):
        yield f"All variants together: {usage_text(result.usage)}."
    if spared := [each.name for each in result.variants if each.struck and each.struck < each.n]:
        yield f"Trials that met no fault count as they ended, in: {some_of(spared)}."


def print_variants(console: Console, result: Result) -> None:
    rows = variant_rows(result)
    print_table(console, rows, "<" + ">" * (len(rows[0]) - 2) + "<")
    say(console)
    for remark in variant_remarks(result):
        say(console, remark)


def with_scores(run: Run, result: Result) -> list[tuple[Run, Result]]:
    """Each variant's trials and scores; for a run of one variant, just its own."""
    return list(zip(run.parts, result.variants or [result], strict=True))


def worst_part(run: Run, result: Result) -> tuple[Run, Result]:
    return min(with_scores(run, result), key=lambda pair: severity(pair[1]))


def print_variant_title(console: Console, run: Run, title: str = "Variant") -> None:
    if run.info.variant_name:
        say(console, f"{title}: {one_line(run.info.variant_name)} ({run_argument(run)})", "bold")


def strikes(result: Result) -> str:
    """Empty unless the scores are those of a variant with a fault."""
    if not (isinstance(result, VariantResult) and result.fault):
        return ""
    return f"The fault {result.fault} struck in {result.struck:,} of {count(result.n, 'trial')}."


def variant_title(result: Result) -> str:
    """Empty for a run of one variant."""
    return one_line(result.name) if isinstance(result, VariantResult) else ""


def _p(difference: Difference) -> str:
    return "p<0.001" if difference.p < 0.001 else f"p={difference.p:.2g}"


def _variance(shares: VarianceShares | None, result: Result) -> str:
    if shares is None:
        if not any(each.passed for each in result.variants) or not any(each.failed for each in result.variants):
            return "Share of the variance: no two verdicts differ."
        return "Share of the variance: not known. It needs two decided trials of a task in every variant."
    parts = [("task", shares.task), *shares.params.items(), ("fault", shares.fault)]
    parts += [("interactions", shares.interactions), ("chance", shares.chance)]
    over = f", over {shares.tasks:,} of the tasks" if shares.tasks < len(result.tasks) else ""
    return f"Share of the variance{over}: " + ", ".join(f"{name} {at:.0%}" for name, at in parts if at is not None)
