"""Answer a call from the cassette, if it was recorded after the writes that this trial has made."""

from functools import partial

from replaybox._trial.cursor import Cursor
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.tool import Tool, refuse_namesakes, registered_tools
from replaybox._trial.tool_call import Reply, ToolCall, encode_arguments
lazy from replaybox._trial.declared_types import retype


class CassetteAnswerer:
    """Gives every call that reaches it a place in the trial's history, whether or not it has the answer."""

    def __init__(self, cursor: Cursor, local: LocalEffects) -> None:
        self._cursor = cursor
        self._local = local
        self._met: dict[str, Tool] = {}

    def offer(self, call: ToolCall) -> Reply | None:
        tool, local, args = call.tool, self._local, call.record.encoded_args
        if self._met.get(tool.name) is not tool:
            self._meet(tool)
        if local.folder.created:
            args = encode_arguments(tool, local.folder.portable(call.arguments))
        entry = self._cursor.arrive(call, args)
        return self._cursor.serve(call, entry, "cassette") if entry else None

    def _meet(self, tool: Tool) -> None:
        cassette = self._cursor.cassette
        if tool.owner and (recorded := cassette.recorded_rules.get(tool.name)):
            # `Users.get` must not be given what `Orders.get` answered in another trial.
            for other in registered_tools(tool.name):
                if other.rules.source == recorded.source and other.owner not in ("", tool.owner):
                    refuse_namesakes(other, tool)
        if cassette.file.header.imported:
            cassette.retype(tool.name, partial(retype, tool))
        if cassette.in_use.get(tool.name) != tool.rules:
            cassette.use(tool.name, tool.rules)
        self._met[tool.name] = tool
