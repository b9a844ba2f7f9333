"""The scores that a stored run ended with."""

from pydantic import ValidationError

from replaybox._runs.folders import find_parts
from replaybox._runs.store import INFO, RESULT, TRIALS, Run
from replaybox._scores.result import Result


def find_scores(argument: str) -> tuple[Run | None, Result]:
    """A RUN's scores, and its trials unless it is a --json file that has outlived them."""
    run, result = find_parts(argument)
    if result is None:
        assert run
        result = stored_result(run)
    return run, result


def stored_result(run: Run) -> Result:
    """What `sandbox eval` printed, so that a verdict against a baseline stands. Scored again if the run has changed."""
    try:
        saved = Result.model_validate_json((run.folder / RESULT).read_bytes())
        info, trials, result = ((run.folder / name).stat().st_mtime_ns for name in (INFO, TRIALS, RESULT))
    except OSError, ValidationError:
        return run.score()
    saved = saved.model_copy(update={"run": str(run.folder)})
    if result > max(info, trials):
        return saved
    # Copying a folder shuffles the times of its files, so here the counts decide.
    scored = run.score()
    return saved if saved.comparison and (saved.tasks, saved.k) == (scored.tasks, scored.k) else scored
