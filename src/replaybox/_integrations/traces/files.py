"""Recognise each file by its content, and gather the traces of all. Spans wait on disk until their trace is whole."""

import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import msgspec
lazy import yaml

from replaybox._errors import Problem, SandboxError
from replaybox._files import digest, disk_errors, shown
from replaybox._integrations.traces.assembly import Assembly
from replaybox._integrations.traces.conversation import Conversation, is_message, messages_in
from replaybox._integrations.traces.json_stream import END_OF_LIST, LARGEST_RECORD, JsonStream
from replaybox._integrations.traces.model import Span, Trace
from replaybox._integrations.traces.spans import spans_in
lazy from replaybox._integrations.traces.vcr_cassettes import read_cassette

_UNKNOWN = (
    "this is not a trace that `sandbox import` knows. "
    "It reads OTLP JSON, Langfuse exports, lists of OpenAI or Anthropic messages, and vcrpy cassettes"
)
_VCR = re.compile(r"""^(interactions:|\s*\{\s*("version":\s*\d+,\s*)?"interactions"\s*:)""", re.MULTILINE)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_SCHEMA = """
    create table traces (id text primary key, kind text, file text);
    create table parts (trace text, id text, content text, primary key (trace, id));
"""


class Traces:
    """The traces in some files, in the order in which they first appear."""

    def __init__(self, live_hosts: tuple[str, ...]) -> None:
        self._live_hosts = live_hosts
        self._store = sqlite3.connect("")  # This is a file that has no name, and that goes when it is closed.
        self._store.executescript(_SCHEMA)

    def close(self) -> None:
        self._store.close()

    def read(self, path: Path, on_read: Callable[[int], None]) -> None:
        """`on_read` is told how many of the file's bytes have been read."""
        try:
            with disk_errors("read", path), path.open(encoding="utf-8-sig") as file:
                start = file.read(1 << 16)
                file.seek(0)
                is_json = start.lstrip()[:1] in ("{", "[")
                if _VCR.match(start) if is_json else _VCR.search(start):
                    self._add(self._cassette(path).id, "vcr", path, "", None)
                elif not start.strip():
                    raise Problem(1, "the file is empty")
                elif not is_json:
                    raise Problem(1, _UNKNOWN)
                elif not self._read_json(path, file, on_read):
                    raise Problem(1, "it holds no trace")
        except Problem as problem:
            raise SandboxError(f"{shown(path)} line {problem.line}: {problem}.") from None
        except UnicodeDecodeError:
            raise SandboxError(f"{shown(path)} is not UTF-8 text. Unpack it, or export it as JSON in UTF-8.") from None

    def ids(self) -> Iterator[str]:
        return (id for (id,) in self._store.execute("select id from traces order by rowid"))

    def get(self, id: str) -> Trace:
        kind, file = self._store.execute("select kind, file from traces where id = ?", [id]).fetchone()
        path = Path(json.loads(file))
        if kind == "vcr":
            return self._cassette(path)
        rows = self._store.execute("select content from parts where trace = ? order by rowid", [id])
        parts = [json.loads(content) for (content,) in rows]
        try:
            if kind == "spans":
                return Assembly([Span(*each) for each in parts]).trace(id, path.name)
            (conversation := Conversation()).read(parts)
        except _MALFORMED as error:
            raise SandboxError(f"{shown(path)}, trace {id}: it is damaged ({_problem(error)}).") from None
        prompt, later = next(iter(conversation.prompts), None), conversation.prompts[1:]
        return Trace(id, path.name, prompt, None, [each.traced() for each in conversation.calls], [], len(later))

    def _read_json(self, path: Path, file: TextIO, on_read: Callable[[int], None]) -> int:
        """Returns how many records it found."""
        count, messages = 0, list[Any]()
        for line, record in JsonStream(file).records():
            if is_message(record):
                messages.append(record)
                continue
            count += self._add_conversation(path, messages)
            messages = []
            if record is not END_OF_LIST:
                count += 1
                try:
                    self._add_record(path, record, line)
                except _MALFORMED as error:
                    raise Problem(line, f"the record that starts here is damaged ({_problem(error)})") from None
                on_read(file.buffer.tell())
        return count + self._add_conversation(path, messages)

    def _add_record(self, path: Path, record: Any, line: int) -> None:
        if isinstance(record, dict) and (spans := spans_in(record)) is not None:
            for span in spans:
                self._add(span.trace, "spans", path, span.id, msgspec.structs.astuple(span))
        elif isinstance(record, dict) and any(isinstance(record.get(name), list) for name in ("messages", "input")):
            if not self._add_conversation(path, list(messages_in(record))):
                raise Problem(line, "this list holds no messages")
        # OTLP leaves out a list that is empty.
        elif not (isinstance(record, dict) and record and record.keys() <= {"resource", "scope", "schemaUrl"}):
            raise Problem(line, _UNKNOWN)

    def _add_conversation(self, path: Path, messages: list[Any]) -> bool:
        if messages:
            self._add(f"messages-{digest(json.dumps(messages, sort_keys=True))}", "messages", path, "", messages)
        return bool(messages)

    def _add(self, trace: str, kind: str, path: Path, id: str, content: Any) -> None:
        """A span that was exported twice counts once."""
        self._store.execute("insert or ignore into traces values (?, ?, ?)", [trace, kind, json.dumps(str(path))])
        self._store.execute("insert or replace into parts values (?, ?, ?)", [trace, id, json.dumps(content)])

    def _cassette(self, path: Path) -> Trace:
        with disk_errors("read", path):
            if path.stat().st_size > LARGEST_RECORD:
                raise Problem(1, f"a vcrpy cassette may be at most {LARGEST_RECORD // 1_000_000} MB")
            text = path.read_text(encoding="utf-8-sig")
        try:
            return read_cassette(path, text, self._live_hosts)
        except (yaml.YAMLError, *_MALFORMED) as error:
            mark = getattr(error.__cause__ or error, "problem_mark", None)
            line = mark.line + 1 if mark else getattr(error, "lineno", 1)
            raise Problem(line, f"this vcrpy cassette is damaged ({_problem(error)})") from None


def _problem(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(getattr(error, "problem", None) or error)[:200]
