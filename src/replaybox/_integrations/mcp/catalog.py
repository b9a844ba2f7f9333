"""Know which servers a cassette holds, and which tools each of them lists, so that no two are taken for one."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.index import Index
from replaybox._errors import SandboxError, how_to
from replaybox._integrations.mcp import TOOL_LIST, TOOL_LIST_AFTER_CHANGE, USUAL_CONNECTION
from replaybox._integrations.mcp.servers import Server, may_be_same
from replaybox._trial.running_trial import RunningTrial, TrialLocal

SERVER = "mcp_server"
"""The argument that names the server in a call that could have gone to another."""

_lock = threading.Lock()
_catalogs: WeakKeyDictionary[Cassette, Catalog] = WeakKeyDictionary()
_without_cassette: TrialLocal[Catalog] = TrialLocal(lambda _: Catalog())
_recorded_names: TrialLocal[dict[str, str]] = TrialLocal(lambda _: {})
"""From the full name that each of a trial's servers has today, to its name in the cassette."""


class Catalog:
    """The servers in one cassette, and their tools. A task's trials share it."""

    def __init__(self) -> None:
        self.servers: set[str] = set()
        self.with_usual_connection: set[str] = set()
        self._owners: dict[str, str] = {}
        self._writes: set[str] = set()
        self._index: Index | None = None
        self._entries_read = 0

    @staticmethod
    def of(trial: RunningTrial) -> Catalog:
        """The catalog of the trial's cassette, brought up to date."""
        if trial.cassette is None:
            return _without_cassette.of(trial)
        with _lock:
            catalog = _catalogs.setdefault(trial.cassette, Catalog())
            catalog._read(trial.cassette.index)
        return catalog

    def name_for(self, trial: RunningTrial, server: Server) -> str:
        """A server whose paths or port have changed keeps its recorded name, unless another server could claim it."""
        own = server.full_name(str(trial.folder.path) if trial.folder.created else None)
        taken = _recorded_names.of(trial)
        with _lock:
            if own not in taken:
                family = [name for name in self.servers if may_be_same(name, own)]
                moved = len(family) == 1 and family[0] not in taken.values()
                taken[own] = family[0] if moved else own
                if taken[own] == own and list(taken.values()).count(own) > 1:
                    trial.fail(_indistinguishable(server))
                if trial.mode != "replay":
                    self.servers.add(taken[own])
        return taken[own]

    def note_tools(self, server: str, listings: Iterable[Mapping[str, Any]]) -> None:
        for listing in listings:
            self._owners.setdefault(listing["name"], server)
            if (listing.get("annotations") or {}).get("readOnlyHint") is not True:
                self._writes.add(listing["name"])

    def owns(self, server: str, tool: str) -> bool:
        """Whether this server was the first to list the tool. Only its calls go without the server's name."""
        return self._owners.get(tool) == server

    def is_read_only(self, tool: str) -> bool:
        """Tools of one name share their rules, so every server that lists it has to say so."""
        return tool in self._owners and tool not in self._writes

    def _read(self, index: Index) -> None:
        if index is not self._index:
            self._index, self._entries_read = index, 0
        entries = index.entries[self._entries_read :]
        self._entries_read += len(entries)
        for line in (entry.line for entry in entries):
            if line.args and isinstance(server := line.args.get(SERVER), str):
                self.servers.add(server)
                if line.tool == USUAL_CONNECTION:
                    self.with_usual_connection.add(server)
                elif line.tool in (TOOL_LIST, TOOL_LIST_AFTER_CHANGE) and line.result:
                    self.note_tools(server, line.data()["result"].get("tools", ()))


def _indistinguishable(server: Server) -> SandboxError:
    return SandboxError(
        f"Two MCP servers that run {server.program!r} differ only in paths, ports or environment, so the cassette "
        "cannot tell which is which. Name each: set REPLAYBOX_SERVER in its env, or end its URL with #name. "
        f"Then record again with {how_to.get().record_again}."
    )
