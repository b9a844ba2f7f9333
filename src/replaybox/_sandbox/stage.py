"""What the trials of one task share: settings, cassette, clock and backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from replaybox._cassette.cassette import Cassette, create_cassette
from replaybox._cassette.codec import Json
from replaybox._cassette.file import CassetteFile
from replaybox._cassette.rules import Query, Rules
from replaybox._cassette.secrets import Secrets
from replaybox._errors import SandboxError
from replaybox._files import shown
from replaybox._sandbox import http, mcp, spawning
from replaybox._sandbox.backend import Backend, backend_for
from replaybox._sandbox.clock import ambient_now, real_now, zone
from replaybox._sandbox.freezing import EPOCH
from replaybox._sandbox.http import endpoints
from replaybox._sandbox.local_state import LocalState
from replaybox._sandbox.settings import Mode, Settings
from replaybox._sandbox.task import Task
from replaybox._sandbox.tool import find_tool


@contextmanager
def opened(settings: Settings) -> Iterator[None]:
    """Make the process ready for trials. Hold this around every `Stage`."""
    _install()
    with zone(settings.timezone), spawning.opened(), http.opened(settings):
        yield


@functools.cache
def _install() -> None:
    spawning.install()
    http.install()
    mcp.install()


def is_finished(path: Path) -> bool:
    """Whether there is a cassette whose first recording ended well."""
    return path.exists() and CassetteFile(path).read_header().finished


def load_cassette(path: Path, settings: Settings, secrets: Secrets) -> Cassette:
    """Open a cassette under today's options."""

    def current_rules(name: str, recorded: Rules | None) -> Rules | None:
        tool = find_tool(name, recorded)
        if tool and (recorded is None or recorded.source):
            return tool.rules
        rules: Rules | None = mcp.rules_for(settings.mcp, name, recorded)
        return rules

    def reread(name: str, args: dict[str, Json]) -> Query | None:
        found = endpoints.rekey(settings.http, name, args) if "url" in args else None
        return Query(*found) if found else None

    return Cassette(path, current_rules, reread, frozenset(settings.volatile), secrets)


class Stage:
    def __init__(
        self,
        task: Task,
        settings: Settings,
        secrets: Secrets,
        mode: Mode,
        path: Path,
        *,
        root: Path,
        neighbourhood: Path,
        hook_arguments: tuple[Any, ...] = (),
        neighbours: Callable[[], Iterable[Cassette]] = tuple,
    ) -> None:
        self.task = task
        self.start = LocalState(task.state)
        self.settings = settings
        self.secrets = secrets
        self.mode = mode
        self.path = path
        self.setup = settings.setup and functools.partial(settings.setup, *hook_arguments)
        self.snapshot = settings.snapshot and functools.partial(settings.snapshot, *hook_arguments)
        self.neighbours = neighbours
        """The cassettes of the other tasks that use this backend."""
        self._root = root
        self._neighbourhood = neighbourhood
        pinned = task.clock or settings.clock
        self.clock: datetime | None = pinned and EPOCH + (
            settings.aware(pinned) - EPOCH
        )  # In UTC, and never freezegun's.
        self.cassette = None if mode == "live" else self._open_cassette()

    @property
    def backend(self) -> Backend | None:
        """None where trials need not take turns."""
        if self.settings.isolated and (self.setup or self.mode == "live"):
            return None
        # Any `setup` in the project may reset what another suite is using. With none, only neighbours interfere.
        return backend_for(self._root, "backend") if self.setup else backend_for(self._neighbourhood, "unreset")

    def no_cassette(self) -> SandboxError:
        return SandboxError(
            f"There is no cassette at {shown(self.path)} to replay. Record it with `sandbox record`, or with "
            'mode="record" (when CI is set, a Sandbox only replays), and commit it.'
        )

    def _open_cassette(self) -> Cassette | None:
        if not self.path.exists():
            if self.mode == "record":
                create_cassette(self.path, self.clock or ambient_now(), real_now())
            elif (self.task.state is not None or self.task.files is not None) and not (self.setup or self.snapshot):
                # A local world may have nothing to record. If it has, its first recorded call says so.
                self.clock = self.clock or ambient_now()
                return None
            else:
                raise self.no_cassette()
        cassette = load_cassette(self.path, self.settings, self.secrets)
        recorded = cassette.file.header.clock
        if self.clock not in (None, recorded):
            raise SandboxError(
                f"{shown(self.path)} line 1: it was recorded at {recorded.isoformat()}, but the clock is pinned to "
                f"{self.clock}. Pin the recorded time, or record again with --fresh."
            )
        self.clock = recorded
        return cassette
