"""`sandbox show`."""

from pathlib import Path

import click

from replaybox._errors import SandboxError

_CASSETTE_WIDTH = 100


@click.command()
@click.argument("run", metavar="RUN|CASSETTE")
@click.argument("task", required=False)
@click.argument("index", type=int, required=False)
@click.option("--full", is_flag=True, help="Do not shorten the values of a task or a cassette.")
def command(run: str, task: str | None, index: int | None, full: bool) -> None:
    """Print a run, one TASK of it, or that task's trial INDEX; or print a cassette as a tree of states."""
    from replaybox._reports.terminal import make_console, print_lines, say

    console = make_console()
    if _is_cassette(Path(run)):
        from replaybox._reports.cassette_tree import cassette_lines

        if task is not None:
            raise click.UsageError(f"{run} is a cassette, which has no tasks or trials. Leave out {task!r}.")
        width = None if full else _CASSETTE_WIDTH
        print_lines(console, cassette_lines(Path(run), width=width, ascii_only=console.options.ascii_only))
        return

    from replaybox._reports.commands import repro_command, run_argument
    from replaybox._reports.stored import find_scores, stored_result
    from replaybox._reports.summary import print_gate, print_scores, print_summary
    from replaybox._reports.task import print_task
    from replaybox._reports.transcript import print_trial
    from replaybox._runs.folders import find_run

    if task is None:
        stored, result = find_scores(run)
        if stored:
            print_summary(console, stored, result, every_flaky_task=True)
        else:
            print_scores(console, result)
            say(console)
            print_gate(console, result)
        return
    stored = find_run(run)
    if index is None:
        print_task(console, stored, stored_result(stored), task, brief=not full)
        return
    print_trial(console, stored.trial(task, index), stored.task(task).prompt)
    if stored.info.mode != "live":
        say(console, f"\nReplay it: {repro_command(stored, run_argument(stored), task, index)}")


def _is_cassette(path: Path) -> bool:
    from replaybox._cassette.file import CassetteFile

    if path.name == "trials.jsonl" and path.with_name("run.json").exists():
        raise SandboxError(f"{path} is part of a run. Pass its folder: {path.parent}")
    if path.suffix == ".jsonl":
        return True
    try:
        # A Sandbox's cassette may have any name.
        return path.is_file() and bool(CassetteFile(path).read_header())
    except SandboxError, OSError:
        return False
