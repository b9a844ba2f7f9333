"""Give a trial that other trials kept from the backend a second attempt, to be played when they have ended."""

from collections.abc import Sequence

from replaybox._running.attempt import Job
from replaybox._running.variants import Conditions, position_of
from replaybox._runs.records import parse_record
from replaybox._runs.store import PlannedVariant
from replaybox._trial.backend.hold import BEHIND_OTHERS, CROWDED_OUT


def second_attempt(line: bytes, variants: Sequence[PlannedVariant]) -> Job | None:
    """For an unresolved trial's line. What the model has said is played back, so it is not asked twice."""
    record = parse_record(line)
    # Playing the model back takes no time, and would hand a trial that timed out more of it than the others had.
    if CROWDED_OUT.message in record.detail or (BEHIND_OTHERS in record.detail and not record.exchanges):
        variant = variants[position_of(record, variants)]
        conditions = Conditions(record.variant, variant.params, variant.fault, record.calls_spared)
        return Job(record.task, record.index, line if record.exchanges else None, conditions)
    return None
