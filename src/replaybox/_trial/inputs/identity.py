"""Tell apart calls with equal arguments whose tools hold other values, or read other files of the agent's.

Only recording shows what a tool reads, and by then the call has its key. So a line notes what it was `given`, the
first such call keeps its plain key, and a call that differs from it gets one more argument, which names its variant.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.history import Identity
from replaybox._cassette.lines import FILE, MODULE, VARIANT, Given, without_variant
from replaybox._cassette.rules import Query
from replaybox._copies.folder import TrialFolder, digest_of_path
from replaybox._data.stops import Stop
from replaybox._data.transcript import call_text
from replaybox._errors import SandboxError
from replaybox._files import project_root, shown
from replaybox._isolation.callers import LiveCall, caller
from replaybox._isolation.control import TrialControl
from replaybox._trial.inputs import environment, files
from replaybox._trial.inputs.clients import Defaults
from replaybox._trial.inputs.digests import OF_THE_MACHINE, UNSET, Digests, may_be_same
from replaybox._trial.inputs.environment import VARIABLE
from replaybox._trial.inputs.fingerprints import Fingerprints
from replaybox._trial.inputs.held import ABSENT, holdings, lacks_client, value_at
from replaybox._trial.inputs.module_variables import variables_of
from replaybox._trial.inputs.plain import digest_of, portable
from replaybox._trial.inputs.reach import digest, reach_of
from replaybox._trial.inputs.source import is_users, source_of
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import Held, ToolCall

_MOST_FILES = 20
"""Of those that a tool read and the agent did not write, which are noted in case another trial's agent does."""

_claims: WeakKeyDictionary[Cassette, dict[Identity, dict[str, Given]]] = WeakKeyDictionary()
"""The variants that trials are about to record, so that two which run side by side do not take one key."""
_state: set[tuple[str, str]] = set()
"""The values that the backend was seen to change, each by the digest of the code that reads it and its name."""
_modules: dict[str, Path] = {}


