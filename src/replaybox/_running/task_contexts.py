"""Find each task's cassette, keep it loaded while the task's trials run, and finish it afterwards."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.history import Identity
from replaybox._data.settings import RECORDING, Mode, Settings
from replaybox._data.task import cassette_name
from replaybox._errors import SandboxError
from replaybox._files import cassette_path, replace_file
from replaybox._integrations.hooks import TOOLS
from replaybox._redaction.secrets import Secrets
from replaybox._running.neighbours import Neighbours
from replaybox._running.sent_writes import SentWrites
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._trial.known_tools import look_for_tools
from replaybox._trial.overlap import Overlap
from replaybox._trial.simulation.checks import Check, Checks
from replaybox._trial.task_context import TaskContext, load_cassette
from replaybox._trial.tool import LOCALS, Tool, registered_tools

_IN_PLACE = ".in-place"
"""Marks, for workers and for --resume, a task that needs no draft."""
_KEPT_BYTES = 8_000_000
"""How much cassette text stays loaded from the first check until its task's turn."""


class TaskContexts:
    """The contexts of a run's tasks, each opened when its first trial starts."""

    def __init__(
        self,
        suite: SuiteDefinition,
        settings: Settings,
        mode: Mode,
        folder: Path,
        expected: Mapping[str, int],
        drafts: Path | None = None,
    ) -> None:
        """`expected` counts each task's trials to come. With `drafts`, those tasks record there instead."""
        self.suite = suite
        self.settings = settings
        self.mode = mode
        self.folder = folder
        self.drafts = drafts
        self.secrets = Secrets(settings.redact)
        self._tasks = {task.id: task for task in suite.tasks}
        self._expected = dict(expected)
        self._names = {task.id: cassette_name(task) for task in suite.tasks}
        self._tasks_to_come = Counter(self._names[id] for id in expected)
        """By the name of their cassette."""
        self._open: dict[str, TaskContext] = {}
        self._in_use: dict[str, Cassette] = {}
        self._ids = {name: id for id, name in self._names.items()}
        self._neighbours = Neighbours(
            self._ids, lambda name: self.path(self._ids[name]), self.load, may_change=mode != "replay"
        )
        self._sent = SentWrites(folder, self._ids, self._neighbours.get)
        self.overlap: Overlap | None = None
        """Set before any trial starts, if they may run at the same time."""
        self._mutex = threading.RLock()
        self.known = look_for_tools(settings, suite.agent)
        self.checks = Checks(self._every_cassette, partial(TOOLS.simulator, settings), settings, self.secrets)

    def path(self, task_id: str) -> Path:
        return (self._names[task_id] in self._tasks_to_come and self.draft(task_id)) or self.lasting_path(task_id)

    def lasting_path(self, task_id: str) -> Path:
        """The task's cassette, or its world's, whether or not a fresh one is being recorded."""
        return cassette_path(self.folder, self._names[task_id])

    def draft(self, task_id: str) -> Path | None:
        """Where a fresh recording waits until it may replace the task's cassette."""
        draft = self.drafts and cassette_path(self.drafts, self._names[task_id])
        return draft if draft and not draft.with_suffix(_IN_PLACE).exists() else None

    def exempt_first_recordings(self) -> None:
        """With no cassette to protect, record in place: after a crash, the next recording knows what was sent."""
        for task_id in self._expected:
            if (draft := self.draft(task_id)) and not self.lasting_path(task_id).exists():
                replace_file(draft.with_suffix(_IN_PLACE), b"")

    def check(self, prepare: Callable[[TaskContext], None] | None = None) -> None:
        """Raise for any cassette that is missing or unfit, before a model is paid for."""
        kept = 0
        for task_id in self._expected:
            if self.mode in RECORDING and not self.path(task_id).exists():
                continue
            is_shared = self._names[task_id] in self._in_use
            cassette = self.get(task_id).cassette
            if cassette and cassette.unusable:
                raise SandboxError(cassette.unusable)
            if prepare:
                prepare(self.get(task_id))
            kept += cassette.file.size + 2000 if cassette and not is_shared else 0
            if kept > _KEPT_BYTES:
                del self._open[task_id]
                if self._tasks_to_come[self._names[task_id]] == 1:
                    self._in_use.pop(self._names[task_id], None)

    def check_simulators(self) -> list[Check]:
        """Check those that are known before an agent runs. `checks` gets to any other when it is first needed."""
        settings = self.settings
        declared = [name for name, options in settings.mcp.items() if options.simulate]
        declared += [each.tool_name(each.method or "GET") for each in settings.http if each.options.simulate]
        simulators = [TOOLS.simulator(settings, name, None) for name in declared]
        simulators += [TOOLS.simulator_of(settings, tool) for tool in self.simulated_functions()]
        return self.checks.make(filter(None, simulators))

    def simulated_functions(self) -> list[Tool]:
        names = {tool.name for tool in registered_tools() if tool.options.simulate}
        tools = filter(None, map(self.known.certain, sorted(names)))
        return [tool for tool in tools if tool.options.simulate and self._is_own(tool)]

    @property
    def may_simulate(self) -> bool:
        options = [*self.settings.mcp.values(), *(each.options for each in self.settings.http)]
        options += [tool.options for tool in registered_tools()]
        return self.settings.simulators and any(each.simulate for each in options)

    def _is_own(self, tool: Tool) -> bool:
        """Any other is checked if a cassette names it, or when a trial needs it."""
        is_beside_suite = LOCALS not in tool.rules.source and tool.file == self.suite.source
        return self.known.reaches(tool) or is_beside_suite

    def recorded_tools(self) -> set[str]:
        return {tool for each in self._every_cassette() for tool in each.index.tools} - {""}

    def _every_cassette(self) -> Iterator[Cassette]:
        return map(self.load, filter(Path.exists, dict.fromkeys(map(self.path, self._tasks))))

    def load(self, path: Path) -> Cassette:
        """A cassette apart from the one that trials use."""
        return load_cassette(path, self.settings, self.secrets, TOOLS, self.suite.root)

    def get(self, task_id: str) -> TaskContext:
        with self._mutex:
            if task_id not in self._open:
                task, name = self._tasks[task_id], self._names[task_id]
                context = self._open[task_id] = TaskContext(
                    task,
                    self.settings,
                    self.secrets,
                    self.mode,
                    self.path(task_id),
                    TOOLS,
                    root=self.suite.root,
                    neighbourhood=self.folder,
                    hooks_take_task=True,
                    neighbours=partial(self._neighbours.others, name),
                    checks=self.checks,
                    cassette=self._in_use.get(name),
                )
                context.overlap, context.claim_write = self.overlap, partial(self._claim_write, name)
                if context.cassette:
                    self._in_use[name] = context.cassette
                    context.cassette.witnesses = partial(self._neighbours.witnesses, name)
                    context.cassette.on_change = partial(self._neighbours.note_change, name)
            return self._open[task_id]

    def expect_again(self, task_id: str) -> None:
        with self._mutex:
            self._tasks_to_come[self._names[task_id]] += not self._expected[task_id]
            self._expected[task_id] += 1

    def trial_done(self, task_id: str) -> None:
        with self._mutex:
            self._expected[task_id] -= 1
            if not self._expected[task_id]:
                self._open.pop(task_id, None)
                self._tasks_to_come[name := self._names[task_id]] -= 1
                if not self._tasks_to_come[name]:
                    self._close(name, finished=True)

    def close(self, sparing: str | None = None) -> None:
        """`sparing` names a task whose cassette stays loaded."""
        with self._mutex:
            self._open.clear()
            for name in self._in_use.keys() - {sparing and self._names[sparing]}:
                self._close(name, finished=False)

    def _close(self, name: str, *, finished: bool) -> None:
        if (cassette := self._in_use.pop(name, None)) and self.mode in RECORDING:
            cassette.close(finished=finished)

    def _claim_write(self, own: str, write: Identity) -> Cassette | None:
        with self._mutex:
            return self._sent.claim(own, write)
