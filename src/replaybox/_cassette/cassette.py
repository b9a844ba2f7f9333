"""A cassette in use: its file, and its index under the rules of today's tools. A task's trials share one."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from operator import attrgetter
from pathlib import Path

from msgspec import Raw
from msgspec.structs import replace

from replaybox._cassette.dropped_lines import next_edition
from replaybox._cassette.echoes.retelling import Echoes
from replaybox._cassette.file import CassetteFile, Numbered
from replaybox._cassette.imported import ImportedStart
from replaybox._cassette.index import Index
from replaybox._cassette.lines import FORMAT_VERSION, Header, Line, to_json
from replaybox._cassette.packing import snapshot_texts, whole_line
from replaybox._cassette.rules import Query, Rules
from replaybox._errors import SandboxError, how_to
from replaybox._files import read_if_present, shown
from replaybox._redaction.secrets import MARK, Secrets
from replaybox._values import Json
from replaybox._values.collector import collector_paused

_CurrentRules = Callable[[str, Rules | None], Rules | None]
"""From a tool's name and the rules that it was recorded under, to today's rules if they are known."""
_Reread = Callable[[str, dict[str, Json]], Query | None]
"""Reads a stored call whose tool depends on its arguments, as an HTTP request's does. None for any other."""


def create_cassette(path: Path, clock: datetime, recorded: datetime) -> None:
    """Start a cassette, unless another process just has."""
    file = CassetteFile(path)
    with file.lock:
        if not path.exists():
            file.rewrite(Header(FORMAT_VERSION, clock, recorded, finished=False), [])


def replace_cassette(path: Path, draft: Path) -> None:
    """Put a fresh recording in the place of a cassette, which may be missing or damaged."""
    old, new, earlier = CassetteFile(path), CassetteFile(draft), None
    lines = [line for _, line in new.read()]
    with old.lock:
        with suppress(SandboxError):
            earlier = old.read_header()
        old.rewrite(next_edition(new.header, earlier), lines)


def _always_writes(rules: Rules) -> bool:
    return not (rules.read_only or "read_only" in rules.computed)


