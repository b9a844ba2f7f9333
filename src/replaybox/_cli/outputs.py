"""The options that write a run to files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaybox._cli.running import options

if TYPE_CHECKING:
    from replaybox._evaluation.scores.result import Result
    from replaybox._evaluation.store import Run

_FILE = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)
_FORMATS = {
    "json": "Write the scores as JSON.",
    "html": "Write one self-contained page with every trial.",
    "markdown": "Write a summary for a CI job or a pull request.",
    "junit": "Write JUnit XML, a test case for each task.",
    "csv": "Write a row for each trial.",
}
NEED_ONLY_COUNTS = {"json", "markdown"}

output_options = options(
    *(click.option(f"--{name}", type=_FILE, metavar="FILE", help=text) for name, text in _FORMATS.items())
)


def take_outputs(given: dict[str, Any]) -> dict[str, Path]:
    """Remove the output options from a command's, and return those that are set. Call it before loading a suite."""
    outputs = {name: path.absolute() for name in _FORMATS if (path := given.pop(name))}
    owners: dict[Path, str] = {}
    for name, path in outputs.items():
        if owners.setdefault(path.resolve(), name) != name:
            raise click.UsageError(f"--{owners[path.resolve()]} and --{name} name the same file. Give each its own.")
    return outputs


def write_outputs(outputs: dict[str, Path], run: Run | None, result: Result) -> None:
    """`run` may be None for the formats that need only counts."""
    from replaybox._files import disk_errors, replace_file

    for name, path in outputs.items():
        content = _content(name, run, result)
        with disk_errors("write", path):
            if path.exists() and not path.is_file():
                path.write_bytes(content)  # A pipe or a device, such as /dev/stdout, must not be replaced.
            else:
                replace_file(path, content)


def _content(name: str, run: Run | None, result: Result) -> bytes:
    if name == "json":
        from replaybox._evaluation.store import result_json

        return result_json(result)
    if name == "markdown":
        from replaybox._reports.markdown import markdown_text

        return markdown_text(run, result).encode()
    assert run
    if name == "html":
        from replaybox._reports.page import page_html

        return page_html(run, result).encode()
    if name == "junit":
        from replaybox._reports.junit import junit_xml

        return junit_xml(run, result)
    from replaybox._reports.spreadsheet import trials_csv

    return trials_csv(run, result)
