"""Runs made from counts alone, for the tests of scores, gates and comparisons."""

from replaybox._scores.metrics import Tally
from replaybox._scores.scoring import score


def scored(regression=(), *, critical=(), capability=(), n=8, suite="shop", mode="replay", **options):
    """Each task is its number of passes, or (passed, failed), or (passed, failed, n)."""
    tallies = []
    for kind, tasks in {"critical": critical, "regression": regression, "capability": capability}.items():
        for number, task in enumerate(tasks):
            passed, failed, trials = (task, n - task, n) if isinstance(task, int) else (*task, n)[:3]
            tallies.append(Tally(f"{kind}-{number}", kind, trials, passed, failed))
    return score(suite, mode, tallies, **options)
