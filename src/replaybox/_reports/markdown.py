"""Write a run as Markdown, short enough for a CI job's summary or a comment on a pull request."""

import re
from collections.abc import Iterator, Sequence

from replaybox._files import shown
from replaybox._reports.commands import repro_command
from replaybox._reports.comparison import kind_rows, moved_rows, remarks, variance_rows
from replaybox._reports.divergence import divergence
from replaybox._reports.numbers import count, scores_header, scores_row, span, tally
from replaybox._reports.ordering import failures_by_blame, worst_first
from replaybox._reports.terminal import one_line
from replaybox._reports.usage import usage_columns, usage_sentence
from replaybox._reports.variants import strikes, variant_remarks, variant_rows
from replaybox._runs.store import Run
from replaybox._scores.result import Comparison, Result, TaskResult
from replaybox._scores.variants import severity

_MOST_TASKS = 100
_MOST_EXPLAINED = 10
_MOST_VARIANTS = 3
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# An underscore inside a word, a colon that starts no URL and a full stop that starts no host name are plain text.
_MARKUP = re.compile(r"[&<>\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
# GitHub finds mentions, issue numbers and emoji after Markdown is read, so only an invisible joiner stops them.
_GITHUB_REFERENCE = re.compile(r"(?!(?<=pass)@\d)[@#](?=\w)|:(?=[\w+-]+:)")
_JOINER = "\u2060"


def markdown_text(run: Run | None, result: Result) -> str:
    """Without `run`, what needs the trials is left out."""
    return "\n\n".join(_blocks(run, result)) + "\n"


def _blocks(run: Run | None, result: Result) -> Iterator[str]:
    yield f"## {_text(result.suite)}: gate {result.gate}"
    yield f"**Gate {result.gate}:** {_text(result.gate_reason, 1000)}."
    if not result.variants:
        yield from _scores(run, result)
        return
    yield "### Variants"
    yield _table(variant_rows(result))
    yield "\n".join(f"{'  - ' if each[0] == ' ' else '- '}{_text(each, 1000)}" for each in variant_remarks(result))
    worst = min(result.variants, key=severity)
    parts = zip(run.parts if run else [None] * len(result.variants), result.variants, strict=True)
    notable = [(part, each) for part, each in parts if each is worst or each.gate != "passed"]
    for part, each in sorted(notable, key=lambda pair: pair[1] is not worst)[:_MOST_VARIANTS]:
        yield f"## With {_text(each.name)}: gate {each.gate}"
        yield from _scores(part, each)


def _scores(run: Run | None, result: Result) -> Iterator[str]:
    k = result.k
    label = f" Label: {_text(result.label)}." if result.label else ""
    yield f"{tally(result)}, in {result.mode} mode.{label}"
    if spent := usage_sentence(result.usage):
        yield f"{_text(spent)}."
    if sentence := strikes(result):
        yield _text(sentence)
    if result.unresolved:
        yield "Each range runs from counting the unresolved trials as failures to counting them as passes."
    totals = [scores_header(k), scores_row("all", len(result.tasks), result)]
    if len(result.kinds) > 1:
        totals += [scores_row(kind, each.tasks, each) for kind, each in result.kinds.items()]
    yield _table(totals)
    if result.comparison:
        yield from _comparison(result.comparison)
    tasks = worst_first(result.tasks)
    yield "### Tasks"
    header = ("task", "kind", "passed", "unresolved", f"pass@{k}", f"pass^{k}", "shape", "commonest reason")
    rows = zip([header, *map(_task, tasks[:_MOST_TASKS])], usage_columns(tasks[:_MOST_TASKS]), strict=True)
    yield _table([(*row, *spent) for row, spent in rows])
    if rest := tasks[_MOST_TASKS:]:
        yield f"Not listed: {count(len(rest), 'task')}, {sum(task.shape == 'solid' for task in rest):,} of them solid."
    if run:
        yield from _explanations(run, result, tasks)


def _task(task: TaskResult) -> Sequence[str]:
    reason = f"{one_line(task.reason, 120)} ({task.reason_count})" if task.reason else ""
    scores = f"{task.passed}/{task.n}", str(task.unresolved), span(task.pass_at_k), span(task.pass_hat_k)
    return task.id, task.kind, *scores, task.shape, reason


def _comparison(comparison: Comparison) -> Iterator[str]:
    yield "### Against the baseline"
    for header, *rows in (kind_rows(comparison), moved_rows(comparison, None), variance_rows(comparison)):
        if rows:
            yield _table([header, *rows[:_MOST_TASKS]])
        if len(rows) > _MOST_TASKS:
            yield f"Not listed: {count(len(rows) - _MOST_TASKS, 'task')}."
    yield "\n".join(f"- {_text(line, 1000)}" for line in list(remarks(comparison))[:_MOST_TASKS])


def _explanations(run: Run, result: Result, tasks: Sequence[TaskResult]) -> Iterator[str]:
    flaky = [task for task in tasks if task.shape == "flaky"][:_MOST_EXPLAINED]
    live = run.info.mode == "live"
    if rows := [(task.id, sentence) for task in flaky for sentence in divergence(run.trials(task.id), live=live)]:
        yield "### Where failures part from passes"
        yield _table([("task", "difference"), *rows])
    firsts = failures_by_blame(result, run.info.min_pass_k)[:_MOST_EXPLAINED]
    if commands := "\n".join(repro_command(run, shown(run.folder), id, index) for id, index in firsts):
        fence = "`" * max(3, 1 + max(map(len, re.findall("`*", commands))))
        yield f"### {'Read' if live else 'Replay'} a failure"
        yield f"{fence}sh\n{commands}\n{fence}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines)


def _text(text: str, width: int = 300) -> str:
    """The text with its markup escaped. It is safe anywhere but at the start of a line."""
    line = _GITHUB_REFERENCE.sub(rf"\g<0>{_JOINER}", one_line(text, width))
    return _MARKUP.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), line).replace(_JOINER, "&#8288;")