class Identities:
    """One trial's view of the values behind its calls."""

    def __init__(self, trial: TrialControl, cassette: Cassette, fingerprints: Fingerprints, folder: TrialFolder):
        self._trial = trial
        self._cassette = cassette
        self._digests = Digests(fingerprints)
        self.fingerprints = fingerprints
        self._folder = folder
        self._is_recording = trial.mode == "record"
        environment.watch_writes()
        if self._is_recording:
            environment.watch_reads()
        self._written = files.watch(trial) if self._is_recording or cassette.index.has_files else {}
        self._latest: dict[Tool, ToolCall] = {}
        """The latest call of each tool that holds values, which any live call may change."""

    def placed(self, call: ToolCall, query: Query) -> Query:
        """The query of the recorded variant that this call is, or of a new one."""
        index = self._cassette.index
        variants = index.variants.get(query.identity)
        if variants and self.fingerprints.fixed.get(call.tool.name) == (call.tool, variants):
            call.matched = variants[""]
            return query
        if not (variants or (self._is_recording and call.tool.functions)):
            return query
        variants = variants or {}
        if self._is_recording and call.tool.functions:
            call.held = self._capture(call)
            claimed = _claims.setdefault(self._cassette, {}).setdefault(query.identity, {})
            if not variants and query.identity not in index.calls:
                claimed.setdefault("", self._expected(call, query))
            variants = variants | {name: given for name, given in list(claimed.items()) if name not in variants}
        differing: Given = {}
        for name, given in variants.items():
            if not (found := self.differences(call, given, variants.values())):
                call.matched = given
                if not (name or self._is_recording) and given.keys() == {MODULE}:
                    self.fingerprints.fixed[call.tool.name] = call.tool, variants
                return _as_variant(query, name)
            differing |= found
        if not differing:
            return query
        name, call.differing = digest(repr(sorted(differing.items()))), differing
        if call.held:
            _claims[self._cassette][query.identity].setdefault(name, self._expected(call, query) | differing)
        return _as_variant(query, name)

    def differences(self, call: ToolCall, given: Given, variants: Collection[Given] = ()) -> Given:
        """Today's digests of the values that are not as a line was given them.

        One that this machine lacks is taken to be as recorded, unless the call has `variants` that differ in it.
        """
        tool, roots, held = call.tool, None, call.held.digests if call.held else {}
        clients: dict[int, Defaults] = {}
        found: Given = {}
        for name, then in given.items():
            if name == MODULE:
                now = _module_of(tool.file)
                if now in (then, "") or not _still_defines(str(then), tool):
                    continue
            elif name.startswith(FILE):
                now = self._digest_of_file(call, name)
            elif then is None or name in self._cassette.index.state or then == held.get(name):
                continue
            else:
                if name.startswith(VARIABLE):
                    value = _variable(call, name)
                elif name.partition(".")[0] in (roots := roots_of(call) if roots is None else roots):
                    value = value_at(roots, name, clients)
                    if value is ABSENT and lacks_client(roots, name):
                        continue
                else:
                    continue  # The code has changed, which makes the line stale.
                if (now := self._digests.like(then, name, value)) == then:
                    continue
                # Where the backend is at hand, a variable is unset on purpose.
                is_meant = self._is_recording and now == UNSET
                is_open = (may_be_same(then, now) and not is_meant) or self._is_only_switched_on(name, then)
                if is_open and all(each.get(name, then) == then for each in variants):
                    continue
                if ":" not in then:
                    now = self._digests.to_note(name, value)  # It may be a secret today.
            if now != then and not is_ignored(name, tool):
                found[name] = now
        return found

    def _is_only_switched_on(self, name: str, then: str) -> bool:
        """A variable that the recording did without, and that is set from outside, is a setting of the backend."""
        of_agent = environment.set_by_agent.get(self._trial, ())
        return then == UNSET and name.startswith(VARIABLE) and name.removeprefix(VARIABLE) not in of_agent

    def miss(self, call: ToolCall, differing: Given) -> Stop:
        rows = "".join(f"    `{name}` {how}\n" for name, how in self._explained(call, differing).items())
        call_made = call_text(call.query.tool, without_variant(call.query.args), 80)
        message = (
            f"no recording of {call_made} with this `{'`, `'.join(differing)}`\n\n"
            f"  {shown(self._cassette.file.path)} has the call, but the tool reads more than its arguments:\n{rows}"
            f"  If that selects no answer, add ignore={json.dumps([*call.tool.rules.ignore, *differing])}."
        )
        return Stop("miss", message, recordable=True)

    def _explained(self, call: ToolCall, differing: Given) -> dict[str, str]:
        found = {}
        for name, now in differing.items():
            if name == MODULE:
                found[name] = f"is {now}, whose {call.tool.name} is another function than the recorded one"
            elif name.startswith(FILE):
                found[name] = "has other content than when it was recorded" if now else "was not written by this trial"
            else:
                value = _variable(call, name) if name.startswith(VARIABLE) else value_at(roots_of(call), name)
                is_secret = value is not None and self.fingerprints.is_secret(name, value)
                today = "missing" if value is ABSENT else "a secret" if is_secret else repr(value)[:80]
                found[name] = f"is {today}, and was recorded with another value"
        return found

    def given(self, call: ToolCall, seen: LiveCall) -> Given | None:
        """What to note on the line of a call that has just been made."""
        if (held := call.held) is None:
            return None
        code = reach_of(*call.tool.functions).digest if held.digests else ""
        found: Given = {name: None if (code, name) in _state else now for name, now in held.digests.items()}
        found |= dict.fromkeys(seen.changed_values)
        has_child = files.ANY_FILE in seen.files_read  # It may read any variable.
        read = {name: value for name, value in held.environment.items() if has_child or name in seen.variables_read}
        built = environment.built_by(self.fingerprints.search(call.tool).reach, seen.variables_read)
        found |= self._of_variables({name: _variable(call, VARIABLE + name) for name in built} | read, read)
        ports = set(map(digest_of, list(files.ports))) if found else ()
        found = {name: None if now in ports else now for name, now in found.items()}
        if not seen.read_folder:
            found |= self._files_read(held, seen.files_read)
        of_backend = {VARIABLE + name for name in list(environment.set_by_backend)}
        found = {name: now for name, now in found.items() if not (name in of_backend or is_ignored(name, call.tool))}
        return _module_entry(call.tool) | (call.differing or {}) | found or None

    def changed_since(self, call: ToolCall) -> str | None:
        """A value that a replayed call was given, and that its tool no longer holds."""
        if not (call.held and call.entry):
            return None
        given, state = call.entry.line.given or {}, self._cassette.index.state
        code = reach_of(*call.tool.functions).digest
        changed = (name for name in self._changed(call) if given.get(name) and name not in state)
        return next((name for name in changed if (code, name) not in _state and not is_ignored(name, call.tool)), None)

    @contextmanager
    def watching(self, seen: LiveCall | None = None) -> Iterator[None]:
        """Around the backend's code: a value that it changes is its state, and selects no answer."""
        before = [(call, self._digests_now(call)) for call in list(self._latest.values())]
        try:
            yield
        finally:
            for call, digests in before:
                for name, _ in digests.items() - self._digests_now(call).items():
                    _state.add((reach_of(*call.tool.functions).digest, name))
                    if seen:
                        seen.changed_values.add(name)

    @contextmanager
    def as_on_arrival(self, call: ToolCall) -> Iterator[None]:
        """Put back the variables and the agent's files of a call that is made later than it was asked."""
        with ExitStack() as stack:
            for variable, value in call.held.variables.items() if call.held else ():
                if variable.get(None) is not value:
                    stack.enter_context(variable.set(value))
            given = (call.entry and call.entry.line.given) or {}
            for name, (path, _, content) in call.held.files.items() if call.held else ():
                if given.get(name) and content != (now := _content(path)):
                    stack.callback(_put, path, now)
                    _put(path, content)
            if call.held and call.held.environment:
                stack.enter_context(self._with_variables(call.tool, call.held.environment))
            yield

    @contextmanager
    def _with_variables(self, tool: Tool, values: dict[str, str | None]) -> Iterator[None]:
        own = {name: value for name, value in values.items() if name not in environment.set_by_backend}
        with environment.put_back(own):
            yield
            changed = {name for name, value in own.items() if os.environ.get(name) != value}
        for name in (changed - environment.set_by_backend) & reach_of(*tool.functions).attributes:
            if not is_ignored(VARIABLE + name, tool):
                problem = f"Another trial changed the environment variable {name} while {tool.name} was running"
                self._trial.fail(SandboxError(f"{problem}. Trials share the environment: use -j 1, or --workers."))

    def _of_variables(self, values: dict[str, str | None], of_agent: Collection[str]) -> dict[str, str]:
        found = {
            VARIABLE + name: self._digests.to_note_variable(VARIABLE + name, value, name in of_agent)
            for name, value in values.items()
        }
        return {name: now for name, now in found.items() if now != OF_THE_MACHINE}

    def _digests_now(self, call: ToolCall) -> dict[str, str]:
        assert call.held
        roots = {name: root for name, root in roots_of(call).items() if not isinstance(root, ContextVar)}
        roots.pop(VARIABLE.rstrip("."), None)  # The code may have imported `environ` itself.
        clients: dict[int, Defaults] = {}
        held = ((name, then) for name, then in call.held.digests.items() if name.partition(".")[0] in roots)
        return {name: self._digests.like(then, name, value_at(roots, name, clients)) for name, then in held}

    def _changed(self, call: ToolCall) -> list[str]:
        assert call.held
        return [name for name, now in self._digests_now(call).items() if now != call.held.digests[name]]

    def _capture(self, call: ToolCall) -> Held:
        tool = call.tool
        search = self.fingerprints.search(tool)
        values = search.values(roots_of(call), _contexts(call).keys())
        noted = ((name, self._digests.to_note(name, value)) for name, value in values.items())
        digests = {name: now for name, now in noted if now != OF_THE_MACHINE}
        if digests:
            self._latest[tool] = call
        of_agent = {name: os.environ.get(name) for name in list(environment.set_by_agent.get(self._trial, ()))}
        if names := environment.named_by(search.reach):
            named = {name: _variable(call, VARIABLE + name) for name in names if not search.is_changed(name)}
            digests |= self._of_variables(named, of_agent)
        paths = map(Path, list(self._written))
        own = {self._name_of(path): (path, _digest_of(path), _content(path)) for path in paths}
        variables = {variable: variable.get(None) for variable in list(search.variables)}
        return Held(digests, variables, own, of_agent)

    def _expected(self, call: ToolCall, query: Query) -> Given:
        """What a call's line will probably be given."""
        assert call.held
        named = {name: now for name, (path, now, _) in call.held.files.items() if path.name in str(query.args)}
        code = reach_of(*call.tool.functions).digest if call.held.digests else ""
        values = {name: now for name, now in call.held.digests.items() if (code, name) not in _state}
        return _module_entry(call.tool) | values | named

    def _files_read(self, held: Held, read: set[str]) -> Given:
        if not read:
            return {}
        root = project_root(Path.cwd())
        paths = [Path(path) for path in sorted(read) if is_users(path) and "__pycache__" not in path]
        others = [self._name_of(path) for path in paths if path.is_relative_to(root) and path.is_file()]
        found: Given = dict.fromkeys(others[:_MOST_FILES], "")
        for name, (path, now, _) in held.files.items():
            is_log = self._written[str(path)]
            if str(path) in read or (files.ANY_FILE in read and now and not is_log):
                found[name] = now
        return found

    def _name_of(self, path: Path) -> str:
        if self._folder.created and path.is_relative_to(self._folder.path):
            return f"{FILE}trial.dir/{path.relative_to(self._folder.path).as_posix()}"
        return FILE + (portable(str(path)) or path.name)

    def _digest_of_file(self, call: ToolCall, name: str) -> str:
        """Empty unless this trial's agent wrote it: any other file is the backend's, and need not be there."""
        if call.held:
            return call.held.files[name][1] if name in call.held.files else ""
        last = name.rpartition("/")[2].removeprefix(FILE)
        paths = (Path(path) for path in list(self._written) if path.endswith(last))
        return next((_digest_of(path) for path in paths if self._name_of(path) == name), "")