class Cassette:
    """Keeps a file and its index in step, for the threads of one process."""

    index: Index
    echoes: Echoes

    def __init__(
        self, file: CassetteFile, current_rules: _CurrentRules, reread: _Reread, suite_rules: Rules, secrets: Secrets
    ) -> None:
        self.file = file
        self.in_use: dict[str, Rules] = {}
        """The rules of each tool that a trial has called."""
        self.recorded_rules: dict[str, Rules] = {}
        self.unusable: str | None = None
        """Why no answer here can be trusted under today's rules."""
        self._rules: dict[str, Rules] = {}
        self._current_rules = current_rules
        self._reread = reread
        self._suite_rules = suite_rules
        self.neighbours: Callable[[], Iterable[Cassette]] = tuple
        """The cassettes of the suite's other tasks."""
        self.witnesses: Callable[[bool], Iterable[Cassette]] = lambda only_sampled: self.neighbours()
        """The same for `echoes`, which asks often and may want only those with second samples."""
        self.on_change: Callable[[], None] = lambda: None
        self._secrets = secrets
        self._lines: Numbered = []
        self._mutex = threading.RLock()
        self._appended = False
        self._secrets_sought = 0
        self.imported_start = ImportedStart()
        self._retypers: dict[str, Callable[[Line], None]] = {}
        self._load()

    def use(self, tool: str, rules: Rules) -> None:
        """Key this tool's lines under the rules that it is being called with."""
        with self._mutex:
            earlier = self.in_use.get(tool, rules)
            if replace(earlier, source=rules.source, parameters=rules.parameters) != rules:
                raise SandboxError(f"Two tools are named {tool!r}, with different options. Give one a `name=`.")
            if self._rules.get(tool, rules) != rules:
                self._rules[tool] = rules
                self._build()
            self._rules[tool] = self.in_use[tool] = rules
            self.index.declare(rules)

    def retype(self, tool: str, retyper: Callable[[Line], None]) -> None:
        """Complete the lines that were imported before this tool was known. `retyper` may raise ValueError."""
        with self._mutex:
            if tool not in self._retypers:
                self._retypers[tool] = retyper
                if self._retype_lines():
                    self._build()

    def _retype_lines(self) -> bool:
        untyped = [pair for pair in self._lines if pair[1].traced is not None and pair[1].tool in self._retypers]
        for number, line in untyped:
            try:
                self._retypers[line.tool](line)
            except ValueError as error:
                raise SandboxError(
                    f"{shown(self.file.path)} line {number}: this call of {line.tool} was imported, and {error}. "
                    "Edit the line, or import the trace again with --suite, which leaves such calls out."
                ) from None
        return bool(untyped)

    def refresh(self) -> None:
        """Take in what other processes have recorded."""
        with self._mutex:
            if self.file.is_stale():
                self._load()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the file, up to date, against all other writers."""
        with self._mutex, self.file.lock:
            self.refresh()
            yield
        self.on_change()

    def append(self, lines: list[Line]) -> None:
        """Add lines, inside `writing`."""
        self._bring_up_to_date()
        stored = {tool: rules.stored() for tool, rules in self.in_use.items()}
        changed = {tool: rules for tool, rules in stored.items() if self.recorded_rules.get(tool) != rules}
        added = self.file.append([*(Line(tool=tool, options=rules) for tool, rules in changed.items()), *lines])
        self.recorded_rules.update(changed)
        self._appended = True
        self._lines += added
        self.index.add(added)

    def close(self, *, finished: bool) -> None:
        """Clear away the notes that recording left. The cassette is not used afterwards."""
        if finished:
            self.refresh()  # Other processes may have done the appending.
        is_unfinished = self.file.being_recorded or not self.file.header.finished
        if not (self._appended or (finished and is_unfinished) or self._holds_secrets(0)):
            return
        with self.writing():
            answered = self.index.steps
            kept = [line for line in self.lines() if not (line.started and line.id in answered)]
            self.rewrite(replace(self.file.header, finished=finished or self.file.header.finished), kept)

    def lines(self) -> list[Line]:
        """The lines that count, in the file's order."""
        return [line for number, line in self._lines if number not in self.index.left_out]

    def rewrite(self, header: Header, lines: list[Line], *, is_in_use: bool = False) -> None:
        """Replace the file, inside `writing`, and leave no known secret in it."""
        self.file.rewrite(header, _concealed(lines, self._secrets, with_arguments=not is_in_use))

    def _holds_secrets(self, since: int) -> bool:
        secrets = self._secrets
        return len(secrets.learned) > since and secrets.appear_in(read_if_present(self.file.path), since)

    def _bring_up_to_date(self) -> None:
        """Rewrite a file of an earlier format, or with what a merge left over or has just been named a secret."""
        since, self._secrets_sought = self._secrets_sought, len(self._secrets.learned)
        if self.index.left_out or self.file.header.replaybox < FORMAT_VERSION or self._holds_secrets(since):
            self.rewrite(self.file.header, [Line(recording=True), *self.lines()], is_in_use=True)
            self._load()

    @collector_paused()
    def _load(self) -> None:
        self._lines = self.file.read()
        if self._retypers:
            self._retype_lines()
        self.recorded_rules = {line.tool: line.options for _, line in self._lines if line.options is not None}
        if MARK.encode() in to_json([line.args for _, line in self._lines]):
            for _, line in self._lines:
                if line.args and MARK.encode() in to_json(line.args):
                    self._secrets.expect(line.args)
        self._build()

    def index_under(self, change: Callable[[Query], Query]) -> Index:
        """A new index, in which each call is read as `change` has it. This is how an option is tried out."""
        return self._indexed(lambda tool, args: change(self._read(tool, args)))

    def _indexed(self, read: Callable[[str, dict[str, Json]], Query]) -> Index:
        index = Index(self.file, read, [self._suite_rules, *map(self._rules_of, self.recorded_rules)])
        index.add(self._lines)
        return index

    def _build(self) -> None:
        declared = [(number, line.tool, line.options) for number, line in self._lines if line.options is not None]
        index = self._indexed(self._read)
        self.echoes = Echoes(index, lambda only_sampled: (each.echoes for each in self.witnesses(only_sampled)))
        former = [(index.former_read.number, index.former_read.query.tool)] if index.former_read else []
        former += [(n, tool) for n, tool, rules in declared if rules.read_only and _always_writes(self._rules_of(tool))]
        self.index, self.unusable = index, self._contradicted_match(index)
        if former:
            number, tool = former[0]
            self.unusable = (
                f"{shown(self.file.path)} line {number}: {tool} was recorded as read_only and is now a write, so "
                f"there is no telling which answers it changed. Record again with {how_to.get().record_again}."
            )

    def _contradicted_match(self, index: Index) -> str | None:
        """A `match` that is wrong about two recordings cannot be trusted with any other value."""
        for entry in filter(attrgetter("rival"), index.entries):
            rival, rules = entry.rival, entry.query.rules
            if rival and rules.functions and rival.line.after == entry.line.after:
                exact = replace(rules, functions=None)
                if Query("", entry.query.args, exact).identity != Query("", rival.query.args, exact).identity:
                    return (
                        f"{shown(self.file.path)} lines {entry.number} and {rival.number}: `match` takes these calls "
                        f"of {entry.query.tool} for one, but they have two answers. Make it keep apart their "
                        "arguments, or name in `volatile` what the backend generates."
                    )
        return None

    def _read(self, tool: str, args: dict[str, Json]) -> Query:
        return self._reread(tool, args) or Query(tool, args, self._rules.get(tool) or self._rules_of(tool))

    def _rules_of(self, tool: str) -> Rules:
        if (rules := self._rules.get(tool)) is None:
            recorded = self.recorded_rules.get(tool)
            rules = self._rules[tool] = self._current_rules(tool, recorded) or recorded or Rules()
        return rules


def _concealed(lines: list[Line], secrets: Secrets, *, with_arguments: bool) -> list[Line]:
    """The lines with placeholders for each known secret. Arguments make keys, so they must wait for trials to end."""
    if not (secrets.learned and secrets.appear_in(b"".join([to_json(lines), *snapshot_texts(lines)]))):
        return lines
    renamed: dict[str, str] = {}
    result = []
    for line in lines:
        new = line
        if secrets.might_hold(to_json(whole := whole_line(line))):
            new = replace(whole, **{part: Raw(to_json(secrets.conceal(data))) for part, data in line.data().items()})
            if with_arguments:
                new.args, new.ignored, new.stubs = secrets.conceal([line.args, line.ignored, line.stubs])
                if not line.sample_of:
                    renamed[line.name()] = new.name()
        if line.sample_of in renamed:
            new = replace(whole_line(new), sample_of=renamed[line.sample_of])
        result.append(new)
    return result
