"""The commands that reports offer as the next step, safe to paste into a shell."""

import shlex
from pathlib import Path

from replaybox._files import shown
from replaybox._runs.folders import known_runs, local_path
from replaybox._runs.records import TrialSummary
from replaybox._runs.store import Run
from replaybox._scores.result import Result


def run_argument(run: Run) -> str:
    if known_runs()[:1] != [run.whole.folder]:
        return shown(run.folder)
    return "last" if run.whole is run else f"last/{run.folder.name}"


def trial_command(verb: str, argument: str, task: str, index: int) -> str:
    """`argument` names the run."""
    return shlex.join(["sandbox", verb, argument, *["--"] * task.startswith("-"), task, str(index)])


def repro_command(run: Run, argument: str, task: str, index: int) -> str:
    """A live run cannot be replayed, only read."""
    return trial_command("show" if run.info.mode == "live" else "repro", argument, task, index)


def resume_command(run: Run, argument: str, result: Result, *, mode: str = "", scores_file: Path | None = None) -> str:
    """With --record if a trial needs the backend to get further, and with the baseline, which a run does not keep.

    `scores_file` is written again, or a baseline would keep the unresolved trials that the run no longer has.
    """
    if run.whole is not run:
        run, argument = run.whole, str(Path(argument).parent)
    suite = shown(local_path(run.info.source)) if run.info.source else "SUITE"
    words = ["sandbox", "eval", suite, "--resume", argument]
    if "record-reads" in (mode, run.info.mode) and mode != "record":
        words.append("--record-reads")  # Whoever chose it must not be handed a command that sends writes.
    elif mode == "record" or (run.info.mode != "live" and any(map(_needs_backend, run.summaries()))):
        words.append("--record")
    if result.baseline_path:
        words += ["--baseline", shown(local_path(result.baseline_path))]
    if scores_file:
        words += ["--json", shown(scores_file)]
    return shlex.join(words)


def _needs_backend(trial: TrialSummary) -> bool:
    was_recording = bool(trial.new_calls or trial.reused_calls) and trial.cause != "miss"
    return trial.verdict == "unresolved" and (trial.recordable or trial.cause == "drift" or was_recording)
