"""The command that makes tasks of traces."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from click.exceptions import Exit
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from replaybox._cli.options import FILE, FOLDER
lazy from replaybox._files import shown
lazy from replaybox._importing import importer
lazy from replaybox._listing import some_of
lazy from replaybox._reports.numbers import count
lazy from replaybox._reports.terminal import make_console, one_line, say

_FATES = {
    "updated": "brought up to date",
    "unchanged": "already imported",
    "edited": "edited since, and left alone",
    "empty": "skipped, with no message and no call",
}


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=FILE)
@click.option("--into", type=FOLDER, required=True, metavar="DIR", help="The folder of tasks.yaml and suite.py.")
@click.option("--suite", metavar="SUITE", help="Read the tools' types and options here. Default: DIR/suite.py.")
@click.option("--trace", "wanted", multiple=True, metavar="ID", help="Only this trace. Repeatable.")
@click.option("--failed", is_flag=True, help="These runs went wrong: draft graders that forbid their writes.")
def import_command(
    files: tuple[Path, ...], into: Path, suite: str | None, wanted: tuple[str, ...], failed: bool
) -> None:
    """Make a draft task and a cassette of each trace.

    A FILE is OTLP JSON, a Langfuse export, a list of OpenAI or Anthropic messages, or a vcrpy cassette. The exit code
    is 3 if a call or a prompt had to be left out.
    """
    # Paths are settled first, because importing the suite may change the working folder.
    paths, folder = [path.absolute() for path in files], into.absolute()
    work = importer.Importer(folder, suite, failed=failed)
    with _progress() as progress:
        done = work.run(paths, wanted, progress)
    console = make_console()
    for note in done.notes:
        say(console, one_line(note))
    if done.more_notes:
        say(console, f"and {done.more_notes:,} more; --trace shows those of one trace")
    others = "".join(f"; {done.tasks[fate]:,} {words}" for fate, words in _FATES.items() if done.tasks[fate])
    say(console, f"{count(done.tasks['new'], 'new task')} in {shown(folder / 'tasks.yaml')}{others}.", "bold")
    say(console, f"{count(done.calls, 'call')} in {shown(done.cassettes)}.")
    if done.unknown_tools:
        names = one_line(some_of(sorted(done.unknown_tools)))
        fix = "To tell reads apart, pass --suite."
        if suite:
            fix = "Take any read out of the graders. An MCP server's can be marked `read_only` in the suite's `mcp=`."
        say(console, f"No suite defines {names}, so each call counts as a write. {fix}")
    first = f"Put your agent in {shown(done.suite)}. " if done.suite and done.wrote_starter and not suite else ""
    command = shlex.join(["sandbox", "eval", shown(done.suite) if done.suite else str(suite)])
    gating = "A task gates once you have checked its graders and deleted its `draft` line."
    say(console, f"{first}{gating} Next:\n  {command}")
    if done.gaps:
        raise Exit(3)


@contextmanager
def _progress() -> Iterator[importer.Progress]:
    console = make_console(stderr=True)
    if not console.is_terminal:
        yield lambda doing, done, total: None
        return
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("reading")
        yield lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total)