def _as_variant(query: Query, name: str) -> Query:
    return Query(query.tool, {**query.args, VARIANT: name}, query.rules) if name else query


def can_ignore(name: str, function: object) -> bool:
    """Whether a name that is no argument could be that of a value which the function holds."""
    first, reach = name.partition(".")[0], reach_of(function)
    is_variable = first.lower() in (each.replace(".", "_").lower() for each in reach.variables)
    is_held = first in holdings(function) or first in reach.attributes or first in variables_of(reach)
    # A closure's variable may get its first value only after the tool has been defined.
    if first in getattr(getattr(function, "__code__", None), "co_freevars", ()):
        return True
    return is_variable or is_held or name == MODULE or name.startswith((FILE, VARIABLE))


def _contexts(call: ToolCall) -> dict[str, Any]:
    """The arguments that are not stored."""
    return {name: value for name, value in call.arguments.items() if name not in call.record.encoded_args}


def roots_of(call: ToolCall) -> dict[str, Any]:
    tool = call.tool
    if not tool.functions:
        return {}
    if tool.variables is None:
        reach = reach_of(*tool.functions)
        of_modules = {name: each for name, each in variables_of(reach).items() if type(each.get()) is not ContextVar}
        tool.variables = of_modules | {name.replace(".", "_"): each for name, each in reach.variables.items()}
    held = holdings(tool.functions[0])
    # A keyword of a partial is an argument already.
    roots = tool.variables | {name: value for name, value in held.items() if name not in call.arguments}
    return roots | _contexts(call) if len(call.arguments) != len(call.record.encoded_args) else roots


