"""`sandbox init`."""

import shlex
from importlib.resources import files
from pathlib import Path

import click

from replaybox._errors import SandboxError
from replaybox._files import disk_errors


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
def command(folder: Path) -> None:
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
    click.echo(f"Wrote {path}. Next:\n  sandbox record {suite}\n  sandbox eval {suite} --replay")
