"""Write what a trial and its model say into the transcript, each turn once, and count the tokens."""

import re
from collections import Counter
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from replaybox._data.transcript import Message
from replaybox._integrations.llm import replies
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC

if TYPE_CHECKING:
    from replaybox._trial.running_trial import RunningTrial

_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/([^/]+?)(?::[a-z]\w+$|/)")
_NOT_A_TURN = re.compile(r"embed|count_?tokens|input_tokens|moderations", re.IGNORECASE)
_CONTINUATIONS = ("previous_response_id", "previous_message_id", "previous_interaction_id", "conversation")


class Conversation:
    """Methods are called under the world's lock, with the request's path and JSON body."""

    def __init__(self, trial: RunningTrial) -> None:
        self._trial = trial
        self._said: Counter[tuple[str, str]] = Counter()
        self._previous: Any = None

    def note_question(self, path: str, body: Any) -> None:
        if _NOT_A_TURN.search(path) or not isinstance(body, dict) or body == self._previous:
            return
        self._previous = body
        # With the conversation kept by the provider, a request holds only what is new.
        is_all_new = any(body.get(name) for name in _CONTINUATIONS)
        here: Counter[tuple[str, str]] = Counter()
        for turn in replies.read_conversation(body):
            here[turn] += 1
            if here[turn] > self._said[turn] or (is_all_new and turn[0] == "user"):
                self._say(*turn)

    def note_reply(self, path: str, body: Any, reply: replies.Reply) -> None:
        trial = self._trial
        MODEL_TRAFFIC.of(trial).tokens["input"] += reply.input_tokens
        MODEL_TRAFFIC.of(trial).tokens["output"] += reply.output_tokens
        if _NOT_A_TURN.search(path):
            return
        if MODEL_TRAFFIC.of(trial).model_name is None:
            in_path = _MODEL_IN_PATH.search(path)
            asked_for = body.get("model") if isinstance(body, dict) else None
            MODEL_TRAFFIC.of(trial).model_name = reply.model or (
                str(asked_for) if asked_for else in_path and unquote(in_path[1])
            )
        if reply.text:
            self._say("assistant", reply.text)

    def _say(self, role: str, text: str) -> None:
        self._said[role, text] += 1
        self._trial.transcript.append(Message(role, text))
