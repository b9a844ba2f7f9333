"""Answer a call from the cassette, if it was recorded after the writes that this trial has made."""

from functools import partial

from replaybox._cassette.rules import Rules
from replaybox._trial.cursor import Cursor
from replaybox._trial.known_tools import known_tools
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
            self._complete_other_tools()
        if cassette.in_use.get(tool.name) != tool.rules:
            cassette.use(tool.name, tool.rules)
        self._met[tool.name] = tool

    def _complete_other_tools(self) -> None:
        """An imported call counts as a write until its tool is known, and this trial may never call that tool."""
        cassette, known = self._cursor.cassette, known_tools(self._cursor.settings)
        names = {each.line.tool for each in cassette.index.entries if each.line.traced is not None}
        for tool in filter(None, map(known.certain, names - cassette.in_use.keys())):
            if not (tool.is_made_by_trial or known.reaches(tool)):
                continue
            if tool.recorded:
                cassette.retype(tool.name, partial(retype, tool))
            # A tool that answers by itself has no place in a trial's history.
            cassette.use(tool.name, tool.rules if tool.recorded else Rules(read_only=True, scope=()))
