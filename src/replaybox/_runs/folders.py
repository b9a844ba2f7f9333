"""Where runs are kept, and what a RUN argument means."""

import os
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from replaybox._errors import SandboxError
from replaybox._files import disk_errors, file_name, project_root, read_if_present
from replaybox._runs.store import INFO, Run, RunInfo
from replaybox._scores.result import Result
from replaybox._scores.result_file import read_result
from replaybox._validation import suggestion

RunArgument = str | os.PathLike[str]


def start_run(info: RunInfo, out: Path | None = None) -> Run:
    """Create a run's folder, and make it `last`."""
    if out is None:
        run = Run.create(_new_folder(info.suite, info.started), info)
        note_run(run)
        return run
    run = Run.create(out.absolute(), info)
    with suppress(SandboxError):  # --out is the way round a project that cannot be written to.
        note_run(run)
    return run


def note_run(run: Run) -> None:
    with disk_errors("write to", _home()), (_made_home() / "history").open("ab") as history:
        history.write(os.fsencode(portable_path(run.folder)) + b"\n")


def known_runs() -> list[Path]:
    """The folders of this project's runs, the latest first."""
    noted = read_if_present(_home() / "history").splitlines()
    folders = [*(local_path(os.fsdecode(line)) for line in reversed(noted)), *sorted(_home().glob("runs/*"))[::-1]]
    return [folder for folder in dict.fromkeys(folders) if (folder / INFO).exists()]


def find_run(argument: RunArgument) -> Run:
    """A run with its trials: a folder, `last`, or a `--json` file whose folder still holds that run."""
    if run := find_parts(argument)[0]:
        return run
    raise SandboxError(
        f"{argument} holds only counts, and the folder that it names is gone or has changed since. This needs the "
        "trials: pass a run's folder, or `last`."
    )


def find_result(argument: RunArgument | Result) -> Result:
    """A run's scores: from a folder, `last` or a `--json` file."""
    if isinstance(argument, Result):
        return argument
    path = _locate(argument)
    result = Run.open(path).score() if path.is_dir() else read_result(path)
    return result.model_copy(update={"found_at": portable_path(path)})


def find_parts(argument: RunArgument) -> tuple[Run, None] | tuple[Run | None, Result]:
    """The run if its trials are to be had, and the scores if the argument is a `--json` file."""
    path = _locate(argument)
    if path.is_dir():
        return Run.open(path), None
    result = read_result(path)
    with suppress(SandboxError):
        # With --out, a later run may have taken the folder over.
        if result.run and _counts((run := Run.open(Path(result.run))).score()) == _counts(result):
            return run, result
    return None, result


def _counts(result: Result) -> object:
    tasks = (task for each in result.variants or [result] for task in each.tasks)
    return result.suite, result.mode, [(task.id, task.n, task.passed, task.failed) for task in tasks]


def portable_path(path: Path) -> str:
    """Relative to the project root if possible, so that a run from CI works in another checkout."""
    root = project_root(Path.cwd())
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def local_path(portable: str) -> Path:
    return project_root(Path.cwd()) / portable


def _locate(argument: RunArgument) -> Path:
    if argument == "last":
        if not (runs := known_runs()):
            raise SandboxError("This project has no runs yet, so there is no `last`. Make one with `sandbox eval`.")
        return runs[0]
    if (given := Path(argument)).parent == Path("last") and not given.exists():
        last = Run.open(_locate("last"))
        if given.name not in (names := [part.folder.name for part in last.parts if part is not last]):
            raise SandboxError(f"The last run has no {given.name}. {suggestion(given.name, names)}")
        return last.folder / given.name
    for path in (given, _home() / "runs" / argument):
        if path.is_file() or (path / INFO).exists():
            return (path.parent if path.name == INFO else path).absolute()
    raise SandboxError(
        f"There is no run at {argument}. Pass a run's folder, a --json file or `last`: see `sandbox runs`."
    )


def _home() -> Path:
    return project_root(Path.cwd()) / ".sandbox"


def _made_home() -> Path:
    if not (ignore := _home() / ".gitignore").exists():
        ignore.parent.mkdir(exist_ok=True)
        ignore.write_text("*\n")
    return ignore.parent


def _new_folder(suite: str, started: datetime) -> Path:
    with disk_errors("write runs to", _home()):
        (runs := _made_home() / "runs").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{started:%Y%m%d-%H%M%S}-{file_name(suite)}-", dir=runs))
        folder.chmod(runs.stat().st_mode)
    return folder
