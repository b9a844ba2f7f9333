"""List the commands, load the one that is asked for, and turn our errors into exit code 2."""

import gc
import io
import os
import sys
import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from replaybox._errors import SandboxError, UserCodeError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each lives in the module of its name. The summaries are here so that --help imports none of them.
COMMANDS = {
    "init": "Write a small suite to start from.",
    "record": "Record the tools' answers to cassettes.",
    "eval": "Run trials, report pass^k and apply the gate.",
    "repro": "Run a stored trial again, model and all, offline.",
    "runs": "List stored runs.",
    "show": "Print a run, a task, a trial or a cassette.",
    "report": "Write a run as HTML, Markdown, JUnit, CSV or JSON.",
    "compare": "Test whether pass^k has dropped between two runs.",
    "merge": "Join the shards of a run.",
    "regrade": "Grade a stored run with today's graders.",
    "label": "Give your own verdicts on a sample of trials.",
    "calibrate": "Measure the graders against your verdicts.",
    "verify": "Check cassettes against the live backend.",
    "prune": "Find cassettes and calls that nothing uses.",
    "mcp": "Stand in for an MCP server.",
    "schema": "Print the JSON Schema of task files.",
}
_PATH_PARAMETERS = ("suite", "run", "runs", "old", "new", "baseline", "resume")
"""Often a path, though not always one, so the shell should offer files."""
_TERMS = {
    "suite": "SUITE is a Python file, a folder with suite.py, or module:attribute.",
    **dict.fromkeys(("run", "runs", "resume", "baseline"), "RUN is a run's folder, a --json file or `last`."),
}
"""Said at the end of the help of each command that has a parameter of this name."""
_SECONDS_TO_EXIT = 3
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"replaybox._cli.{cmd_name}").command
        command.name, command.short_help = cmd_name, COMMANDS[cmd_name]
        command.epilog = " ".join(dict.fromkeys(_TERMS[each.name] for each in command.params if each.name in _TERMS))
        for parameter in command.params:
            if parameter.name in _PATH_PARAMETERS and parameter.type is click.STRING:
                parameter.type = click.Path(readable=False)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from replaybox._validation import suggestion

            ctx.fail(f"No such command {args[0]!r}. {suggestion(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        # Group's own method would import every command to ask for its summary.
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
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
    gc.set_threshold(10_000, 3, 3)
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


def _report(error: SandboxError) -> None:
    from replaybox._redaction.secrets import Secrets
    from replaybox._reports.terminal import printable

    text = f"Error: {error}"
    if isinstance(error, UserCodeError) and error.__cause__:
        from replaybox._running.grading import user_traceback

        text = f"{user_traceback(error.__cause__)}\n\n{text}"
    click.echo(printable(Secrets().conceal(text)), err=True)
