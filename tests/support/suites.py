"""The smallest suite."""

from pathlib import Path

from replaybox import Suite, Task


def one_task(agent, grader, **options):
    """Its cassette is in the working folder, and not beside the test's file."""
    return Suite("s", agent, [Task("t", "", grader)], cassettes=Path("cassettes").absolute(), **options)
