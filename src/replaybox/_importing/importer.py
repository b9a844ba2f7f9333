"""One import from start to end. Nothing is written to the project until every file has been read."""

import io
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from replaybox._cassette.lines import storable_text
from replaybox._data.settings import parse_settings
from replaybox._errors import SandboxError
from replaybox._files import cassette_path, digest, disk_errors, read_if_present, replace_file, shown
from replaybox._importing import starter
from replaybox._importing.calls import ImportedCall, imported_calls
from replaybox._importing.cassettes import cassette_text, first_lost_write, untouched_header
from replaybox._importing.drafts import TaskFile, task_text
from replaybox._integrations.traces.files import Traces
from replaybox._integrations.traces.model import Trace
from replaybox._isolation.clock import real_now
from replaybox._redaction.secrets import Secrets
from replaybox._running.loading import load_suite
from replaybox._running.suite import Suite
from replaybox._tables import MAX_BYTES
from replaybox._task_files.loading import awaited_file
from replaybox._trial.known_tools import look_for_tools
from replaybox._validation import suggestion

type Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it is done, and how much there is."""

_MOST_NOTES = 20
_PLAIN_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


@dataclass
class Imported:
    """What an import did."""

    suite: Path | None
    """The file to run next, if it is in the folder."""
    cassettes: Path
    tasks: Counter[str] = field(default_factory=Counter)
    """How many were `new`, `updated`, `unchanged`, `edited` or `empty`."""
    calls: int = 0
    unknown_tools: set[str] = field(default_factory=set)
    gaps: int = 0
    """How many calls or prompts were left out."""
    notes: list[str] = field(default_factory=list)
    """The first few."""
    more_notes: int = 0
    wrote_starter: bool = False

    def note(self, text: str) -> None:
        if len(self.notes) < _MOST_NOTES:
            self.notes.append(text)
        else:
            self.more_notes += 1


class Importer:
    """Imports into one folder."""

    def __init__(self, folder: Path, suite: str | None, *, failed: bool) -> None:
        self._tasks_path, self._suite_path = folder / "tasks.yaml", folder / "suite.py"
        self._failed = failed
        # The suite that is named is loaded last, so that its tools are the ones that are found.
        own, _ = self._load(str(self._suite_path)) if self._suite_path.exists() else (None, False)
        named, reads_tasks = self._load(suite) if suite else (None, False)
        owner = named if reads_tasks else own
        self._starter = None if owner else starter.starter_text(folder, named)
        self._settings = known.settings if (known := named or own) else parse_settings({}, "sandbox import")
        look_for_tools(self._settings, known and known.agent)
        self._has_worlds = bool(owner and any(task.world for task in owner.tasks))
        cassettes = owner.cassette_folder() if owner else folder / "cassettes" / starter.NAME
        self._done = Imported(None if reads_tasks else self._suite_path, cassettes)

    def _load(self, argument: str) -> tuple[Suite, bool]:
        """The suite, and whether it reads the task file, which need not exist yet."""
        asked: list[Path] = []
        with awaited_file.set((self._tasks_path.resolve(), asked)):
            return load_suite(argument), bool(asked)

    def run(self, files: Sequence[Path], wanted: Sequence[str], progress: Progress) -> Imported:
        with ExitStack() as stack:
            traces = stack.enter_context(closing(Traces(self._settings.live_hosts)))
            # The files to write wait here. Like the traces, they are on disk, under no name.
            staged = stack.enter_context(closing(sqlite3.connect("")))
            staged.execute("create table staged (id text primary key, task text, cassette blob)")
            task_file = TaskFile(self._tasks_path)
            try:
                _read(traces, files, progress)
                total = sum(1 for _ in _chosen(traces, wanted))
                for number, id in enumerate(_chosen(traces, wanted), 1):
                    if row := self._convert(traces.get(id), task_file):
                        staged.execute("insert into staged values (?, ?, ?)", row)
                    progress("importing", number, total)
            except sqlite3.OperationalError as error:
                raise SandboxError(
                    f"Cannot use the temporary folder: {error}. Free some space, or set TMPDIR."
                ) from None
            if self._done.tasks.keys() <= {"empty"}:
                raise SandboxError(
                    "No trace has a user's message or a call of a tool, so there is nothing to import. Export spans "
                    "with OpenTelemetry GenAI or OpenInference attributes, and with their content."
                )
            self._write(staged, task_file)
        return self._done

    def _convert(self, trace: Trace, task_file: TaskFile) -> tuple[str, str, bytes | None] | None:
        """The task's id, its text if it is new, and its cassette if that is to be written."""
        done, id = self._done, _task_id(trace.id)
        if trace.prompt is None and not (trace.calls or trace.requests):
            done.tasks["empty"] += 1
            return None
        if id in task_file.others:
            done.tasks["edited"] += 1
            return None
        secrets = Secrets(self._settings.redact)
        secrets.conceal(trace.prompt)
        try:
            calls = imported_calls(trace, self._settings, secrets)
        except SandboxError as error:
            raise SandboxError(f"{trace.file}, trace {id}: {error}") from None
        prompt, file = secrets.conceal([storable_text(trace.prompt or ""), storable_text(trace.file)])
        task = task_text(id, prompt, trace.time, calls, failed=self._failed, own_world=self._has_worlds)
        old = read_if_present(cassette_path(done.cassettes, id))
        header, pinned = untouched_header(old), self._settings.clock
        clock = trace.time or (self._settings.aware(pinned) if pinned else header.clock if header else real_now())
        file = header.imported.file if header and header.imported else file
        cassette = cassette_text(calls, file, storable_text(trace.id), clock)
        is_written = not old or (header is not None and cassette != old.replace(b"\r\n", b"\n"))
        self._note(id, trace, calls, secrets)
        earlier = task_file.unedited.get(id)
        if earlier and earlier != task:
            task_file.replacements[earlier] = task
        done.tasks["new" if not earlier else "updated" if is_written or earlier != task else "unchanged"] += 1
        return id, "" if earlier else task, cassette if is_written else None

    def _note(self, id: str, trace: Trace, calls: list[ImportedCall], secrets: Secrets) -> None:
        done, lost = self._done, first_lost_write(calls)
        recorded = [call for call in calls if call.is_recorded]
        reached = next((at for at, call in enumerate(recorded) if call is lost), len(recorded))
        done.calls += sum(not call.gap for call in recorded[:reached])
        done.unknown_tools.update(call.name for call in calls if not (call.tool or call.mcp_rules))
        if trace.prompt is None:
            done.gaps += 1
            done.note(f"{id}: the user's message is absent or cut short. Write the task's prompt yourself.")
        if trace.later_prompts:
            done.note(f"{id}: the user spoke again, and only the first message is the prompt.")
        for call in (call for call in recorded if call.gap):
            done.gaps += 1
            rest = len(recorded) - reached - 1 if call is lost else 0
            after = f" It may have written, so the {rest} later call{'s are' if rest > 1 else ' is'} left out too."
            done.note(
                secrets.conceal(f"{id}, {call.place}: {call.name} is left out: {call.gap}.{after if rest else ''}")
            )

    def _write(self, staged: sqlite3.Connection, task_file: TaskFile) -> None:
        added = self._done.tasks["new"]
        tasks = io.BytesIO()
        tasks.write(task_file.start(has_additions=bool(added)).encode())
        for (task,) in staged.execute("select task from staged order by rowid"):
            if tasks.tell() <= MAX_BYTES:
                tasks.write(task.encode())
        if tasks.tell() > MAX_BYTES:
            raise SandboxError(
                f"{shown(self._tasks_path)} would be larger than the {MAX_BYTES // 1_000_000} MB that a task file may "
                "have. Pick traces with --trace, or import fewer files into each folder."
            )
        with ExitStack() as undo:
            rows = staged.execute("select id, cassette from staged where cassette is not null")
            created: list[str] = []
            undo.callback(_remove, created)
            for id, cassette in rows:
                _put(cassette_path(self._done.cassettes, id), cassette, created)
            if self._starter:
                _put(self._suite_path, self._starter.encode(), created)
                self._done.wrote_starter = True
            if added or task_file.replacements:
                # It is last, so that no task is ever without its cassette.
                replace_file(self._tasks_path, tasks.getvalue())
            undo.pop_all()


