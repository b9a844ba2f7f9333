"""Stop an agent that reads a file which a recorded tool wrote: in replay it would find the old file, or none.

A tool's files are noted while it is recorded, and stored with its answer. Those in `trial.dir` are `local_effects`'.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG
from typing import Any
lazy import tempfile

from replaybox._errors import SandboxError, how_to
from replaybox._isolation import patches
from replaybox._isolation.assertions import is_asserting
from replaybox._isolation.callers import LiveCall, agents_trial, caller, recording_call
from replaybox._isolation.control import TrialControl
from replaybox._isolation.patches import Patch

_LONGEST_PATH = 1024
_DELETED = " (deleted)"
"""Follows the name of a file that a tool removed."""
_TABLE = ", table "


def install() -> None:
    patches.register("builtins", lambda builtins: [Patch(builtins, "open", _open)])
    patches.register("io", lambda io: [Patch(io, "open", _open)])
    patches.register("os", lambda os: [Patch(os, name, _move) for name in ("rename", "replace")])
    patches.register("os", lambda os: [Patch(os, name, _remove) for name in ("remove", "unlink")])
    patches.register("os", lambda os: [Patch(os.path, name, _look_for) for name in ("exists", "isfile")])
    patches.register("os", lambda os: [Patch(os, "listdir", _list)])
    patches.register("pathlib", lambda _: [Patch(Path, name, _list) for name in ("iterdir", "glob")])
    patches.register("glob", lambda glob: [Patch(glob, "iglob", _glob)])


@contextmanager
def watching_paths(seen: LiveCall, arguments: Iterable[object]) -> Iterator[None]:
    """A child process or a C library writes unseen, so the files that a tool's arguments name are looked at too."""
    texts = [str(each) for each in arguments if isinstance(each, (str, Path))]
    before = {text: _version(text) for text in texts if len(text) < _LONGEST_PATH}
    yield
    seen.files.update([_absolute(text) for text, version in before.items() if _version(text) != version])


def stored_names(seen: LiveCall) -> list[str]:
    """The files that the tool has left behind or deleted, relative to the working folder if they are in it."""
    if not seen.files:
        return []
    here = Path.cwd()
    paths = (Path(each) for each in sorted(seen.files) if _version(each.partition(_TABLE)[0]) or _is_gone(each))
    return [(path.relative_to(here) if path.is_relative_to(here) else path).as_posix() for path in paths]


def note_written(trial: TrialControl, tool: str, names: Iterable[str]) -> None:
    here = os.getcwd()  # noqa: PTH109 (a Path costs more than the rest)
    for path in (_found_from(here, name) for name in names):
        trial.files_of_tools.pop(path + _DELETED, None)
        trial.files_of_tools[path] = tool


@lru_cache(maxsize=1024)
def _found_from(folder: str, name: str) -> str:
    return _absolute(Path(folder, name))


def _is_gone(name: str) -> bool:
    return name.endswith(_DELETED) and not _version(name.removesuffix(_DELETED))


