"""Keep two trials from adding to one conversation on a provider's server, where each would see the other's turns."""

import re
from pathlib import Path

from replaybox._data.transcript import Call
from replaybox._errors import SandboxError
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._trial.running_trial import RunningTrial, TrialLocal

_users: dict[tuple[Path, str], str] = {}
"""The trial that first used each conversation. Its id counts within a suite's cassettes, or within a Sandbox's one."""
_OWN = TrialLocal[set[str]](lambda trial: set())


def refuse_shared(trial: RunningTrial, conversation: str) -> None:
    """Call it before a live request adds to this conversation."""
    if conversation in (own := _OWN.of(trial)):
        return
    context, index = trial.task_context, trial.view.index
    key = (context.path.parent if context.is_in_suite else context.path).absolute(), conversation
    first_user = _users.setdefault(key, user := f"trial {index} of {context.task.id}")
    if not _was_opened_by(trial, conversation):
        problem = f"The model's conversation {conversation!r} is kept on its server, and"
        if tool := _replayed_source(trial, conversation):
            fix = "Open it outside any recorded tool, or give that tool always_run=True."
            trial.fail(SandboxError(f"{problem} its id comes from {tool}, whose answer all trials share. {fix}"))
        if first_user != user:
            fix = "Open a conversation in each trial. Where you choose the id, take a new uuid4()."
            trial.fail(SandboxError(f"{problem} {first_user} has used it too, so they would mix. {fix}"))
    own.add(conversation)


def _was_opened_by(trial: RunningTrial, conversation: str) -> bool:
    """Whether the server gave the trial this id. Listing conversations, or reading one, gives ids that exist."""
    quoted = re.compile(rf"""['"]{re.escape(conversation)}['"]""")
    return any(
        each["request"].get("method") == "POST"
        and conversation not in each["request"].get("path", "").split("/")
        and quoted.search(str(each.get("answer")))
        for each in MODEL_TRAFFIC.of(trial).exchanges
    )


def _replayed_source(trial: RunningTrial, conversation: str) -> str | None:
    if trial.mode == "live":
        return None
    calls = (each for each in list(trial.transcript) if isinstance(each, Call) and each.source in ("cassette", "live"))
    quoted = f'"{conversation}"'.encode()
    return next((call.tool for call in calls if call.answer and quoted in bytes(call.answer.result)), None)
