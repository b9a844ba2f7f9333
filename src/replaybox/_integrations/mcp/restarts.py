"""Keep apart the answers of a server that was connected to anew, and may have forgotten this trial's writes.

What counts is how many of the writes that a call can see went through its own connection. Most agents always keep one
connection, or always open one for each call. So a cassette notes the first case that it meets as the usual one, and
only a call that departs from it says so in its arguments.
"""

from replaybox._cassette.history import Ledger
from replaybox._cassette.rules import Query
from replaybox._data.options import ToolOptions
from replaybox._integrations.mcp import USUAL_CONNECTION
from replaybox._integrations.mcp.catalog import SERVER, Catalog
from replaybox._integrations.mcp.live import Data
from replaybox._trial import dispatch
from replaybox._trial.running_trial import RunningTrial, TrialLocal
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import encode_arguments

WRITES_SEEN = "mcp_writes_seen"
_USUAL = Tool(USUAL_CONNECTION, ToolOptions(read_only=True, scope=()), register=False, quiet=True)
_USUAL.asks_backend = False
_writes_by_server: TrialLocal[dict[str, Ledger]] = TrialLocal(lambda _: {})


class Writes:
    """A trial's writes to a server, as one of its connections knows them."""

    def __init__(self, trial: RunningTrial, server: str) -> None:
        self._trial, self._server = trial, server
        self._all = _writes_by_server.of(trial).setdefault(server, Ledger())
        self._own = Ledger()

    async def note(self, tool: Tool, arguments: Data) -> Data:
        """Note a call, and return the arguments that it needs in addition."""
        trial = self._trial
        if not tool.recorded or trial.cassette is None:
            return {}
        scopes = Query(tool.name, encode_arguments(tool, arguments), tool.rules).scopes
        with trial.lock:
            own, made = self._own.seen(scopes), self._all.seen(scopes)
            if tool.is_write(arguments):
                self._own.add(scopes, 1)
                self._all.add(scopes, 1)
        # With no usual case, replay holds no call after a write, and the miss should name the agent's own call.
        if not made or (trial.mode == "replay" and self._server not in Catalog.of(trial).with_usual_connection):
            return {}
        seen = "all" if own == made else (own or "none")
        usual = await dispatch.acall(_USUAL, {SERVER: self._server}, lambda _: {WRITES_SEEN: seen})
        return {} if usual == {WRITES_SEEN: seen} else {WRITES_SEEN: seen}