def _variable(call: ToolCall, name: str) -> str | None:
    """An environment variable as the tool would have read it when the call arrived."""
    name = name.removeprefix(VARIABLE)
    return call.held.environment[name] if call.held and name in call.held.environment else os.environ.get(name)


def is_ignored(name: str, tool: Tool) -> bool:
    """`ignore` may give a whole name, its start, or its end where that is not also an argument."""
    for ignored in tool.rules.ignore:
        is_end = name.endswith(f".{ignored}") and ignored not in (tool.rules.parameters or ())
        if is_end or f"{name}.".lower().startswith(f"{ignored}.".lower()):
            return True
    return False


def _module_entry(tool: Tool) -> Given:
    return {MODULE: module} if (module := _module_of(tool.file)) else {}


@cache
def _module_of(file: str) -> str:
    path = Path(file).absolute()
    if not (is_users(file) and path.is_file()):
        return ""
    name = path.relative_to(project_root(path.parent)).as_posix()
    _modules[name] = path
    return name


def _still_defines(module: str, tool: Tool) -> bool:
    """Otherwise the function has only been moved, and its fingerprint says whether it is the same."""
    path = project_root(Path(tool.file).absolute().parent) / module
    source = source_of(str(path if path.exists() else _modules.get(module, path)))
    name = tool.rules.source.rpartition(".")[2]
    return bool(source and not source.function_names.isdisjoint({name, tool.name}))


def _digest_of(path: Path) -> str:
    # It is not the agent that reads the file, which may be a log that a tool writes too.
    with suppress(OSError), caller.set(None):
        return (path.is_file() and digest_of_path(path)) or ""
    return ""


def _content(path: Path) -> bytes | None:
    with suppress(OSError), caller.set(None):
        return path.read_bytes() if path.is_file() else None
    return None


def _put(path: Path, content: bytes | None) -> None:
    with suppress(OSError):
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
