"""Open a test's sandbox: choose its cassette, its options and its mode."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import walk_tb
from types import TracebackType
from typing import Any

import pytest

from replaybox._data.settings import RECORDING
from replaybox._errors import HowTo, SandboxError, TrialStopped, how_to
from replaybox._files import project_root, shown
from replaybox._pytest_plugin.markers import default_path, is_cassette_path, own_markers
from replaybox._pytest_plugin.tally import Tally
from replaybox._running.sandbox import Sandbox, raise_why_stopped
from replaybox._trial.running_trial import RunningTrial

__tracebackhide__ = True

PYTEST_OPTIONS = HowTo("--sandbox-mode=record", "--sandbox-mode=record", "--sandbox-fresh")


@dataclass
class Progress:
    """What a test's hooks and its fixture tell each other, from one trial to the next."""

    tally: Tally | None = None
    recording: bool = False
    """The first trial recorded, so the others do too."""
    replaced: bool = False
    """A fresh recording has replaced the cassette, so the other trials add to it."""
    trial: RunningTrial | None = None
    error: BaseException | None = None
    """What this trial's fixtures or body raised."""
    stop_reported: bool = False
    subtest_errors: list[BaseException] | None = None
    """What failed in the subtests of this trial, while its body runs."""

    def explain(self, error: BaseException | None) -> BaseException | None:
        """Note how a phase ended, and return its error: the sandbox's reason if it stopped the trial."""
        if self.trial and not self.stop_reported and not isinstance(error, KeyboardInterrupt):
            self.trial.check_time()
            try:
                raise_why_stopped(self.trial, error)
            except SandboxError as reason:
                error, self.stop_reported = reason, True
        self.error = self.error or error
        return error


PROGRESS = pytest.StashKey[Progress]()
_USERS = pytest.StashKey[dict[str, list[pytest.Item]]]()


def open_sandbox(item: pytest.Function) -> Iterator[Sandbox]:
    progress = item.stash.setdefault(PROGRESS, Progress())
    progress.error, progress.stop_reported = None, False
    outer = how_to.get()
    how_to.set(PYTEST_OPTIONS)
    try:
        sandbox = Sandbox(**_options(item, progress)).__enter__()
        sandbox._must_strike = False  # That is judged with the test's body, and over all of its trials.
        progress.trial, progress.recording = sandbox._entered(), sandbox.mode in RECORDING
        yield sandbox

        progress.trial = None
        # An error keeps a fresh recording from replacing the cassette, and a first one from counting as finished.
        failure = progress.error
        try:
            sandbox.__exit__(None, TrialStopped() if progress.stop_reported else failure, None)
        except SandboxError as error:
            if not progress.stop_reported:
                raise without_own_frames(error) from error.__cause__
        progress.replaced = progress.replaced or failure is None
    finally:
        how_to.set(outer)  # `reset` would fail for a fixture that is torn down in another context.


def without_own_frames(error: BaseException) -> BaseException:
    """Leave only the user's frames in the traceback of one of our errors."""
    if isinstance(error, SandboxError):
        frames, error.__traceback__ = list(walk_tb(error.__traceback__)), None
        for frame, line in reversed(frames):
            if not frame.f_globals.get("__name__", "").startswith("replaybox."):
                error.__traceback__ = TracebackType(error.__traceback__, frame, -1, line)
    return error


def _options(item: pytest.Function, progress: Progress) -> dict[str, Any]:
    options = _marked_options(item)
    options["path"] = project_root(item.config.rootpath) / (options.get("path") or _own_cassette(item))
    if mode := item.config.getoption("sandbox_mode"):
        options |= {"mode": mode, "fresh": mode in RECORDING and options.get("fresh", False)}
    recording = "record-reads" if options.get("mode") == "record-reads" else "record"
    if item.config.getoption("sandbox_fresh"):
        options |= {"mode": recording, "fresh": True}
    if progress.tally and progress.tally.done:
        options["index"] = progress.tally.done
        if progress.recording:
            options |= {"mode": recording, "fresh": options.get("fresh", False) and not progress.replaced}
    return options


def _marked_options(item: pytest.Item) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for marker in reversed(own_markers(item, "sandbox")):
        root = project_root(item.config.rootpath)
        if len(marker.args) > 1 or not all(is_cassette_path(path, root) for path in marker.args):
            raise SandboxError(
                f"The sandbox marker got {marker.args!r}. It takes one path, such as 'cassettes/shop.jsonl', then "
                "options by keyword. If it is your own marker, declare it under `markers` in pytest's settings."
            )
        if marker.args:
            options["path"] = marker.args[0]
        options |= marker.kwargs
    return options


def _own_cassette(item: pytest.Function) -> str:
    session = item.session
    if _USERS not in session.stash:
        users: dict[str, list[pytest.Item]] = defaultdict(list)
        session.stash[_USERS] = users
        for test in session.items:
            named = any(marker.args or "path" in marker.kwargs for marker in own_markers(test, "sandbox"))
            if "sandbox" in getattr(test, "fixturenames", ()) and not named:
                users[default_path(test)].append(test)
    path = default_path(item)
    for other in session.stash[_USERS][path]:
        if other.path != item.path:
            raise SandboxError(
                f"The tests named {item.name} in {shown(item.path)} and {shown(other.path)} would share {path}. "
                'Rename one, or give it a cassette with @pytest.mark.sandbox("cassettes/name.jsonl").'
            )
    return path
