"""What is stored of a trial: one line of a run's `trials.jsonl`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal

import msgspec

from replaybox._cassette.lines import Moment, from_json, storable_text, to_json
from replaybox._copies.postgres.tables import SeedRows
from replaybox._data.outcome import Outcome, ReferenceCalls, StoredState
from replaybox._data.settings import Settings
from replaybox._data.task import Task
from replaybox._data.transcript import Call, Event
from replaybox._redaction.secrets import Secrets
from replaybox._scores.usage import Usage, total_cost
from replaybox._values import Json, decode

Verdict = Literal["passed", "failed", "unresolved"]
type TrialId = tuple[str, int]
Cause = Literal["", "grader", "agent-error", "timeout", "max-calls", "miss", "stale", "drift", "outage", "grader-error"]


class Grade(msgspec.Struct, omit_defaults=True, gc=False):
    """What one grader said of one trial."""

    grader: str
    """Its name, made unique within the task."""
    passed: bool | None
    """None if it could not say."""
    reason: str = ""
    cause: Cause = ""
    """Why it could not say: `grader-error`, or `miss` if it read state that was never recorded."""

    def __post_init__(self) -> None:
        self.grader, self.reason = storable_text(self.grader), storable_text(self.reason)


class TrialSummary(msgspec.Struct, omit_defaults=True, gc=False):
    """The part of a record that scoring needs. Reading only this skips over the transcript."""

    task: str
    index: Annotated[int, msgspec.Meta(ge=0)]
    verdict: Verdict
    cause: Cause = ""
    reason: str = ""
    """One line."""
    stopped_by: Cause = ""
    """The miss, drift or outage that ended a trial which a guard then failed."""
    advice: str = ""
    missed: str = ""
    """The tool whose call had no answer."""
    private_copy: str = ""
    """The edit that would give that tool a private copy to work on, if one seems to fit."""
    recordable: bool = False
    """Whether `--resume --record` would get past the miss."""
    refuted: bool = False
    """Whether the backend has contradicted it, so that only the backend can finish it."""
    simulated: bool = False
    """Whether a simulator gave an answer or a state."""
    simulated_unchecked: bool = False
    """Whether that of a `never_run` tool did."""
    variant: int = 0
    """Counts from 1 in a run that has several."""
    calls_spared: int = 0
    """How many matching calls its fault lets pass."""
    struck: bool = False
    """Whether the fault struck."""
    model: str | None = None
    instructions: str = ""
    """A digest of the system prompt."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """What the agent's models cost, in US dollars. None if it asked none, or one that is `unpriced`."""
    unpriced: tuple[str, ...] = ()
    judge_cost: float | None = None
    """The same for the graders' models."""
    judge_unpriced: tuple[str, ...] = ()
    new_calls: int = 0
    reused_calls: int = 0
    seconds: float = 0


def usage_of(trials: Sequence[TrialSummary]) -> Usage:
    def agents(trial: TrialSummary) -> tuple[float | None, tuple[str, ...]]:
        predates_prices = trial.cost is None and not trial.unpriced and (trial.input_tokens or trial.output_tokens)
        return (None, (trial.model or "an unnamed model",)) if predates_prices else (trial.cost, trial.unpriced)

    cost, unpriced = total_cost(map(agents, trials))
    judge_cost, judge_unpriced = total_cost((each.judge_cost, each.judge_unpriced) for each in trials)
    return Usage(
        trials=len(trials),
        seconds=round(sum(each.seconds for each in trials), 4),
        cost=cost,
        judge_cost=judge_cost,
        unpriced=unpriced,
        judge_unpriced=judge_unpriced,
    )


class TrialRecord(TrialSummary):
    """A whole stored trial."""

    detail: str = ""
    """The whole message behind `reason`, or the agent's traceback."""
    notices: list[str] = []
    """What recording did or found that the user should know of."""
    finished: bool = False
    """Whether the agent returned. If not, only guards judged it."""
    grades: list[Grade] = []
    output: Json = None
    clock: Moment | None = None
    transcript: list[Event] = []
    initial: StoredState = msgspec.field(default_factory=StoredState)
    final: StoredState = msgspec.field(default_factory=StoredState)
    exchanges: list[Json] = []
    """The model's requests and answers."""
    ignored: dict[str, tuple[str, ...]] = {}
    """The `ignore` option of each tool that was called and has one."""
    used: list[str] = []
    """The fingerprints of the cassette lines that answered."""
    added: list[str] = []
    """Those of them that it recorded, and could not have done without."""

    @property
    def calls(self) -> list[Call]:
        return [event for event in self.transcript if isinstance(event, Call)]

    def outcome(
        self,
        task: Task,
        settings: Settings | None = None,
        run_reference: Callable[[ReferenceCalls], Outcome] | None = None,
        seed_rows: SeedRows | None = None,
    ) -> Outcome:
        output = decode(self.output, lenient=True)
        states = self.initial.restore(), self.final.restore(seed_rows)
        return Outcome(task, output, self.transcript, *states, self.clock, run_reference, not self.finished, settings)

    def line(self, secrets: Secrets) -> bytes:
        """The record as it goes to disk."""
        self.reason, self.detail = storable_text(self.reason), storable_text(self.detail)
        text = to_json(self)
        if not secrets.are_clean(self._pieces()):
            # A task's id must survive even if it happens to look like a secret.
            text = to_json({**secrets.conceal(from_json(text)), "task": self.task})
        return text + b"\n"

    def _pieces(self) -> Iterator[bytes]:
        """All that came from outside, cut so that what trials have in common is checked for secrets only once."""
        said = [self.reason, self.advice, self.missed, self.detail, self.notices]
        yield to_json([*said, self.model, self.unpriced, self.judge_unpriced, self.grades, self.output, self.exchanges])
        yield to_json([[each.tool, each.encoded_args] if isinstance(each, Call) else each for each in self.transcript])
        yield from (to_json(each.answer) for each in self.transcript if isinstance(each, Call))
        yield from (to_json(each.effect) for each in self.transcript if isinstance(each, Call) and each.effect)
        yield from map(to_json, (self.initial, self.final))


parse_summary = msgspec.json.Decoder(TrialSummary).decode
parse_record = msgspec.json.Decoder(TrialRecord).decode
