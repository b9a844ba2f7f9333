"""Take back the verdict of a stored trial, from the point at which the backend disagreed with it."""

from msgspec.structs import replace

from replaybox._data.outcome import StoredState
from replaybox._data.transcript import Call
from replaybox._runs.records import TrialRecord


def refute(record: TrialRecord, detail: str, *, answered: int, exchanges: int, keeps_next_call: bool) -> TrialRecord:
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
    return refute(record, twin.detail, answered=answered, exchanges=exchanges, keeps_next_call=is_at_call)
