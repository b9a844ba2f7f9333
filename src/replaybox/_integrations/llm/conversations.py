"""Keep two trials from adding to one conversation on a provider's server, where each would see the other's turns."""

from weakref import WeakKeyDictionary

from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._trial.running_trial import RunningTrial, TrialLocal
from replaybox._trial.task_context import TaskContext

_users: WeakKeyDictionary[TaskContext, dict[str, int]] = WeakKeyDictionary()
"""For each task of a run, the index of the trial that first used each conversation."""
_OWN = TrialLocal[set[str]](lambda trial: set())


def refuse_shared(trial: RunningTrial, conversation: str) -> None:
    """Call it before a live request adds to this conversation."""
    if conversation in (own := _OWN.of(trial)):
        return
    first_user = _users.setdefault(trial.task_context, {}).setdefault(conversation, trial.view.index)
    if not any(conversation in str(each.get("answer")) for each in MODEL_TRAFFIC.of(trial).exchanges):
        problem = f"The model's conversation {conversation!r} is kept on its server, and"
        if tool := _replayed_source(trial, conversation):
            fix = "Open it outside any recorded tool, or give that tool always_run=True."
            trial.fail(SandboxError(f"{problem} its id comes from {tool}, whose answer all trials share. {fix}"))
        if first_user != trial.view.index:
            fix = "Open a conversation in each trial, or derive its id from trial.seed."
            trial.fail(SandboxError(f"{problem} trial {first_user} has used it too, so they would mix. {fix}"))
    own.add(conversation)


def _replayed_source(trial: RunningTrial, conversation: str) -> str | None:
    if trial.mode == "live":
        return None
    calls = (each for each in list(trial.transcript) if isinstance(each, Call) and each.source in ("cassette", "live"))
    quoted = f'"{conversation}"'.encode()
    return next((call.tool for call in calls if call.answer and quoted in bytes(call.answer.result)), None)
