"""The commands that read stored runs: runs, show, report, compare and merge."""

from pathlib import Path
from typing import Any

import click

from replaybox._cli.options import gate_options, new_run_options, positive
from replaybox._cli.outputs import exit_with, is_standard_output, output_options, take_outputs, write_outputs, writing
from replaybox._errors import SandboxError
lazy from replaybox._cassette.file import CassetteFile
lazy from replaybox._files import shown
lazy from replaybox._reports.cassette_tree import cassette_lines
lazy from replaybox._reports.commands import repro_command, run_argument
lazy from replaybox._reports.numbers import count
lazy from replaybox._reports.stored_runs import find_scores, print_run, print_runs, print_task
lazy from replaybox._reports.summary import print_gate, print_summary
lazy from replaybox._reports.terminal import make_console, print_lines, printable, say
lazy from replaybox._reports.transcript import print_trial
lazy from replaybox._reports.variants import print_variant_title
lazy from replaybox._runs.folders import find_result, find_run, known_runs
lazy from replaybox._runs.shards import merge
lazy from replaybox._scores.scoring import rescore

_MOST_RUNS = 30
_CASSETTE_WIDTH = 100


@click.command()
@click.option("--all", "everything", is_flag=True, help=f"Every run, not only the latest {_MOST_RUNS}.")
def runs_command(everything: bool) -> None:
    """List this project's runs with their labels and scores. The first is `last`."""
    console, folders = make_console(), known_runs()
    if not folders:
        say(console, "This project has no runs yet. Make one with `sandbox eval`.")
        return
    listed = folders if everything else folders[:_MOST_RUNS]
    print_runs(console, listed)
    if len(listed) < len(folders):
        say(console, f"and {count(len(folders) - len(listed), 'earlier run')}: sandbox runs --all")


@click.command()
@click.argument("run", metavar="RUN|CASSETTE")
@click.argument("task", required=False)
@click.argument("index", type=int, required=False)
@click.option("--full", is_flag=True, help="Do not shorten the values of a task or a cassette.")
def show_command(run: str, task: str | None, index: int | None, full: bool) -> None:
    """Print a run, one TASK of it, or that task's trial INDEX; or print a cassette as a tree of states."""
    console = make_console()
    if _is_cassette(Path(run)):
        if task is not None:
            raise click.UsageError(f"{run} is a cassette, which has no tasks or trials. Leave out {task!r}.")
        width = None if full else _CASSETTE_WIDTH
        print_lines(console, cassette_lines(Path(run), width=width, ascii_only=console.options.ascii_only))
    elif task is None:
        print_run(console, *find_scores(run))
    elif index is None:
        for part in find_run(run).parts:
            print_variant_title(console, part)
            print_task(console, part, task, brief=not full)
    else:
        stored = find_run(run).part_to_show(task, index)
        print_variant_title(console, stored)
        print_trial(console, stored.trial(task, index), stored.task(task).prompt)
        if stored.info.mode != "live":
            say(console, f"\nReplay it: {repro_command(stored, run_argument(stored), task, index)}")


def _is_cassette(path: Path) -> bool:
    if path.name == "trials.jsonl" and path.with_name("run.json").exists():
        raise SandboxError(f"{path} is part of a run. Pass its folder: {path.parent}")
    if path.suffix == ".jsonl":
        return True
    try:
        # A Sandbox's cassette may have any name.
        return path.is_file() and bool(CassetteFile(path).read_header())
    except SandboxError, OSError:
        return False


@click.command()
@click.argument("run")
@click.option("--baseline", metavar="RUN", help="Compare with this run, and report that gate's verdict.")
@output_options
def report_command(run: str, baseline: str | None, **given: Any) -> None:
    """Write RUN to files. With no file named, the page goes to report.html in the run's folder.

    The exit code is 0 whatever the gate said.
    """
    outputs = take_outputs(given) or {"html": find_run(run).folder / "report.html"}
    stored, result = find_scores(run)
    if baseline:
        old = find_result(baseline)
        result = stored.score(old) if stored else rescore(result, baseline=old)
    write_outputs(outputs, stored, result)
    for path in outputs.values():
        if path.is_file() and not is_standard_output(path):
            click.echo(printable(f"Wrote {shown(path)}"))


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("-k", type=positive, metavar="K", help="The k of pass^k. Default: the new run's.")
@output_options
def compare_command(old: str, new: str, k: int | None, **given: Any) -> None:
    """Test whether pass^k has dropped from the run OLD to the run NEW.

    Each is a run's folder, a --json file or `last`. If one is live and the other replayed, this also says where each
    task's flakiness comes from.

    Exit codes: 0 no drop detected, 1 a drop, 3 unresolved or too few trials to tell.
    """
    outputs, baseline = take_outputs(given), find_result(old)
    run, result = find_scores(new)
    result = rescore(result, k=k, baseline=baseline)
    with writing(outputs, run, result):
        print_gate(make_console(), result)
    exit_with(result)


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@gate_options
@new_run_options
@output_options
def merge_command(runs: tuple[str, ...], baseline: str | None, **given: Any) -> None:
    """Join the runs that `--shard` made into one, report pass^k and apply the gate.

    It needs every shard once, all from the same checkout and options.
    """
    outputs, shards = take_outputs(given), [find_run(run) for run in runs]
    old = find_result(baseline) if baseline else None
    run, result = merge(shards, baseline=old, **given)
    with writing(outputs, run, result):
        print_summary(make_console(), run, result)
    exit_with(result)
