"""Run `verify` and `prune` in this process, on a suite that the test has built."""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

from click.testing import CliRunner

from replaybox import Suite, Task, tool
from replaybox._cli.group import sandbox


class Upkeep:
    """Each path is a function that plays one trial."""

    def __init__(self, project, monkeypatch):
        self.folder = project.root / "cassettes" / "s"
        self.cassette = self.folder / "t.jsonl"
        self._module = ModuleType("suite_under_upkeep")
        self._module.__file__ = str(project.root / "suite_under_upkeep.py")
        self._root, self._paths = project.root, []
        monkeypatch.setitem(sys.modules, self._module.__name__, self._module)
        monkeypatch.setattr(sys, "path", list(sys.path))

    def define(self, tasks=("t",), **options):
        listed = [Task(id, "Go.", [lambda outcome: True]) for id in tasks]
        self.suite = self._module.suite = Suite("s", lambda trial: self._paths[trial.index](), listed, **options)
        self.suite.root = self._root

    def play(self, mode, *paths, **options):
        self._paths = paths
        return self.suite.run(mode, trials=len(paths), jobs=1, **options)

    def record(self, *paths, **options):
        result = self.play("record", *paths, **options)
        assert result.passed == result.n, result.tasks
        return result.run

    def replay(self, path):
        """What the path returns in replay, or "miss"."""
        answers = []
        self.play("replay", lambda: answers.append(path()), tasks="t")
        return answers[0] if answers else "miss"

    def command(self, name, *arguments, code):
        words = [name, f"{self._module.__name__}:suite", *map(str, arguments)]
        result = CliRunner().invoke(sandbox, words, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def confirm(self, run, *arguments, code):
        words = ["confirm", str(run), "--suite", "suite_under_upkeep:suite", *arguments]
        result = CliRunner().invoke(sandbox, words, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def replayed(self, *paths):
        self.record(*paths)
        return Path(self.play("replay", *paths).run)

    def grade_with(self, *graders):
        self.suite.tasks = tuple(Task(task.id, "Go.", graders) for task in self.suite.tasks)


class Store:
    """A backend with stock, generated ids, a login and a job that takes some polls."""

    def __init__(self):
        self.price, self.fee, self.polls_needed, self.report = 5, 0, 2, "fine"
        self.setups = self.writes = self.serial = 0
        self.down = False
        self.reset()

    def tools(self):
        return SimpleNamespace(
            look=tool(self.look, read_only=True, scope="stock/{item}"),
            take=tool(self.take, scope="stock/{item}", ignore="reason"),
            open_ticket=tool(self.open_ticket, volatile="ticket_id"),
            read_ticket=tool(self.read_ticket, read_only=True),
            job=tool(self.job, read_only=True),
        )

    def reset(self, task=None):
        self.setups += 1
        self.stock, self.tickets, self.polls = {"a": 10, "b": 10}, {}, 0

    def state(self, task=None):
        return {"stock": dict(self.stock), "done": self.polls > self.polls_needed}

    def look(self, item):
        if self.down:
            raise ConnectionError("refused")
        return {"left": self.stock[item], "price": self.price}

    def take(self, item, reason=""):
        self.writes += 1
        self.stock[item] -= 1
        return {"left": self.stock[item], "fee": self.fee, "reason": reason}

    def open_ticket(self):
        self.serial += 1
        self.tickets[f"T-{self.serial:06}"] = "open"
        return {"ticket_id": f"T-{self.serial:06}"}

    def read_ticket(self, ticket_id):
        return {"link": f"/tickets/{ticket_id}", "status": self.tickets[ticket_id], "price": self.price}

    def job(self):
        self.polls += 1
        return self.report if self.polls > self.polls_needed else "pending"


def until_done(job):
    for _ in range(20):
        if (status := job()) != "pending":
            return status
    return "pending"
