"""The options that write a run to files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from replaybox._cli.running import options

if TYPE_CHECKING:
    from replaybox._evaluation.result import Result
    from replaybox._evaluation.store import Run

_FILE = click.Path(dir_okay=False, writable=True, resolve_path=True, path_type=Path)
_FORMATS = {"json": "Write the scores as JSON."}

output_options = options(
    *(click.option(f"--{name}", type=_FILE, metavar="FILE", help=text) for name, text in _FORMATS.items())
)


def take_outputs(given: dict[str, Any]) -> dict[str, Path]:
    """Remove the output options from a command's, and return those that are set."""
    return {name: path for name in _FORMATS if (path := given.pop(name))}


def write_outputs(outputs: dict[str, Path], run: Run, result: Result) -> None:
    from replaybox._evaluation.store import result_json
    from replaybox._files import replace_file

    for path in outputs.values():
        replace_file(path, result_json(result))
