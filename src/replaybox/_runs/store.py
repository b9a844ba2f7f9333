"""A run on disk: `run.json` says what was asked, and `trials.jsonl` gains a line as each trial ends.

A run of several variants holds no trials itself. Each variant is a run of its own, in a folder inside it.
"""

import codecs
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from replaybox._data.settings import Mode
from replaybox._data.task import Kind
from replaybox._errors import SandboxError
from replaybox._files import digest, disk_errors, replace_file, shown
from replaybox._runs.records import TrialRecord, TrialSummary, parse_record, parse_summary, usage_of
from replaybox._runs.values import RunValues
from replaybox._scores.gate import check_baseline, check_minimum
from replaybox._scores.metrics import Tally
from replaybox._scores.result import WORST_FIRST, Result, VariantResult
from replaybox._scores.scoring import score
from replaybox._scores.variants import as_variant, combine, conditions, counterparts, require_a_strike
from replaybox._validation import Timestamp, invalid, suggestion

FORMAT_VERSION = 2
INFO, TRIALS, RESULT, DRAFTS = "run.json", "trials.jsonl", "result.json", "fresh"
VALUES = "values.jsonl"
VARIANT = "variant-"


class PlannedTask(BaseModel):
    """A task as `run.json` lists it."""

    id: str
    kind: Kind
    tags: tuple[str, ...] = ()
    world: str | None = None
    prompt: str = ""
    trials: Annotated[int, Field(ge=1, le=10_000_000)]


class PlannedVariant(BaseModel):
    """One set of conditions that the suite is run under."""

    name: str = ""
    params: dict[str, Any] = {}
    fault: str | None = None


class RunInfo(BaseModel):
    """The content of `run.json`: what was asked for, and what produced the run."""

    model_config = ConfigDict(frozen=True)

    replaybox: Literal[1, 2] = 2
    suite: str
    source: str
    """The suite argument: a module, or a file's path, relative to the project root if it is under it."""
    cassettes: str | None = None
    """`--cassettes`, written likewise."""
    mode: Mode
    fresh: bool = False
    simulators: bool = True
    k: int
    min_pass_k: float | None = None
    label: str | None = None
    started: Timestamp
    provenance: dict[str, str] = {}
    variants: tuple[PlannedVariant, ...] | None = None
    """Only if there are several."""
    params: dict[str, Any] | None = None
    fault: str | None = None
    variant: int | None = None
    """For one variant of a run: its number, counting from 1."""
    variant_name: str | None = None
    shard: tuple[int, int] | None = None
    whole: tuple[PlannedTask, ...] = ()
    """For a shard: the tasks of all the shards, without their prompts."""
    tasks: tuple[PlannedTask, ...]

    @property
    def parts(self) -> list[RunInfo]:
        """The info of each variant; with only one, this."""
        return [
            self.model_copy(
                update={"variants": None, "variant": number, "variant_name": each.name}
                | {"params": each.params, "fault": each.fault}
            )
            for number, each in enumerate(self.variants or (), 1)
        ] or [self]

    def check_gates(self, baseline: Result | None) -> None:
        """Raise if the run could not be judged as asked, before any of it is made."""
        if self.shard and (baseline or self.min_pass_k is not None):
            flag = "--baseline" if baseline else "--min-pass-k"
            raise SandboxError(f"{flag} judges the whole suite, and a shard is part of it. Pass it to `sandbox merge`.")
        if self.min_pass_k is not None:
            check_minimum(self.min_pass_k)
        variants = [conditions(each.params, each.fault) for each in self.parts]
        for old in counterparts(baseline, variants) if baseline else ():
            check_baseline(old, self.suite, [task.id for task in self.tasks], self.k)


class _Located(NamedTuple):
    """A trial's summary, and the offset and number of its line in `trials.jsonl`."""

    summary: TrialSummary
    offset: int
    number: int


