"""The commands that reports offer as the next step, safe to paste into a shell."""

from __future__ import annotations

import shlex

from replaybox._evaluation.run_folders import known_runs, local_path
from replaybox._evaluation.store import Run
from replaybox._files import shown


def run_argument(run: Run) -> str:
    return "last" if known_runs()[:1] == [run.folder] else shown(run.folder)


def repro_command(run: Run, argument: str, task: str, index: int) -> str:
    """`argument` names the run. A live run cannot be replayed, only read."""
    verb = "show" if run.info.mode == "live" else "repro"
    return shlex.join(["sandbox", verb, argument, *["--"] * task.startswith("-"), task, str(index)])


def resume_command(run: Run, *, record: bool = False, argument: str | None = None) -> str:
    suite = shown(local_path(run.info.source)) if run.info.source else "SUITE"
    return shlex.join(["sandbox", "eval", suite, "--resume", argument or run_argument(run), *["--record"] * record])
