"""Keep a run's large states and answers in `values.jsonl`: each once, and a state as its edits of a similar one."""

import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import Raw

from replaybox._cassette.lines import NOTHING, to_json
from replaybox._errors import SandboxError
from replaybox._files import digest, disk_errors, shown
from replaybox._values.edits import edited, edits_between

_TAG = b'"$stored"'
_REFERENCE = re.compile(rb'\{\s*"\$stored"\s*:\s*"(\w+)"\s*\}')
_SHORTEST_LINE = 8_000
"""A shorter trial is stored as it is, which is quicker and easier to read."""
_SMALLEST = 400
_MOST_BASES = 4

_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_items = msgspec.json.Decoder(list[Raw]).decode

type _Change = Callable[[bytes, str], bytes]
"""From a value and what it is (`initial`, `final` or `answer`), to what stands in its place."""


class _Value(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A line of `values.jsonl`."""

    name: str
    value: Raw = NOTHING
    base: str = ""
    edits: Raw = NOTHING


_parse_value = msgspec.json.Decoder(_Value).decode


class RunValues:
    """The values that the trials of one run refer to. Each is written before the first trial that needs it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, int] = {}
        self._size = 0
        """Bytes, up to the end of the last whole line that has been read."""
        self._starts: deque[tuple[str, bytes]] = deque(maxlen=_MOST_BASES)
        self._whole = lru_cache(maxsize=8)(self._read)
        self._is_appending = False

    def packed(self, line: bytes) -> bytes:
        """A trial's line with references in place of its large values, which are stored at once."""
        if len(line) < _SHORTEST_LINE:
            return line
        if not self._is_appending:
            self._index()
        own: list[tuple[str, bytes]] = []

        def store(value: bytes, kind: str) -> bytes:
            if len(value) < _SMALLEST:
                return value
            name = digest(value)
            if name not in self._offsets:
                entry = _shortest(name, value, {"initial": list(self._starts), "final": own}.get(kind, []))
                self._append(entry)
                if kind == "initial" and entry.value:
                    self._starts.append((name, value))
            if kind == "initial":
                own.append((name, value))
            return b'{%b:"%b"}' % (_TAG, name.encode())

        try:
            return _with_values(line, store)
        except ValueError, RecursionError:  # A shard's damaged line is reported by whoever reads it.
            return line

    def unpacked(self, line: bytes) -> bytes:
        def fetch(value: bytes, kind: str) -> bytes:
            return self._whole(found[1].decode()) if (found := _REFERENCE.fullmatch(value)) else value

        return _with_values(line, fetch) if _TAG in line else line

    def _read(self, name: str) -> bytes:
        if name not in self._offsets:
            self._index()
        try:
            with disk_errors("read", self._path), self._path.open("rb") as file:
                file.seek(self._offsets[name])
                entry = _parse_value(file.readline().removeprefix(BOM_UTF8))
            return edited(self._whole(entry.base), [bytes(entry.edits)]) if entry.edits else bytes(entry.value)
        except (KeyError, ValueError, RecursionError) as error:
            problem = "lacks" if isinstance(error, KeyError) else f"has damaged ({error})"
            raise SandboxError(f"{shown(self._path)} {problem} the value {name}. Run the suite again.") from None

    def _index(self) -> None:
        if not self._path.exists():
            return
        with disk_errors("read", self._path), self._path.open("rb") as file:
            file.seek(self._size)
            for line in file:
                try:
                    self._offsets.setdefault(_parse_value(line.removeprefix(BOM_UTF8)).name, self._size)
                except ValueError, RecursionError:
                    if not line.endswith(b"\n"):
                        break  # A crash cut it short, so no trial refers to it.
                self._size += len(line)

    def _append(self, entry: _Value) -> None:
        with disk_errors("write", self._path), self._path.open("a+b") as file:
            if not self._is_appending:
                file.truncate(self._size)
                if file.seek(max(0, self._size - 1)) and file.read(1) != b"\n":
                    self._size += file.write(b"\n")
            self._is_appending = False  # If this write fails, the next starts by clearing away what it left.
            written = file.write(to_json(entry) + b"\n")
        self._offsets[entry.name], self._size, self._is_appending = self._size, self._size + written, True


def _shortest(name: str, value: bytes, bases: list[tuple[str, bytes]]) -> _Value:
    found = [(len(edits), base, edits) for base, text in bases if (edits := edits_between(text, value))]
    if not found:
        return _Value(name, Raw(value))
    _, base, edits = min(found)
    return _Value(name, base=base, edits=Raw(edits))


def _with_values(line: bytes, change: _Change) -> bytes:
    def changed(holder: Raw, kind: str) -> Raw:
        return Raw(to_json({key: Raw(change(bytes(value), kind)) for key, value in _fields(holder).items()}))

    trial = _fields(line)
    for kind in ("initial", "final"):
        if kind in trial:
            trial[kind] = changed(trial[kind], kind)
    if "transcript" in trial:
        events = list(map(_fields, _items(trial["transcript"])))
        for event in events:
            if len(event.get("answer", NOTHING)) > len("null"):
                event["answer"] = changed(event["answer"], "answer")
        trial["transcript"] = Raw(to_json(events))
    return to_json(trial) + b"\n"
