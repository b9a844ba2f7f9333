"""Decide whether unrecorded work may go ahead in replay, and stop the trial if it may not."""

import sys
from collections.abc import Collection
from fnmatch import fnmatchcase
from traceback import walk_stack
from typing import NoReturn

from replaybox._data.stops import Stop
from replaybox._errors import SandboxError
from replaybox._isolation.control import TrialControl
from replaybox._trial.inputs.source import is_users

# These modules look at the machine or the checkout, fetch the model's credentials, measure the tests, or are ours.
# A whole library is not trusted, because many run whatever the agent asks: GitPython pushes, and Playwright browses.
_HOUSEKEEPING_MODULES = (
    *("platform", "uuid", "ctypes.util", "_osx_support", "_aix_support", "distro", "tzlocal"),
    *("google.auth", "botocore.credentials", "azure.identity"),
    *("langsmith.env", "sentry_sdk.utils", "logfire._internal.config", "joblib.externals.loky.backend.context"),
    *("coverage.sqlitedb", "replaybox._copies", "replaybox._running.provenance"),
    *("replaybox._running.workers.processes", "replaybox._running.workers.project_archive"),
)


def is_allowed(trial: TrialControl, names: Collection[str]) -> bool:
    """Whether `allow` lists one of the names of a thing. `*` is a wildcard."""
    return any(entry == name or fnmatchcase(name, entry) for entry in trial.settings.allow for name in names)


def is_housekeeping() -> bool:
    """Whether a library is working for itself, and not because the user's code asked for this."""
    for frame, _ in walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith("replaybox.") and is_users(frame.f_code.co_filename):
            return False
        is_being_imported = frame.f_code.co_name == "<module>" and module != "__main__"
        if is_being_imported or any(f"{module}.".startswith(f"{each}.") for each in _HOUSEKEEPING_MODULES):
            return True
    return False


def refuse(trial: TrialControl, what: str, remedy: str, entry: str) -> NoReturn:
    """Stop the trial. `entry` is what `allow` would have to list."""
    message = (
        f"{what} was stopped, because it would be live in replay. {remedy}, or let it run in every mode with "
        f"allow=[{entry!r}]."
    )
    if trial.running:
        trial.stop_with(Stop("miss", message))
    raise SandboxError(f"After its trial was over, {message}")