def _read(traces: Traces, files: Sequence[Path], progress: Progress) -> None:
    sizes = []
    for path in files:
        with disk_errors("read", path):
            sizes.append(path.stat().st_size)
    before, total = 0, sum(sizes)
    for path, size in zip(files, sizes, strict=True):
        traces.read(path, lambda read, before=before: progress("reading", before + read, total))  # type: ignore[misc]
        before += size


def _chosen(traces: Traces, wanted: Sequence[str]) -> Iterator[str]:
    """A trace is picked by its id or by its task's."""
    left = {name.lower() for name in wanted}
    for id in traces.ids():
        names = {id.lower(), _task_id(id)}
        if not wanted or any(name.lower() in names for name in wanted):
            left -= names
            yield id
    if left:
        raise SandboxError(f"The files hold no trace {min(left)!r}. {suggestion(min(left), traces.ids())}")


def _task_id(trace: str) -> str:
    if _PLAIN_ID.fullmatch(trace):
        return trace
    return f"{re.sub(r'[^a-z0-9_]+', '-', trace.lower()).strip('-')[:50] or 'trace'}-{digest(trace)[:8]}"


def _put(path: Path, content: bytes, created: list[str]) -> None:
    with disk_errors("write", path):
        new = [str(each) for each in (*reversed(path.parents), path) if not each.exists()]
    created += new
    replace_file(path, content, syncs=not new)  # Syncing each of thousands of new files would take minutes.


def _remove(created: list[str]) -> None:
    for path in map(Path, reversed(created)):
        with suppress(OSError):
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
