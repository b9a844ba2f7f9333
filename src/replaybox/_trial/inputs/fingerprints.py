"""Say which code, and which parts of the task, gave an answer, and whether any of them has changed since."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from weakref import WeakKeyDictionary

from replaybox._cassette.lines import EARLIER_WRITE, Given, Line, Stamp
from replaybox._data.settings import Settings
from replaybox._data.task import Task
from replaybox._redaction.names import Rule, rule_for_variable
from replaybox._redaction.secrets import Secrets
from replaybox._trial.inputs.held import Search, holdings
from replaybox._trial.inputs.plain import digest_of, is_plain
from replaybox._trial.inputs.reach import Reach, reach_of
from replaybox._trial.inputs.watched_task import names_read, value_read, watched
from replaybox._trial.tool import Tool, tools_beside

_TASK = "task."


class Fingerprints:
    """Today's stamps for one task. Where a method takes a tool, None stands for the snapshot."""

    def __init__(self, task: Task, settings: Settings, secrets: Secrets, tools: Callable[[], list[Tool]]) -> None:
        self._tools = tools
        self._task = task
        self._settings = settings
        self._secrets = secrets
        self._reads: defaultdict[str, set[str]] = defaultdict(set)
        self._of_tools: WeakKeyDictionary[Tool, Stamp] = WeakKeyDictionary()
        self._of_task: Stamp = {}
        self._unchanged: dict[str, tuple[Tool | None, Stamp | None]] = {}
        """By a tool's name, the latest stamp that was found to be today's."""
        self.fixed: dict[str, tuple[Tool, dict[str, Given]]] = {}
        """By name, a tool that holds nothing, with the variants that it has matched and so always will."""
        self._searches: WeakKeyDictionary[Tool, Search] = WeakKeyDictionary()
        self.members: Callable[[], Mapping[str, Line]] = dict
        """The notes of the tasks that were seen to start in the cassette's first state."""
        # What `setup` reads differs between the tasks of a world, so it goes on their notes and not on shared answers.
        self._readers = () if task.world and settings.snapshot else ("setup",)
        self._is_start_known = bool(self._readers)

    def task_for(self, reader: str) -> Task:
        """The task to hand to `setup`, `snapshot` or the tool of this name."""
        return watched(self._task, self._reads[reader])

    def stamp(self, tool: Tool | None) -> Stamp | None:
        """For an answer that the backend has just given."""
        if tool and tool.quiet:
            return None
        reads = (
            name for reader in (*self._readers, tool.name if tool else "snapshot") for name in self._read_by(reader)
        )
        return self._of_code(tool) | {name: self._digest_in_task(name) for name in reads} or None

    def changes(self, stamp: Stamp | None, tool: Tool | None) -> list[str]:
        """What is no longer as it was, in words. What cannot be seen today, such as a missing `setup`, is let pass."""
        if self._is_start_known and tool and self._unchanged.get(tool.name) == (tool, stamp):
            return []
        return self._changes(stamp, tool) + ([] if self._is_start_known else self._changes_of_start())

    def _changes(self, stamp: Stamp | None, tool: Tool | None) -> list[str]:
        found: list[str] = []
        for name, then in (stamp or {}).items():
            now = self._digest_in_task(name) if name.startswith(_TASK) else self._of_code(tool).get(name, then)
            # Digests of compiled code can be compared only under the Python that they name.
            if name == EARLIER_WRITE or (now != then and now.rpartition(":")[0] == then.rpartition(":")[0]):
                found.append(f"the code of {tool.name}" if tool and name == "tool" else _subject(name))
        if tool and not found:
            self._unchanged[tool.name] = tool, stamp
        return found

    def stamp_of_start(self) -> Stamp:
        """The code that gives the first snapshot, and what `setup` has read of the task."""
        return self._of_snapshot | {name: self._digest_in_task(name) for name in self._read_by("setup")}

    def unlike(self, member: Line) -> list[str]:
        """What is not as it was when that member of the world was checked."""
        return self._changes(member.code, None)

    def gives_setup_known_values(self) -> bool:
        """False for a task that may start elsewhere than its world, whose lines it must then leave alone."""
        stamps = [member.code or {} for member in list(self.members().values())]
        return not stamps or any(
            all(self._digest_in_task(name) == then for name, then in stamp.items() if name.startswith(_TASK))
            for stamp in stamps
        )

    @contextmanager
    def assuming_same_start(self) -> Iterator[None]:
        """While a task is being checked. Its first snapshot must not replace the world's as it would a stale one."""
        self._is_start_known = True
        try:
            yield
        finally:
            self._is_start_known = False

    def _changes_of_start(self) -> list[str]:
        found = min(map(self.unlike, list(self.members().values())), key=len, default=[])
        self._is_start_known = not found and bool(self.members())
        return found

    def search(self, tool: Tool) -> Search:
        """Finds what a tool holds, apart from what the backend's code changes."""
        if (found := self._searches.get(tool)) is None:
            beside = {name for each in tools_beside(tool) for name in reach_of(*each.functions).changed}
            found = self._searches[tool] = self._search(reach_of(*tool.functions), beside)
        return found

    def _search(self, reach: Reach, also_changed: Iterable[str] = ()) -> Search:
        changed = reach.changed.union(reach_of(self._settings.setup, self._settings.snapshot).changed, also_changed)
        return Search(reach, changed, self._is_backends, self._tools)

    def _is_backends(self, value: object) -> bool:
        hooks = (self._settings.setup, self._settings.snapshot)
        objects = [each for hook in hooks for each in holdings(hook).values()]
        objects += [namespace.get(name) for namespace, name in reach_of(*hooks).globals]
        return any(each is value for each in objects)

    def is_secret(self, path: str, value: object) -> bool:
        """For a held value. Replay runs with other keys, or with none."""
        name = "token" if ".cookies." in path else path.rpartition(".")[2]
        rule = rule_for_variable(name)
        # A `key` may as well select a row, so there the value decides, as it does for a `token`.
        given = {"token" if rule is Rule.PERHAPS else name: value} if isinstance(value, str) else {}
        return rule >= Rule.SECRET or bool(self._secrets.conceal(given) != given)

    def _read_by(self, reader: str) -> list[str]:
        return [_TASK + name for name in names_read(self._reads[reader])]

    def _digest_in_task(self, name: str) -> str:
        if name not in self._of_task:
            self._of_task[name] = digest_of(value_read(self._task, name.removeprefix(_TASK)))
        return self._of_task[name]

    def _of_code(self, tool: Tool | None) -> Stamp:
        if tool is None:
            return self._of_snapshot
        if (found := self._of_tools.get(tool)) is None:
            found = self._of_tools[tool] = self._of_functions("tool", *tool.functions)
        return found

    @cached_property
    def _of_snapshot(self) -> Stamp:
        return self._of_functions("snapshot", self._settings.snapshot)

    def _of_functions(self, name: str, *functions: object) -> Stamp:
        reach = reach_of(*functions)
        # The methods that a tool calls may be those of an object which only `setup` makes.
        setup = reach_of(self._settings.setup, also_named=reach.attributes)
        return {part: each.digest for part, each in ((name, reach), ("setup", setup)) if each.digest} | self._of_setup

    @cached_property
    def _of_setup(self) -> Stamp:
        """The values that `setup` was made with. Those inside its objects are the backend's state."""
        setup = self._settings.setup
        given = reach_of(setup).parameters
        roots = {name: each for name, each in holdings(setup).items() if name in given or isinstance(setup, partial)}
        found = self._search(reach_of(setup)).values({name: each for name, each in roots.items() if is_plain(each)})
        return {f"setup.{name}": digest_of(each) for name, each in found.items() if not self.is_secret(name, each)}


def without_task(stamp: Stamp) -> Stamp:
    """The part of a stamp that holds for every task."""
    return {name: digest for name, digest in stamp.items() if not name.startswith(_TASK)}


def _subject(name: str) -> str:
    return "a write before it" if name == EARLIER_WRITE else f"`{name}`"
