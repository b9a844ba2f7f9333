"""Read a cassette's file and add to it, safely beside other processes and across crashes.

Recording only appends. What the lines mean is in `index`.
"""

import codecs
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from io import BytesIO, FileIO
from pathlib import Path

import msgspec
from msgspec.structs import replace

from replaybox._cassette.dropped_lines import Revisions, combined, current
from replaybox._cassette.lines import FORMAT_VERSION, Header, Line, from_json, to_json
from replaybox._cassette.packing import Packer, Unpacker
from replaybox._cassette.project_paths import MARK, paths_under
from replaybox._errors import SandboxError, how_to
from replaybox._files import BriefLock, disk_errors, lock_path, replace_file, shown

_parse_line = msgspec.json.Decoder(Line).decode
_CONFLICT_MARKERS = (b"<<<<<<<", b"=======", b">>>>>>>", b"|||||||")
_MALFORMED = (ValueError, RecursionError)
_RECORDING = to_json(Line(recording=True)) + b"\n"

Numbered = list[tuple[int, Line]]


class CassetteFile:
    """A cassette on disk, and how much of it this process has read."""

    header: Header
    _revisions: Revisions
    _packer: Callable[[], Packer]

    def __init__(self, path: Path, root: Path | None = None) -> None:
        """With no `root`, paths under the project's stay as they are stored."""
        self._paths = root and paths_under(root)
        self.path = path
        self._name = os.fspath(path)  # Recording opens it for every call, and pathlib is slow.
        self.size = 0
        """Bytes, up to the end of the last whole line."""
        self.being_recorded = False
        self._count = 0
        self._stamp: tuple[int, int, int] | None = None
        self._ends_in_newline = True

    @cached_property
    def lock(self) -> BriefLock:
        """Held for every change to the file. It is not reentrant, and threads must not share it."""
        return BriefLock(lock_path(self.path, "cassette"))

    def damaged(self, number: int, problem: str, fix: str = "Mend or delete that line") -> SandboxError:
        return SandboxError(
            f"{shown(self.path)} line {number}: {problem}. {fix}, restore the file from git, "
            f"or record again with {how_to.get().record_again}."
        )

    def is_stale(self) -> bool:
        """Whether someone else has changed the file since it was read here."""
        with disk_errors("read", self.path):
            return _stamp(os.stat(self._name)) != self._stamp  # noqa: PTH116

    def read_header(self) -> Header:
        with disk_errors("read", self.path), self.path.open("rb") as file:
            texts = (text.removeprefix(codecs.BOM_UTF8) for text in file)
            return self._parse_header(*next((pair for pair in enumerate(texts, 1) if pair[1].strip()), (1, b"")))

    def read(self) -> Numbered:
        with disk_errors("read", self.path), self.path.open("rb") as file:
            self._stamp = _stamp(os.fstat(file.fileno()))
            content = file.read()
        # This finds the ends of lines many times faster than `split` does.
        texts = BytesIO(content.removeprefix(codecs.BOM_UTF8)).readlines()
        if not texts or texts[-1].endswith(b"\n"):
            texts.append(b"")
        first = next((number for number, text in enumerate(texts, 1) if text.strip()), 1)
        headers = [self._parse_header(first, texts[first - 1])]
        headers += filter(None, [_header_in(text) for text in texts[first:] if text.startswith(b'{"replaybox"')])
        headers = current(headers)
        self.header, editions = combined(headers), {each.edition for each in headers}
        self._revisions = Revisions(self.header)
        self.size, self._count = len(content), len(texts) - (not texts[-1])
        self._ends_in_newline = not texts[-1]
        self.being_recorded = False
        lines, paths = [], self._paths if MARK[:1] in content and MARK in content else None
        unpacker, is_ascii, has_dropped = Unpacker(self.damaged), content.isascii(), bool(self.header.dropped)
        for number, text in enumerate(texts[first:], first + 1):
            try:
                line = _parse_line(paths.local(text) if paths else text)
                if not is_ascii:
                    text.decode()  # Answers are parsed only when served, which is too late to find bad bytes.
            except _MALFORMED as error:
                if self.being_recorded and number == len(texts) and text:
                    self.size, self._count, self._ends_in_newline = len(content) - len(text), number - 1, True
                elif text.strip() and not self._is_twin_header(text, editions):
                    raise self._explain(number, text, error) from None
                continue
            if line.recording:
                self.being_recorded = True
            elif problem := line.problem():
                raise self.damaged(number, problem)
            elif (line.state or line.value) and (line := unpacker.take(number, line)) is None:  # type: ignore[assignment]
                continue
            elif line.edition in editions and (not has_dropped or line.revision >= self._revisions.required(line)):
                lines.append((number, line))
        lines = unpacker.with_answers(lines)
        self._packer = cache(partial(Packer, unpacker.values, (line for _, line in lines[:])))
        return lines

    def append(self, lines: list[Line]) -> Numbered:
        """Add to a file that is locked and not stale."""
        packer, count, added = self._packer(), self._count + (not self.being_recorded), []
        content = (b"" if self._ends_in_newline else b"\n") + (b"" if self.being_recorded else _RECORDING)
        stamp, self._stamp = self._stamp, None  # If this fails, the packer counts on lines that the file lacks.
        for line in lines:
            kept, text = packer.pack(self._revisions.stamp(line))
            content += self._portable(text)
            count += text.count(b"\n")
            added.append((count, kept))
        with disk_errors("write", self.path), FileIO(self._name, "a") as file:
            if stamp is None or stamp[1] != self.size:
                file.truncate(self.size)
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(self.size)
                raise
            self._stamp = _stamp(os.fstat(file.fileno()))
        self.size = self._stamp[1]
        self.being_recorded = self._ends_in_newline = True
        self._count = count
        return added

    def rewrite(self, header: Header, lines: list[Line]) -> None:
        """Replace the file, which must be locked. It has to be read again before further use."""
        packer = Packer()
        packer.expect(lines)
        text = b"".join([packer.pack(line)[1] for line in map(Revisions(header).stamp, lines)])
        replace_file(self.path, to_json(replace(header, replaybox=FORMAT_VERSION)) + b"\n" + self._portable(text))
        self._stamp = None

    def _portable(self, text: bytes) -> bytes:
        return self._paths.portable(text) if self._paths else text

    def _parse_header(self, number: int, text: bytes) -> Header:
        try:
            data = from_json(text)
            version = data.get("replaybox") if isinstance(data, dict) else None
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise SandboxError(
                    f"{shown(self.path)} line {number}: this cassette has format version {version}, and this "
                    f"replaybox reads up to {FORMAT_VERSION}. Upgrade replaybox."
                )
            return msgspec.convert(data, Header)
        except _MALFORMED as error:
            if text.startswith(_CONFLICT_MARKERS):
                raise self._explain(number, text, error) from None
            problem = f"this is not a cassette's header in UTF-8 ({error})" if text.strip() else "the file is empty"
            raise self.damaged(number, problem, "Check the path") from None

    def _is_twin_header(self, text: bytes, editions: set[str]) -> bool:
        """Two git branches may each have begun the cassette. At one clock, their calls are of one world."""
        if (twin := _header_in(text)) is None:
            return False
        is_replaced = twin.edition not in editions
        return is_replaced or (twin.replaybox <= FORMAT_VERSION and twin.clock == self.header.clock)

    def _explain(self, number: int, text: bytes, error: Exception) -> SandboxError:
        if text.startswith(_CONFLICT_MARKERS):
            return self.damaged(number, "a git conflict marker", "Delete the markers and keep both sides")
        if text.startswith(b'{"replaybox"'):
            problem = "a second header: two branches each began this cassette, at different clocks"
            return self.damaged(number, problem, "Take the whole file from one of them")
        return self.damaged(number, f"this line is damaged ({error})")


def _header_in(text: bytes) -> Header | None:
    with suppress(*_MALFORMED):
        return msgspec.json.decode(text, type=Header)
    return None


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
