"""Leave out of a run with the oldest releases what those cannot do with or without replaybox."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def needs(distribution, oldest, what):
    if Version(version(distribution)) < Version(oldest):
        pytest.skip(f"{what} needs {distribution} {oldest}")