def _absolute(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _version(path: str) -> tuple[int, int, int] | None:
    # Most arguments name no file, which is quicker to ask than to learn from an exception.
    try:
        if os.access(path, os.F_OK) and S_ISREG((status := Path(path).stat()).st_mode):
            return status.st_ino, status.st_mtime_ns, status.st_size
    except OSError, ValueError:
        pass
    return None


def _open(original: Callable[..., Any], /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    here = caller.get()
    if here is not None and isinstance(file, str | bytes | os.PathLike) and isinstance(mode, str):
        if trial := agents_trial(here):
            if trial.files_of_tools:
                _check_agent(trial, _absolute(file), mode)
        elif mode.strip("rbt") and (seen := recording_call()):
            seen.files.add(_absolute(file))
    return original(file, mode, *args, **kwargs)


def _move(original: Callable[..., Any], /, src: Any, dst: Any, **kwargs: Any) -> Any:
    if seen := recording_call():
        seen.files.add(_absolute(dst))
    elif isinstance(trial := caller.get(), TrialControl) and trial.files_of_tools:
        _check_agent(trial, _absolute(dst), "w")
    return original(src, dst, **kwargs)


def _remove(original: Callable[..., Any], /, path: Any, **kwargs: Any) -> Any:
    original(path, **kwargs)
    if (trial := agents_trial(caller.get())) and trial.files_of_tools:
        trial.files_of_tools.pop(_absolute(path), None)
    elif (seen := recording_call()) and kwargs.get("dir_fd") is None:
        deleted = _absolute(path)
        is_scratch = deleted in seen.files or str(Path(deleted).parent) == _absolute(tempfile.gettempdir())
        if not is_scratch:
            seen.files.add(deleted + _DELETED)


def _look_for(original: Callable[..., Any], /, path: Any) -> Any:
    found, trial = original(path), caller.get()
    if isinstance(trial, TrialControl) and trial.files_of_tools and not isinstance(path, int):
        with suppress(ValueError):
            _check_not_deleted(trial, whole := _absolute(path))
            _check_present(trial, [whole])
    return found


def _list(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The arguments are a folder, and perhaps a pattern."""
    if (trial := agents_trial(caller.get())) and trial.files_of_tools:
        folder, pattern = args[0] if args else ".", args[1] if len(args) > 1 else kwargs.get("pattern", "*")
        if isinstance(folder, str | os.PathLike):
            _check_listed(trial, Path(_absolute(folder), pattern))
    return original(*args, **kwargs)


def _glob(original: Callable[..., Any], /, pathname: Any, **kwargs: Any) -> Any:
    if (trial := agents_trial(caller.get())) and trial.files_of_tools and isinstance(pathname, str):
        _check_listed(trial, Path(kwargs.get("root_dir") or ".", pathname).absolute())
    return original(pathname, **kwargs)


def _check_listed(trial: TrialControl, pattern: Path) -> None:
    files = [each for each in list(trial.files_of_tools) if not each.endswith(_DELETED) and _TABLE not in each]
    _check_present(trial, [each for each in files if Path(each).full_match(pattern)])


def _check_present(trial: TrialControl, paths: Iterable[str]) -> None:
    """Where a file is still there from the recording, the agent learns nothing false by finding it."""
    for path in paths:
        if path in trial.files_of_tools and not _version(path) and not is_asserting():
            _check_agent(trial, path, "r")


def table_name(file: str, table: str) -> str:
    """How a table of a SQLite file stands among the files that a tool wrote."""
    return f"{_absolute(file)}{_TABLE}{table}"


def has_table(seen: LiveCall, table: str) -> bool:
    return any(name.endswith(_TABLE + table) for name in seen.files)


def check_tables(trial: TrialControl, names: Iterable[str]) -> None:
    """The agent is about to read these."""
    for name in names:
        if name in trial.files_of_tools and not is_asserting():
            _check_agent(trial, name, "r")


def _check_not_deleted(trial: TrialControl, path: str) -> None:
    if trial.running and (tool := trial.files_of_tools.get(path + _DELETED)):
        trial.fail(
            SandboxError(
                f"The agent looks for {path}, which the tool {tool} deletes. A recorded tool does not run in replay, "
                f"so the file would still be there. Delete it in the agent or in an always_run tool, and use "
                f"{how_to.get().record_again}."
            )
        )


def _check_agent(trial: TrialControl, path: str, mode: str) -> None:
    if "r" in mode:
        _check_not_deleted(trial, path)
    trial.files_of_tools.pop(path + _DELETED, None)
    if "w" in mode:
        trial.files_of_tools.pop(path, None)
    elif "r" in mode and trial.running and (tool := trial.files_of_tools.get(path)):
        trial.fail(
            SandboxError(
                f"The agent reads {path}, which the tool {tool} writes. A recorded tool does not run in replay, so the "
                f"file would be old or absent. Have {tool} return the content, write the file in the agent or in an "
                f"always_run tool, and use {how_to.get().record_again}."
            )
        )
