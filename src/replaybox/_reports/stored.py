"""The scores that a stored run ended with."""

from __future__ import annotations

from pathlib import Path

from pydantic import ValidationError

from replaybox._errors import SandboxError
from replaybox._evaluation.run_folders import find_result, find_run
from replaybox._evaluation.scores.result import Result
from replaybox._evaluation.store import INFO, RESULT, TRIALS, Run


def find_scores(argument: str) -> tuple[Run | None, Result]:
    """A RUN's scores, and its trials unless it is a --json file that has outlived them."""
    if argument == "last" or not Path(argument).is_file() or Path(argument).name == INFO:
        run = find_run(argument)
        return run, stored_result(run)
    result = find_result(argument)
    try:
        run = find_run(argument)
    except SandboxError:
        return None, result
    # With --out, a later run may have taken the folder over.
    return run if stored_result(run).tasks == result.tasks else None, result


def stored_result(run: Run) -> Result:
    """What `sandbox eval` printed, so that a verdict against a baseline stands. Scored again if the run has changed."""
    try:
        saved = Result.model_validate_json((run.folder / RESULT).read_bytes())
        info, trials, result = ((run.folder / name).stat().st_mtime_ns for name in (INFO, TRIALS, RESULT))
    except (OSError, ValidationError):
        return run.score()
    saved = saved.model_copy(update={"run": str(run.folder)})
    if result > max(info, trials):
        return saved
    # Copying a folder shuffles the times of its files, so here the counts decide.
    scored = run.score()
    return saved if saved.comparison and (saved.tasks, saved.k) == (scored.tasks, scored.k) else scored
