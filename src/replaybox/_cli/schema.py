"""`sandbox schema`: print the JSON Schema of task files."""

import click


@click.command()
def command() -> None:
    """Print the JSON Schema of task files, for an editor."""
    import json

    from replaybox._task_files.schema import task_file_schema

    click.echo(json.dumps(task_file_schema(), indent=2))
