"""The options that write a run to files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click
from click.exceptions import Exit

from replaybox._cli.options import FILE, options
from replaybox._errors import SandboxError
lazy from replaybox._files import disk_errors, replace_file
lazy from replaybox._reports.junit import junit_xml
lazy from replaybox._reports.markdown import markdown_text
lazy from replaybox._reports.page.rendering import page_html
lazy from replaybox._reports.spreadsheet import trials_csv
lazy from replaybox._runs.store import Run, result_json
lazy from replaybox._scores.result import Result

_FORMATS = {
    "json": "Write the scores as JSON.",
    "html": "Write one self-contained page with every trial.",
    "markdown": "Write a summary for a CI job or a pull request.",
    "junit": "Write JUnit XML, a test case for each task.",
    "csv": "Write a row for each trial.",
}

output_options = options(
    *(click.option(f"--{name}", type=FILE, metavar="FILE", help=text) for name, text in _FORMATS.items())
)


def take_outputs(given: dict[str, Any]) -> dict[str, Path]:
    """Remove the output options from a command's, and return those that are set. Call it before loading a suite."""
    outputs = {name: path.absolute() for name in _FORMATS if (path := given.pop(name))}
    owners: dict[Path, str] = {}
    for name, path in outputs.items():
        if owners.setdefault(path.resolve(), name) != name:
            raise click.UsageError(f"--{owners[path.resolve()]} and --{name} name the same file. Give each its own.")
    return outputs


@contextmanager
def writing(outputs: dict[str, Path], run: Run | None, result: Result) -> Iterator[None]:
    """Write the files after the block has printed, even if a reader such as `head` closed the pipe on it."""
    try:
        yield
    finally:
        write_outputs(outputs, run, result)


def exit_with(result: Result) -> NoReturn:
    if result.error:
        raise SandboxError(result.error)
    raise Exit(result.exit_code)


def write_outputs(outputs: dict[str, Path], run: Run | None, result: Result) -> None:
    for name, path in outputs.items():
        write_file(path, _content(name, run, result))


def is_standard_output(path: Path) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(1))


def write_file(path: Path, content: bytes) -> None:
    """A pipe or a device is written to, not replaced. So is the log that /dev/stdout may lead to."""
    with disk_errors("write", path):
        if is_standard_output(path):
            click.echo(content, nl=False)
        elif path.exists() and not path.is_file():
            path.write_bytes(content)
        else:
            replace_file(path, content)


def _content(name: str, run: Run | None, result: Result) -> bytes:
    if name == "json":
        return result_json(result)
    if name == "markdown":
        return markdown_text(run, result).encode()
    if run is None:
        raise SandboxError(f"--{name} needs the trials, and that file holds only counts. Pass the run's folder.")
    if name == "html":
        return page_html(run, result).encode()
    if name == "junit":
        return junit_xml(run, result)
    return trials_csv(run, result)
