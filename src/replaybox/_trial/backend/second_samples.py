"""Go through a trial's calls again with other ignored values, so that the cassette shows where they are echoed."""

import re
import secrets
import uuid
from collections.abc import Iterator
from copy import copy
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.echoes.retelling import Unproven
from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.lines import Line
from replaybox._cassette.rules import with_arguments
from replaybox._cassette.wording import Changes, changes_for, fills_in, own_changes
from replaybox._isolation.waiting import Waiter
from replaybox._redaction.secrets import MARK
from replaybox._trial import misses
from replaybox._trial.backend.call_order import Ticket
from replaybox._trial.backend.capture import CannotGoOn
from replaybox._trial.backend.recorder import Recorder
from replaybox._trial.backend.writer import store_sample
from replaybox._trial.tool_call import ToolCall
from replaybox._values import Json, canonical
from replaybox._values.walk import last_name, leaves, replaced

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_KEY = re.compile(r"(?=.*[A-Za-z])(?=.*\d)[\w-]+", re.ASCII)
_PROSE = (
    "Second sample no{} by replaybox and long enough to show whether the backend cuts a text short "
    "or keeps the whole of it as it was given"
)


class _Candidate(NamedTuple):
    """A line of the trial that could be sampled again."""

    position: int
    entry: Entry
    call: ToolCall | None
    """None for a snapshot."""
    changes: Changes


class SecondSamples:
    """A copy of a trial's calls with made-up values for their ignored arguments."""

    def __init__(self, cassette: Cassette, calls: list[ToolCall]) -> None:
        self._cassette = cassette
        self._made_up: dict[tuple[str, str, bytes], Json] = {}
        self._numbers = count(1)
        self.calls = [self._with_other_values(call) for call in calls if call.entry]
        self.writes = {call.key: call.query for call in self.calls if call.record.write}

    def are_needed(self) -> bool:
        return any(self._cassette.echoes.lacks_evidence(each.entry, each.changes) for each in self._candidates())

    async def take(self, recorder: Recorder, ticket: Ticket, wait: Waiter) -> list[str]:
        """Store the samples that are lacking, and return what the user should know of them."""
        echoes = self._cassette.echoes
        notices: list[str] = []
        sampled: set[str] = set()
        for position, entry, call, changes in self._candidates():
            own = [source for source, _ in changes.values() if source.entry is entry]
            # A write is sent in any case, so its answer is a sample that costs nothing.
            is_free = bool(own and call and call.record.write and call.tool.name not in sampled and not entry.samples)
            if not (is_free or echoes.lacks_evidence(entry, changes)):
                continue
            arguments = " and ".join(dict.fromkeys(str(source) for source, _ in changes.values()))
            try:
                line = await recorder.second_sample(entry, call, position, ticket, wait)
            except CannotGoOn as why:
                return [*notices, f"No second sample of {arguments}: {why.stop.message.partition('\n')[0]}"]
            if _is_refusal(line) and not _is_refusal(entry.line):
                return [*notices, f"No second sample of {arguments}: the backend refused a made-up value."]
            entry = store_sample(self._cassette, entry, line)
            sampled.add(entry.query.tool)
            notices += [f"Took a second sample with a made-up {source}, to see where it is echoed." for source in own]
            try:
                self._cassette.echoes.retell(entry, changes_for(entry, call.query if call else SNAPSHOT, self.writes))
            except Unproven as why:
                notices.append(misses.unproven(entry, why, self._cassette, can_record=True).message)
                if call and call.record.write:
                    break  # What follows such a write is of another state.
        return notices

    def _candidates(self) -> Iterator[_Candidate]:
        has_filled_in = False
        for position, call in enumerate(self.calls):
            answers, echoes = self._cassette.index.answers, self._cassette.echoes
            if entry := answers.get(call.key):
                has_filled_in = has_filled_in or fills_in(own_changes(entry, call.query))
                if changes := echoes.changes_for(entry, call.query, self.writes, has_filled_in=has_filled_in):
                    yield _Candidate(position, entry, call, changes)
            snapshot = answers.get(call.step.snapshot_key) if call.step else None
            if snapshot and (changes := changes_for(snapshot, SNAPSHOT, self.writes)):
                yield _Candidate(position + 1, snapshot, None, changes)

    def _with_other_values(self, call: ToolCall) -> ToolCall:
        values = {}
        for name, value in call.query.free.items():
            if value is None and self._is_shown_as_none(call, name):
                values[name] = self._other("")
            elif value is not None:
                # Whether a write reuses an earlier value is part of its key, so equal values stay equal.
                key = (call.tool.name, name, canonical(value))
                if key not in self._made_up:
                    self._made_up[key] = replaced(
                        value, {at: self._other(part) for at, part, _ in leaves(value) if _is_plain(at, part)}
                    )
                values[name] = self._made_up[key]
        twin = copy(call)
        twin.query = call.query.with_free(values)
        differing = {name: value for name, value in values.items() if value != call.query.free[name]}
        twin.record = replace(call.record, encoded_args=with_arguments(call.record.encoded_args, differing))
        return twin

    def _is_shown_as_none(self, call: ToolCall, name: str) -> bool:
        snapshot = self._cassette.index.answers.get(call.step.snapshot_key) if call.step else None
        answers = [each.line.data() for each in (call.entry, snapshot) if each]
        return any(value is None and last_name(path) == name.rpartition(".")[2] for path, value, _ in leaves(answers))

    def _other(self, value: Json) -> Json:
        """A value of the same sort. An address, a path or a string of digits stays, since it could lead somewhere."""
        if type(value) is not str:
            return value + 1
        if _UUID.fullmatch(value):
            return str(uuid.uuid4())
        if _KEY.fullmatch(value):
            return secrets.token_hex(len(value))[: len(value) - 1] + ("b" if value.endswith("a") else "a")
        if value and " " not in value and not value.isalpha():
            return value
        text = _PROSE.format(next(self._numbers))
        while len(text) == len(value) or len(text.split()) == len(value.split()):
            text += " again"
        # A count of one leaves no trace, so a text of several lines gets a sample of several.
        lines = len(value.splitlines())
        return text.replace(" ", "\n", 1 if lines > 2 else 2) if lines > 1 else text


def _is_plain(path: tuple[object, ...], value: Json) -> bool:
    """Whether a part of a value is text or a number that may be changed: no secret, and no date, class or the like."""
    is_tagged = any(str(step).startswith("$") and step not in ("$uuid", "$json") for step in path)
    return type(value) in (str, int, float) and not is_tagged and MARK not in str(value)


def _is_refusal(line: Line) -> bool:
    result = line.data().get("result")
    fields = result if isinstance(result, dict) else {}
    status = fields.get("status")
    return bool(line.error or fields.get("isError") or (type(status) is int and status >= 400))