class Run:
    """A run's folder. Only the trials' summaries are kept in memory."""

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self.folder = folder
        self.info = info
        self._located: dict[str, dict[int, _Located]] | None = None
        self._whole_bytes = 0
        self._values = RunValues(folder / VALUES)

    @cached_property
    def parts(self) -> list[Run]:
        """The run of each variant; with only one, this run."""
        if not self.info.variants:
            return [self]
        parts = [Run(self.folder / f"{VARIANT}{info.variant}", info) for info in self.info.parts]
        for part in parts:
            part.whole = self
        return parts

    @cached_property
    def whole(self) -> Run:
        """The run that this is a variant of, or else this run."""
        if self.folder.name == f"{VARIANT}{self.info.variant}" and (self.folder.parent / INFO).exists():
            outer = Run.open(self.folder.parent)
            if outer.info.variants and outer.info.started == self.info.started:
                return outer
        return self

    def part_to_show(self, task: str, index: int) -> Run:
        """The first variant in which a trial failed; or else was unresolved; or else passed."""
        order = (*WORST_FIRST, None)

        def verdict(part: Run) -> str | None:
            return next((each.verdict for each in part.summaries(task) if each.index == index), None)

        return min(self.parts, key=lambda part: order.index(verdict(part)))

    @classmethod
    def create(cls, folder: Path, info: RunInfo) -> Run:
        """Start a run. One that is already in the folder moves to `earlier/` inside it."""
        with disk_errors("write the run to", folder):
            folder.mkdir(parents=True, exist_ok=True)
            old = [folder / name for name in (INFO, TRIALS, VALUES, RESULT, DRAFTS) if (folder / name).exists()]
            if old := old + [path.parent for path in folder.glob(f"{VARIANT}*/{TRIALS}")]:
                aside = folder / "earlier" / str(old[0].stat().st_mtime_ns)
                aside.mkdir(parents=True)
                for path in old:
                    path.rename(aside / path.name)
            run = cls(folder, info)
            for part in run.parts:
                part.folder.mkdir(exist_ok=True)
                (part.folder / TRIALS).touch()
        run.save_info(info)
        return run

    @classmethod
    def open(cls, folder: Path) -> Run:
        path = folder / INFO
        with disk_errors("read the run", path):
            text = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        try:
            return cls(folder, RunInfo.model_validate_json(text))
        except ValidationError as error:
            version = next((each["input"] for each in error.errors() if each["loc"] == ("replaybox",)), None)
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise SandboxError(f"{shown(path)} has format version {version}. Upgrade replaybox.") from None
            raise SandboxError(f"{invalid(f'{shown(path)} is damaged', error)} Run the suite again.") from None

    def save_info(self, info: RunInfo) -> None:
        self.info = info = info.model_copy(update={"replaybox": FORMAT_VERSION})
        if info.variants:
            for part, own in zip(self.parts, info.parts, strict=True):
                part.save_info(own)
        replace_file(self.folder / INFO, info.model_dump_json(exclude_none=True).encode() + b"\n")

    def replace_trials(self, lines: list[bytes]) -> None:
        """Leave nothing of the old ones. They are first written whole, so that the run is complete at every step."""
        replace_file(self.folder / TRIALS, b"".join(lines))
        with disk_errors("delete", self.folder / VALUES):
            (self.folder / VALUES).unlink(missing_ok=True)
        self._located, self._values = None, RunValues(self.folder / VALUES)
        if (packed := list(map(self._values.packed, lines))) != lines:
            replace_file(self.folder / TRIALS, b"".join(packed))

    @contextmanager
    def appending(self) -> Iterator[Callable[[bytes], None]]:
        """A function that stores a trial's line at once. A later line for the same trial replaces the earlier."""
        path = self.folder / TRIALS
        self._index()
        if self.info.replaybox < FORMAT_VERSION:
            self.save_info(self.info)
        with disk_errors("write", path):
            file = path.open("r+b", buffering=0)

        def add(line: bytes) -> None:
            line = self._values.packed(line)
            with disk_errors("write", path):
                while line:
                    line = line[file.write(line) :]

        with file:
            file.truncate(self._whole_bytes)
            if file.seek(max(0, self._whole_bytes - 1)) and file.read(1) != b"\n":
                add(b"\n")
            file.seek(0, os.SEEK_END)
            try:
                yield add
            finally:
                self._located = None

    def summaries(self, task: str | None = None) -> Iterator[TrialSummary]:
        """The finished trials, by variant, task and index."""
        return (located.summary for part in self.parts for located in part._in_order(task))

    def summary(self, task: str, index: int) -> TrialSummary:
        return self._locate(task, index).summary

    def lines(self, task: str | None = None) -> Iterator[bytes]:
        return (line for part in self.parts for _, line in part._read(part._in_order(task)))

    def trials(self, task: str | None = None) -> Iterator[TrialRecord]:
        """The finished trials in full, read one at a time."""
        return (part._parse(parse_record, *each) for part in self.parts for each in part._read(part._in_order(task)))

    def trial(self, task: str, index: int) -> TrialRecord:
        return self._parse(parse_record, *self._line(task, index))

    def line(self, task: str, index: int) -> bytes:
        return self._line(task, index)[1]

    def task(self, id: str) -> PlannedTask:
        for task in self.info.tasks:
            if task.id == id:
                return task
        raise SandboxError(f"The run has no task {id!r}. {suggestion(id, (task.id for task in self.info.tasks))}")

    def score(self, baseline: Result | None = None) -> Result:
        """Trials that never finished stay in n, as unresolved."""
        if self.info.variants:
            return combine([part._score_variant(baseline) for part in self.parts], str(self.folder))
        return self._score_variant(baseline) if self.info.variant else self._score(baseline)

    def _score_variant(self, baseline: Result | None) -> VariantResult:
        info = self.info
        struck = sum(each.struck for each in self.summaries()) if info.fault else None
        variant = as_variant(self._score(baseline), info.variant_name or "", info.params or {}, info.fault, struck)
        return variant if info.shard else require_a_strike(variant)

    def _score(self, baseline: Result | None) -> Result:
        info = self.info
        models = sorted({each.model for each in self.summaries() if each.model})
        provenance = info.provenance | ({"model": ", ".join(models)} if models else {})
        if instructions := sorted({each.instructions for each in self.summaries() if each.instructions}):
            provenance["prompt"] = f"{provenance.get('prompt', '')}+{digest(*instructions)}"
        provenance |= conditions(info.params, info.fault)
        tallies = [self._tally(task) for task in info.tasks]
        asked = info.model_dump(include={"k", "min_pass_k", "label"})
        result = score(
            info.suite, info.mode, tallies, baseline=baseline, run=self.folder, provenance=provenance, **asked
        )
        if info.shard is None:
            return result
        part = f"shard {info.shard[0]}/{info.shard[1]} holds only {len(info.tasks)} of {len(info.whole)} tasks"
        reason = f"{result.gate_reason} ({part}: `sandbox merge` judges the suite)"
        return result.model_copy(update={"gate_reason": reason})

    def conclude(self, baseline: Result | None) -> Result:
        """Score the run, and store the scores beside its trials."""
        result = self.score(baseline)
        replace_file(self.folder / RESULT, result_json(result))
        return result

    def _tally(self, task: PlannedTask) -> Tally:
        trials = list(self.summaries(task.id))
        failed = [each for each in trials if each.verdict == "failed"]
        unresolved = [each for each in trials if each.verdict == "unresolved"]
        passed = len(trials) - len(failed) - len(unresolved)
        reasons = Counter(each.reason for each in failed or unresolved)
        if not reasons and len(trials) < task.trials:
            reasons["not run"] = task.trials - len(trials)
        reason, count = reasons.most_common(1)[0] if reasons else ("", 0)
        failure, doubt = (group[0].index if group else None for group in (failed, unresolved))
        tally = Tally(task.id, task.kind, task.trials, passed, len(failed), task.tags, reason, count, failure, doubt)
        decided = [each for each in trials if each.verdict != "unresolved"]
        tally.simulated = sum(each.simulated for each in decided)
        tally.simulated_unchecked = sum(each.simulated_unchecked for each in decided)
        tally.usage = usage_of(trials)
        return tally

    def _line(self, task: str, index: int) -> tuple[int, bytes]:
        return next(self._read([self._locate(task, index)]))

    def _locate(self, task: str, index: int) -> _Located:
        located = self._index().get(task, {}).get(index)
        if located is None:
            planned = self.task(task).trials
            why = "It never finished: use --resume" if 0 <= index < planned else f"Its trials are 0 to {planned - 1}"
            raise SandboxError(f"The run has no trial {index} of {task}. {why}.")
        return located

    def _in_order(self, task: str | None) -> Iterator[_Located]:
        index = self._index()
        if task is not None and task not in index:
            self.task(task)
        for id in index if task is None else [task]:
            yield from (index[id][number] for number in sorted(index[id]))

    def _read(self, wanted: Iterable[_Located]) -> Iterator[tuple[int, bytes]]:
        with disk_errors("read", self.folder / TRIALS), (self.folder / TRIALS).open("rb") as file:
            for located in wanted:
                file.seek(located.offset)
                line = file.readline().rstrip() + b"\n"
                yield located.number, self._parse(self._values.unpacked, located.number, line)

    def _index(self) -> dict[str, dict[int, _Located]]:
        if self._located is not None:
            return self._located
        if self.info.variants:
            first = shown(self.parts[0].folder)
            raise SandboxError(f"This needs one variant, and the run has {len(self.parts)}. Pass one, such as {first}.")
        planned = {task.id: task.trials for task in self.info.tasks}
        index: dict[str, dict[int, _Located]] = {id: {} for id in planned}
        path = self.folder / TRIALS
        with disk_errors("read", path), path.open("rb") as file:
            offset = file.seek(len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0)
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    try:
                        summary = self._parse(parse_summary, number, line)
                    except SandboxError:
                        if line.endswith(b"\n") or b"\r" in line:
                            raise
                        break  # A crash cut the last line short, so that trial never finished.
                    if summary.index >= planned.get(summary.task, 0):
                        raise SandboxError(f"{shown(path)} line {number}: {INFO} lists no such trial. Delete the line.")
                    index[summary.task][summary.index] = _Located(summary, offset, number)
                offset += len(line)
        self._located, self._whole_bytes = index, offset
        return index

    def _parse[T](self, parse: Callable[[bytes], T], number: int, line: bytes) -> T:
        try:
            return parse(line)
        except (ValueError, RecursionError) as error:
            where = f"{shown(self.folder / TRIALS)} line {number}"
            raise SandboxError(f"{where} is damaged ({error}). Delete the line; --resume runs it again.") from None


def result_json(result: Result) -> bytes:
    return result.model_dump_json(indent=2).encode() + b"\n"
