"""Real runs for the tests of reports. The agent plays a script for each trial."""

from pathlib import Path

from click.testing import CliRunner

from replaybox import Suite, Task, tool
from replaybox._cli.group import sandbox

HOSTILE = (
    "</script><img src=x onerror=\"document.title='hacked'\"><!--<script> [bold red]x[/bold red] \x1b]0;title\x07"
    "\x1b[2J\x00\x9b\ufffe ]]> &amp; {{ 7*7 }} | **b** _i_ `c` [l](http://example.com) www.example.com @all\r\n# h"
)
HOSTILE_NAME = "=<i>a|b</i> [red]*x*[/red] `'\"$(id)"


def command(*arguments, code=0):
    result = CliRunner().invoke(sandbox, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


class Planner:
    """A to-do backend. A trial passes unless its script ends in "bad"."""

    def __init__(self):
        self.items = []

        def add_task(title, due=None, note=""):
            self.items.append({"title": title, "due": due})
            return f"added {title}"

        def search(query=""):
            return len(self.items)

        def notify(text):
            raise AssertionError("a stub never runs")

        self.tools = {
            "add_task": tool(add_task, ignore=["note"]),
            "search": tool(search, read_only=True),
            "notify": tool(notify, stub="sent", scope=()),
        }

    def run(self, scripts, mode="record", *, name="planner", prompt="Plan my day.", tasks=None, **options):
        """`scripts` maps a task's id to a script for each trial: (tool, arguments) pairs, then the answer."""

        def agent(trial):
            *calls, answer = scripts[trial.task.id][trial.index]
            for name, arguments in calls:
                self.tools[name](**arguments)
            return answer

        def good(outcome):
            return not outcome.output.endswith("bad"), f"it said {outcome.output}"

        planned = [
            Task(id, prompt, [good], trials=len(each), **(tasks or {}).get(id, {})) for id, each in scripts.items()
        ]
        hooks = {"setup": lambda task: self.items.clear(), "snapshot": lambda task: {"items": self.items}}
        suite = Suite(name, agent, planned, **hooks)
        suite.root = Path.cwd()  # Otherwise its cassettes would go to the project that holds this file.
        return suite.run(mode, jobs=1, **options)


def add(title="milk", **arguments):
    return "add_task", {"title": title, **arguments}


def search(query=""):
    return "search", {"query": query}


GOOD = [search(), add(due="friday"), "ok"]
BAD = [search(), add(), "bad"]
UNRECORDED = [search(), add("something else"), "ok"]


def mixed_run(**options):
    """Every shape and kind, replayed."""
    scripts = {
        "steady": [GOOD] * 8,
        "wobbly": [GOOD, BAD, GOOD, BAD, GOOD, GOOD, BAD, GOOD],
        "stretch": [BAD] * 8,
        "unsure": [GOOD] * 8,
    }
    tasks = {
        "steady": {"kind": "critical", "tags": ["money"]},
        "wobbly": {"tags": ["money", "due dates"]},
        "stretch": {"kind": "capability"},
    }
    planner = Planner()
    planner.run(scripts, tasks=tasks)
    return planner.run(scripts | {"unsure": [GOOD] * 7 + [UNRECORDED]}, "replay", tasks=tasks, **options)


def hostile_run(**options):
    """Markup and control characters wherever an agent, a tool or a task can put text."""
    scripts = {HOSTILE_NAME: [[add(HOSTILE), f"{HOSTILE} bad"], [add(), HOSTILE]]}
    tasks = {HOSTILE_NAME: {"tags": [HOSTILE]}}
    return Planner().run(scripts, name=HOSTILE_NAME, prompt=HOSTILE, tasks=tasks, label=HOSTILE, **options)
