"""Stop a replaying trial at a child process, since nothing that a child does can be seen or answered."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from traceback import walk_stack
from typing import Any
lazy from multiprocessing.pool import ThreadPool

from replaybox._integrations.unrecorded.permission import is_allowed, is_housekeeping, refuse
from replaybox._isolation import patches
from replaybox._isolation.always_running import always_running, replaying_trial
from replaybox._isolation.patches import Patch
from replaybox._trial.running_trial import RunningTrial, TrialLocal

type _Programs = Callable[..., list[str]]
"""From a guarded function's arguments to the programs that it would run."""

_SHELL = "cmd" if os.name == "nt" else "sh"
_POPEN_PARAMETERS = ("args", "bufsize", "executable", "stdin", "stdout", "stderr", "preexec_fn", "close_fds", "shell")
_PYTHON = re.compile(r"python[\d.]*[tw]?")
_ASSIGNMENT = re.compile(r"\w+=")
_NESTED_COMMAND = re.compile(r"[`\n]|[$<>]\(")


@dataclass
class _ChildAgents:
    """The programs that a trial runs as its agent, whose tools lead back to it through `mcp_config`."""

    expected: int = 0
    programs: set[str] = field(default_factory=set)


_child_agents = TrialLocal(lambda _: _ChildAgents())


def expect_child_agent(trial: RunningTrial) -> None:
    """Take the next program that the trial starts for its agent."""
    # A configuration reaches a child by too many ways to follow: an argument, a pipe, or a file that it knows of.
    _child_agents.of(trial).expected += 1


def install() -> None:
    def register(module: str, owner: str, names: str, programs: _Programs) -> None:
        def list_patches(imported: Any) -> Iterator[Patch]:
            holder = getattr(imported, owner) if owner else imported
            yield from (Patch(holder, name, _guard(programs)) for name in names.split() if hasattr(holder, name))

        patches.register(module, list_patches)

    register("subprocess", "Popen", "__init__", _popen_programs)
    register("os", "", "system", _shell_programs)
    register("os", "", "posix_spawn posix_spawnp execv execve startfile", lambda path, *_, **__: [_text(path)])
    register("os", "", "spawnv spawnve spawnvp spawnvpe", lambda mode, file, *_, **__: [_text(file)])
    register("os", "", "fork forkpty", _this_python)
    register("multiprocessing.process", "BaseProcess", "start", _this_python)
    # A pool's workers may be older than the trial, so its jobs are guarded too.
    register("concurrent.futures.process", "ProcessPoolExecutor", "submit", _this_python)
    register("multiprocessing.pool", "Pool", "apply_async _map_async imap imap_unordered", _pool_programs)
    register("uvloop", "Loop", "subprocess_exec", lambda loop, factory, program, *_, **__: [_text(program)])
    register("uvloop", "Loop", "subprocess_shell", lambda loop, factory, cmd, **_: _shell_programs(cmd))


def _guard(programs: _Programs) -> Callable[..., Any]:
    def guard(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trial = replaying_trial()
        if not isinstance(trial, RunningTrial) or not (wanted := programs(*args, **kwargs)):
            return start(*args, **kwargs)
        _check(trial, wanted)
        with always_running(trial):  # One way to start a process may be built on another.
            return start(*args, **kwargs)

    return guard


def _check(trial: RunningTrial, programs: list[str]) -> None:
    agents = _child_agents.of(trial)
    with trial.lock:
        unlisted = [each for each in programs if each not in agents.programs and not is_allowed(trial, _names(each))]
        if not unlisted or is_housekeeping() or _is_opening_mcp_transport():
            return
        if agents.expected:
            agents.expected -= 1
            agents.programs.update(unlisted)
            return
    name = _names(unlisted[0])[-1]
    refuse(trial, f"the child process {name}", "Start it inside a @tool function", name)


def _is_opening_mcp_transport() -> bool:
    """A custom transport starts its server in every mode, and the calls to that server are replayed."""
    return any(
        frame.f_code.co_name == "_build_session" and frame.f_globals.get("__name__") == "mcp.client.client"
        for frame, _ in walk_stack(sys._getframe())
    )


def _names(program: str) -> list[str]:
    """The names by which `allow` may list a program. The last is the one that holds on every machine."""
    file = PurePath(program).name
    plain = file.removesuffix(".exe")
    return [program, file, "python" if _PYTHON.fullmatch(plain) else plain]


def _text(word: Any) -> str:
    return os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word)


def _this_python(*_: Any, **__: Any) -> list[str]:
    return [sys.executable]


def _pool_programs(pool: Any, *_: Any, **__: Any) -> list[str]:
    return [] if isinstance(pool, ThreadPool) else _this_python()


def _popen_programs(popen: Any, /, *args: Any, **kwargs: Any) -> list[str]:
    given = dict(zip(_POPEN_PARAMETERS, args, strict=False)) | kwargs
    command = given.get("args", "")
    # An iterator is not read, since that would leave nothing for `Popen`.
    first = command[0] if isinstance(command, list | tuple) and command else command
    if given.get("shell") or (os.name == "nt" and isinstance(command, str)):
        return _shell_programs(first)
    return [_text(given.get("executable") or first)]


def _shell_programs(command: Any) -> list[str]:
    """The first word of each command in a line. A line that may hide further commands counts as the shell itself."""
    line = _text(command).strip()
    if _NESTED_COMMAND.search(line):
        return [_SHELL]
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.name == "nt":
        lexer.escape = ""
    programs, begins_command = [], True
    try:
        for word in lexer:
            if word and not word.strip("();|&"):
                begins_command = True
            elif begins_command and not _ASSIGNMENT.match(word):
                programs.append(word)
                begins_command = False
    except ValueError:
        return [_SHELL]
    return programs
