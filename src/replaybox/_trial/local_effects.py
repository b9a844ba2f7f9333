"""What a trial changes without the backend: its state, its folder, and the writes that stubs pretend to make."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from replaybox._cassette.history import Ledger
from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._copies.folder import TrialFolder
from replaybox._copies.local_state import LocalState
from replaybox._isolation.control import TrialControl
from replaybox._trial import misses
from replaybox._trial.inputs.identity import Identities
from replaybox._trial.view import Trial, local_world_error

TRIAL_DIR = b"<trial.dir>"
"""Stands in a cassette for the path of a trial's folder."""


class LocalEffects:
    """The answerers share this, because a recorded answer is true only if it cannot see these effects."""

    __slots__ = ("_begun", "_ended", "_stubbed", "_trial", "_view", "folder", "identities", "stubbed_writes")

    identities: Identities
    """Set for a trial that has a cassette."""

    def __init__(self, trial: TrialControl, view: Trial, folder: TrialFolder) -> None:
        self.folder = folder
        self.stubbed_writes: list[Query] = []
        """Writes that other tools could see, had they really happened."""
        self._trial = trial
        self._view = view
        self._stubbed = Ledger()
        self._begun = self._ended = 0

    def folder_text(self) -> bytes:
        """`trial.dir` as it appears inside JSON text."""
        return to_json(str(self.folder.path))[1:-1]

    def note_stubs(self, writes: Iterable[Query]) -> None:
        for write in writes:
            self.stubbed_writes.append(write)
            self._stubbed.add(write.scopes, 1)

    def refuse_after_stub(self, query: Query) -> None:
        if self._stubbed.seen(query.scopes):
            self._trial.stop_with(misses.after_stub(query, next(filter(query.overlaps, self.stubbed_writes))))

    @contextmanager
    def allowing_changes(self) -> Iterator[None]:
        """Around a stub or an `always_run` tool."""
        with self._trial.lock:
            self._begun += 1
        try:
            yield
        finally:
            with self._trial.lock:
                self._ended += 1

    @contextmanager
    def forbidding_changes(self, tool: str) -> Iterator[None]:
        """Around a tool that is being recorded, since replay could not repeat what it did to the state or folder."""
        before, ended = self._fingerprints(), self._ended
        yield
        # Beside another call that is entitled to change them, there is no telling who did.
        if self._begun == ended and self._trial.running:
            for part, value in self._fingerprints().items():
                if value != before.get(part, value):
                    self._trial.fail(local_world_error(tool, f"changed {part}"))

    def _fingerprints(self) -> dict[str, Any]:
        state = self._view._state
        folder = {"trial.dir": self.folder.fingerprint()}
        return folder if state is None else {**folder, "trial.state": bytes(LocalState(state).text())}
