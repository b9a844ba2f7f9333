"""Decide whether a trial retraces its stored self on the backend, and take back what the backend does not bear out."""

from msgspec.structs import replace

from replaybox._data.outcome import StoredState
from replaybox._data.transcript import Call
from replaybox._runs.records import TrialRecord
from replaybox._trial.earlier import Difference, EarlierTrial
from replaybox._trial.task_context import TaskContext


def to_retrace(context: TaskContext, earlier: TrialRecord | None) -> EarlierTrial | None:
    """`confirm` retraces every trial. `--resume --record` does where the cassette alone cannot bring a trial back."""
    if earlier is None or context.mode != "record" or context.only_reads:
        return None
    # The model must be played back the very text that simulators gave, which the backend may lay out otherwise.
    if context.is_confirming or earlier.refuted or (earlier.simulated and not earlier.simulated_unchecked):
        calls = [call.effective for call in earlier.calls]
        return EarlierTrial(calls, earlier.initial.snapshot, earlier.final.snapshot, not context.is_confirming)
    return None


def refuted_at(earlier: TrialRecord, difference: Difference, again: TrialRecord, exchanges: int) -> TrialRecord:
    at = difference.call
    answered = sum(call.answer is not None for call in again.calls) if at is None else at
    record = _refute(
        earlier, difference.message, answered=answered, exchanges=exchanges, keeps_next_call=at is not None
    )
    return replace(record, new_calls=again.new_calls)


def confirmation(earlier: TrialRecord, again: TrialRecord, unchecked: str) -> TrialRecord:
    """For a trial in which no answer differed: refuted by its verdict, unresolved if unchecked, or else decided."""
    # A trial that a limit or a miss ended cannot end that way again, and no final state was graded.
    was_cut_short = not earlier.finished and earlier.cause != "agent-error"
    stop = again.stopped_by or again.cause
    if stop in ("drift", "outage", "miss", "stale") and (unchecked or not was_cut_short):
        unchecked = f"{stop}: {again.detail.partition('\n')[0]}"
    elif not (was_cut_short or unchecked):
        if again.verdict == "unresolved" or again.finished != earlier.finished:
            unchecked = f"played again, it ended otherwise: {again.reason or again.verdict}"
        elif again.verdict != earlier.verdict:
            why = f" ({again.reason})" if again.reason else ""
            message = f"the verdict differs: it {earlier.verdict}, and on the backend it {again.verdict}{why}"
            return refuted_at(earlier, Difference(message), again, len(earlier.exchanges))
    return replace(again, verdict="unresolved" if unchecked else earlier.verdict, reason=unchecked)


def _refute(record: TrialRecord, detail: str, *, answered: int, exchanges: int, keeps_next_call: bool) -> TrialRecord:
    """An unresolved trial that holds only the first calls and model exchanges, from which `--resume` continues."""
    places = [at for at, event in enumerate(record.transcript) if isinstance(event, Call)]
    transcript = record.transcript[: places[answered]] if answered < len(places) else record.transcript
    if keeps_next_call:
        transcript = [*transcript, replace(record.calls[answered], source="miss", answer=None, fault="", effect=None)]
    return replace(
        record,
        verdict="unresolved",
        cause="drift",
        reason=f"drift: {detail.partition('\n')[0]}",
        detail=detail,
        stopped_by="",
        advice="",
        refuted=True,
        finished=False,
        grades=[],
        output=None,
        transcript=transcript,
        exchanges=record.exchanges[:exchanges],
        final=StoredState(missing="the backend did not bear this trial out"),
    )


def refute_like(record: TrialRecord, twin: TrialRecord) -> TrialRecord:
    """For a trial that took the same steps as one that has been refuted."""
    is_at_call = bool(twin.calls) and twin.calls[-1].answer is None
    answered, exchanges = len(twin.calls) - is_at_call, len(twin.exchanges)
    return _refute(record, twin.detail, answered=answered, exchanges=exchanges, keeps_next_call=is_at_call)
