"""The commands that write or run a suite: init, schema, record, eval and repro."""

import shlex
from pathlib import Path
from typing import Any
lazy import json
lazy import pdb
lazy from importlib.resources import files

import click
from click.exceptions import Exit

from replaybox._cli.options import gate_options, positive, run_options, suite_option
from replaybox._cli.outputs import exit_with, output_options, take_outputs, writing
from replaybox._errors import SandboxError
lazy from replaybox._cli.evaluation import evaluate
lazy from replaybox._files import disk_errors
lazy from replaybox._integrations.llm.keys import dummy_keys, providers_of_trial
lazy from replaybox._isolation.callers import Unintercepted, caller
lazy from replaybox._reports.coverage import estimate
lazy from replaybox._reports.recording import print_kept_cassettes, print_recording
lazy from replaybox._reports.summary import print_summary, print_unresolved
lazy from replaybox._reports.terminal import make_console, say
lazy from replaybox._reports.transcript import print_trial
lazy from replaybox._reports.variants import print_variant_title
lazy from replaybox._running.evaluation import NOT_RECORDED
lazy from replaybox._running.grading import grader_names
lazy from replaybox._running.loading import suite_of
lazy from replaybox._running.repro import Reproduction, reproduce
lazy from replaybox._running.unchecked_reads import record_unchecked_reads
lazy from replaybox._runs.folders import find_run
lazy from replaybox._scores.result import EXIT_CODES
lazy from replaybox._task_files.schema import task_file_schema

_record_reads_option = click.option(
    "--record-reads", is_flag=True, help="Record only unknown reads: no write is sent, and `setup` is not called."
)


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
def init_command(folder: Path) -> None:
    """Write a small commented suite to DIR/suite.py. It needs no model or key, and overwrites nothing."""
    path = folder / "suite.py"
    starter = files("replaybox._cli").joinpath("starter_suite.txt").read_bytes()
    with disk_errors("write", path):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                file.write(starter)
        except FileExistsError:
            raise SandboxError(f"{path} already exists, and was left as it is. Name another folder.") from None
    suite = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
    click.echo(f"Wrote {path}. Next:\n  sandbox eval {suite}\n  sandbox report last")


@click.command()
def schema_command() -> None:
    """Print the JSON Schema of task files, for an editor."""
    click.echo(json.dumps(task_file_schema(), indent=2))


@click.command()
@click.argument("suite")
@click.option("-n", "--trials", type=positive, metavar="N", help="Trials of each task. Default: 1.")
@_record_reads_option
@run_options
@output_options
def record_command(suite: str, **given: Any) -> None:
    """Run SUITE against the live backend, and add the calls that its cassettes lack.

    Failed trials are ignored: the exit code is 0, or 3 if a trial could not be recorded or none could be graded.
    """
    outputs = take_outputs(given)
    trials = given["trials"] or (None if given["resume"] else 1)
    mode = "record-reads" if given.pop("record_reads") else "record"
    evaluation, result = evaluate(suite, {**given, "mode": mode, "trials": trials, "same_trials": True})
    run, console = evaluation.stored, make_console()
    assert run
    with writing(outputs, run, result):
        if evaluation.stopped:
            say(console, f"Stopped early: {evaluation.stopped}.")
        print_unresolved(console, run, result)
        print_recording(console, run, evaluation.folder, evaluation.kept_cassettes)
        print_kept_cassettes(console, evaluation.kept_cassettes)
        ids = [task.id for task in run.info.tasks if not (evaluation.stopped or task.id in evaluation.kept_cassettes)]
        if reads := record_unchecked_reads(evaluation.suite, evaluation.mode, evaluation.folder, ids):
            say(console, f"Read once, so that a recording checks their simulators: {', '.join(reads)}.")
        if not evaluation.kept_cassettes and (sentence := estimate(run, evaluation.folder)):
            say(console, sentence)
    is_cut_short = any(each.cause in NOT_RECORDED or each.stopped_by for each in run.summaries())
    is_ungraded = {each.cause for each in run.summaries()} == {"grader-error"}
    if evaluation.kept_cassettes or evaluation.stopped or is_cut_short or is_ungraded:
        raise Exit(3)
    if result.error:
        exit_with(result)


@click.command()
@click.argument("suite")
@click.option("--replay", is_flag=True, help="Tools answer from the cassettes only. The default.")
@click.option("--record", is_flag=True, help="Unknown calls run live and are added to the cassettes.")
@_record_reads_option
@click.option("--live", is_flag=True, help="Every call runs live; no cassette is used.")
@click.option("--no-simulators", is_flag=True, help="Leave their calls as misses.")
@click.option("-n", "--trials", type=positive, metavar="N", help="Trials of each task that sets none. Default: 8.")
@click.option("--stop-early", is_flag=True, help="Start no trial once the gate's verdict is certain.")
@run_options
@gate_options
@output_options
def eval_command(suite: str, **given: Any) -> None:
    """Run the trials of SUITE with the model live, report pass^k and apply the gate.

    By default the gate fails if any trial of a critical or regression task does.
    """
    modes = [mode for mode in ("replay", "record", "record-reads", "live") if given.pop(mode.replace("-", "_"))]
    if len(modes) > 1:
        raise click.UsageError(f"--{modes[0]} and --{modes[1]} are different modes. Choose one.")
    given["simulators"] = not given.pop("no_simulators")
    outputs = take_outputs(given)
    evaluation, result = evaluate(suite, {**given, "mode": modes[0] if modes else None})
    assert evaluation.stored
    console = make_console()
    with writing(outputs, evaluation.stored, result):
        print_kept_cassettes(console, evaluation.kept_cassettes)
        print_summary(console, evaluation.stored, result, scores_file=outputs.get("json"))
    exit_with(result)


@click.command()
@click.argument("run")
@click.argument("task")
@click.argument("index", type=int)
@click.option("--pdb", "debug", is_flag=True, help="Stop in the debugger at the failure.")
@suite_option
def repro_command(run: str, task: str, index: int, debug: bool, suite: str | None) -> None:
    """Run trial INDEX of TASK again with the model's stored answers: offline, and with no key.

    The exit code is the trial's: 0 passed, 1 failed, 3 unresolved.
    """
    stored = find_run(run).part_to_show(task, index)
    console = make_console()
    with dummy_keys(providers_of_trial(stored.trial(task, index).exchanges)):
        again = reproduce(stored, suite_of(stored, suite), task, index)
    print_variant_title(console, stored)
    print_trial(console, again.record, stored.task(task).prompt)
    if again.difference:
        say(console, f"\nThis differs from the stored trial: {again.difference}")
    else:
        say(console, "\nReproduced: the same calls and the same verdict as the stored trial.")
    if debug:
        _debug(again)
    raise Exit(EXIT_CODES[again.record.verdict])


def _debug(again: Reproduction) -> None:
    """Open the debugger where the agent raised, or else in the first grader that did not pass."""
    attempt = again.attempt
    caller.set(Unintercepted(grading=True))  # A tool called at the prompt must not run live.
    if attempt.error is not None:
        pdb.post_mortem(attempt.error.__traceback__)
    elif attempt.outcome is not None:
        graders = attempt.outcome.task.graders
        not_passed = {grade.grader for grade in again.record.grades if not grade.passed}
        for name, grader in zip(grader_names(graders), graders, strict=True):
            if name in not_passed:
                try:
                    pdb.runcall(grader, attempt.outcome)
                except Exception as error:
                    click.echo(f"{name} raised {type(error).__name__}")
                return
