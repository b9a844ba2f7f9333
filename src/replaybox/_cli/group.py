"""List the commands, load the one that is asked for, and turn our errors into exit code 2."""

import gc
import io
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from replaybox._errors import SandboxError, UserCodeError
lazy from replaybox._redaction.secrets import Secrets
lazy from replaybox._reports.terminal import printable
lazy from replaybox._running.grading import user_traceback
lazy from replaybox._validation import suggestion

# Each command's module and summary, by when it is needed. The summaries are here so that --help imports no command.
_GROUPS = {
    "To start": {
        "init": ("suites", "Write a small suite to start from."),
        "record": ("suites", "Record the tools' answers to cassettes."),
        "eval": ("suites", "Run trials, report pass^k and apply the gate."),
    },
    "To read a run": {
        "runs": ("stored_runs", "List stored runs."),
        "show": ("stored_runs", "Print a run, a task, a trial or a cassette."),
        "report": ("stored_runs", "Write a run as HTML, Markdown, JUnit, CSV or JSON."),
        "repro": ("suites", "Run a stored trial again, model and all, offline."),
    },
    "To gate a change in CI": {
        "compare": ("stored_runs", "Test whether pass^k has dropped between two runs."),
        "merge": ("stored_runs", "Join the shards of a run."),
    },
    "When a grader changes or is in doubt": {
        "regrade": ("grading", "Grade a stored run with today's graders."),
        "label": ("grading", "Give your own verdicts on a sample of trials."),
        "calibrate": ("grading", "Measure the graders against your verdicts."),
    },
    "To keep recordings and simulators true": {
        "check": ("cassettes", "Check simulators against the recordings."),
        "verify": ("cassettes", "Check cassettes against the live backend."),
        "confirm": ("cassettes", "Check a run's trials against the live backend."),
        "prune": ("cassettes", "Find cassettes and calls that nothing uses."),
    },
    "To connect other tools": {
        "import": ("importing", "Make tasks of production traces or vcrpy cassettes."),
        "mcp": ("cassettes", "Stand in for an MCP server."),
        "schema": ("suites", "Print the JSON Schema of task files."),
    },
}
COMMANDS = {name: command for group in _GROUPS.values() for name, command in group.items()}
_PATH_PARAMETERS = ("suite", "run", "runs", "old", "new", "baseline", "resume")
"""These are often paths, though not always, so the shell offers files for them."""
_TERMS = {
    "suite": "SUITE is a Python file, a folder with suite.py, or module:attribute.",
    **dict.fromkeys(("run", "runs", "resume", "baseline"), "RUN is a run's folder, a --json file or `last`."),
}
"""A command that has a parameter of this name ends its help with this text."""
_SECONDS_TO_EXIT = 3
_INTERRUPTED = 130


class UserPath(click.Path):
    """A path that need not exist, but that the system must be willing to look up."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # pathlib reports a name that is too long, or a folder that may not be entered, as a file that is not there.
        with suppress(FileNotFoundError, NotADirectoryError):
            os.stat(value)  # noqa: PTH116 (importing pathlib would slow --help)
        return super().convert(value, param, ctx)


class _LazyGroup(click.Group):
    """A group that lists placeholders, and imports a real command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for heading, group in _GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in group.items()])

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, click.Command | None, list[str]]:
        name, *rest = args
        if name in COMMANDS:
            return name, _load(name), rest
        if not name.startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command {name!r}. {suggestion(name, COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)  # Click's own exit code, 1, would read as a verdict.
        except SandboxError as error:
            _report(error)
        except OSError as error:
            if error.filename is None:
                raise
            _report(SandboxError(f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions."))
        ctx.exit(2)


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, (_, summary) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="replaybox", message="replaybox %(version)s")
def sandbox() -> None:
    """Record an agent's tools, replay them with the model live, and report pass^k.

    Exit codes: 0 passed, 1 failed, 2 bad usage, suite or file, 3 unresolved trials decide it.

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_SANDBOX_COMPLETE=bash_source sandbox)"
    """


def main() -> None:
    # By default the collector walks young objects so often that it takes half the time of reading a large answer.
    gc.set_threshold(150_000, 3, 3)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sandbox(prog_name="sandbox")
    except SystemExit as end:
        if threading.active_count() > 1:
            # Python waits for threads at exit, and an agent may have left one that never ends.
            sys.stdout.flush()
            timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [end.code or 0])
            timer.daemon = True
            timer.start()
        raise


def _load(name: str) -> click.Command:
    module, _ = COMMANDS[name]
    command: click.Command = getattr(import_module(f"replaybox._cli.{module}"), f"{name}_command")
    command.epilog = " ".join(dict.fromkeys(_TERMS[each.name] for each in command.params if each.name in _TERMS))
    for parameter in command.params:
        if parameter.name in _PATH_PARAMETERS and parameter.type is click.STRING:
            parameter.type = UserPath(readable=False)
    return command


def _report(error: SandboxError) -> None:
    text = f"Error: {error}"
    if isinstance(error, UserCodeError) and error.__cause__:
        text = f"{user_traceback(error.__cause__)}\n\n{text}"
    click.echo(printable(Secrets().conceal(text)), err=True)
