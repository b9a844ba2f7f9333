"""Fill in the page's template."""

import base64
import hashlib
from collections import Counter
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from replaybox._files import shown
from replaybox._reports import comparison, numbers
from replaybox._reports.commands import resume_command
from replaybox._reports.ordering import worst_first
from replaybox._reports.page.plot import plot
from replaybox._reports.page.tasks import task_view
from replaybox._reports.terminal import one_line, printable
from replaybox._runs.store import Run
from replaybox._scores.result import Result


def page_html(run: Run, result: Result) -> str:
    template, style, script = (
        files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "page.js")
    )
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {each.__name__: each for each in (numbers.span, numbers.between, numbers.count, one_line)}
    prompts = {task.id: task.prompt for task in run.info.tasks}
    argument = shown(run.folder)
    unresolved = [each for each in run.summaries() if each.verdict == "unresolved"]
    tags = sorted(Counter(tag for task in result.tasks for tag in set(task.tags)).items())
    html = environment.from_string(template).render(
        result=result,
        started=run.info.started,
        tally=numbers.tally(result),
        resume=resume_command(run, argument, result),
        advice=Counter(each.advice for each in unresolved if each.advice).most_common(3),
        plot=plot(result),
        views=[task_view(run, argument, task, prompts[task.id]) for task in worst_first(result.tasks)],
        shapes=Counter(task.shape for task in result.tasks),
        tags=tags,
        tag_numbers={tag: number for number, (tag, _) in enumerate(tags)},
        compared=comparison,
        style=Markup(style),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return printable(html)
