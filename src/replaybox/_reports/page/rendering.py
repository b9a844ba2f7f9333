"""Fill in the page's template with the run's scores and the data that page.js opens for each task."""

import base64
import hashlib
from collections import Counter
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from replaybox._files import shown
from replaybox._reports import comparison, numbers, variants
from replaybox._reports.commands import resume_command
from replaybox._reports.ordering import worst_first
from replaybox._reports.page.plot import plot
from replaybox._reports.page.task_view import task_view
from replaybox._reports.terminal import one_line, printable
from replaybox._reports.usage import usage_sentence
from replaybox._runs.folders import local_path
from replaybox._runs.store import Run
from replaybox._scores.result import Comparison, Result, TaskChange
from replaybox._scores.variants import severity


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.add_extension("jinja2.ext.do")
    environment.filters |= {each.__name__: each for each in (numbers.span, numbers.between, numbers.count, one_line)}
    return environment.from_string(_resource("page.html"))


def page_html(run: Run, result: Result) -> str:
    style, script = _resource("page.css"), _resource("page.js")
    prompts = {task.id: task.prompt for task in run.info.tasks}
    resume = resume_command(run, shown(run.folder), result)
    unresolved = [each for each in run.summaries() if each.verdict == "unresolved"]
    tags = sorted(Counter(tag for task in result.tasks for tag in set(task.tags)).items())
    worst = variants.worst_part(run, result)[1]
    parts = variants.with_scores(run, result)
    views = [
        task_view(part, task, prompts[task.id], variants.variant_title(scores) if result.variants else "", resume)
        for part, scores in sorted(parts, key=lambda pair: severity(pair[1]))
        for task in worst_first(scores.tasks)
    ]
    trials = [trial for view in views for trial in view.trials]
    html = _template().render(
        result=result,
        started=run.info.started,
        tally=numbers.tally(result),
        spent=usage_sentence(worst.usage),
        resume=resume,
        advice=Counter(each.advice for each in unresolved if each.advice).most_common(3),
        plot=plot(result),
        views=views,
        variants=variants,
        worst=worst,
        is_unresolved=any(scores.unresolved for _, scores in parts),
        shapes=Counter(view.task.shape for view in views),
        tags=tags,
        verdicts=Counter(trial.verdict for trial in trials),
        endings=Counter((trial.verdict, trial.ending) for trial in trials if trial.cause).most_common(),
        sources=Counter(source for trial in trials for source in trial.sources).most_common(),
        baseline=shown(local_path(result.baseline_path)) if result.baseline_path else "",
        moves=_moves,
        compared=comparison,
        style=Markup(style),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return printable(html)


def _moves(compared: Comparison) -> dict[str, list[TaskChange]]:
    """A task is worse or better only if it is so however the unresolved trials end. The largest change is first."""
    worse = [task for task in compared.moved if task.new.pass_rate.high < task.old.pass_rate.low]
    better = [task for task in reversed(compared.moved) if task.new.pass_rate.low > task.old.pass_rate.high]
    decided = {task.id for task in (*worse, *better)}
    return {
        "Worse": sorted(worse, key=lambda task: not task.dropped),
        "Better": better,
        "Unresolved trials decide": [task for task in compared.moved if task.id not in decided],
    }
