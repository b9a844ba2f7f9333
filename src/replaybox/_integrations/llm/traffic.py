"""Hold what one trial and its model have said to each other, and write each turn into the transcript once."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from replaybox._data.transcript import Message
from replaybox._integrations.llm import keys, replies
from replaybox._integrations.llm.fragments import rejoin_secrets
from replaybox._integrations.llm.log import Record, RequestShortener
from replaybox._integrations.llm.prices import BilledRequest, model_asked_for
from replaybox._integrations.llm.recognition import conversation_of, is_turn
from replaybox._integrations.llm.script import Playback, Script, fingerprint
from replaybox._trial.running_trial import RunningTrial, TrialLocal

_CONTINUATIONS = ("previous_response_id", "previous_message_id", "previous_interaction_id")


class Failure(NamedTuple):
    """A model request that failed through no fault of the agent."""

    description: str
    origin: object
    record: Record


class ModelTraffic:
    """The model's side of a trial. Its methods are called under the trial's lock."""

    def __init__(self, trial: RunningTrial) -> None:
        self.script: Script | None = None
        """The stored trial that this one plays back."""
        self.exchanges: list[Any] = []
        self.model_name: str | None = None
        self.model_outage: str | None = None
        """How the provider failed, if the latest request did."""
        self.tokens = {"input": 0, "output": 0}
        self.bill: list[BilledRequest] = []
        self.unfinished: list[Callable[[], None]] = []
        """How to abandon each exchange that has not ended."""
        self.failures: dict[int, Failure] = {}
        """The failures that no request sent after them has made good, by the number of their exchange."""
        self._trial = trial
        self._shortener = RequestShortener()
        self._asked: Counter[bytes] = Counter()
        self._said: Counter[tuple[str, str]] = Counter()
        self._previous_body: Any = None

    @cached_property
    def playback(self) -> Playback | None:
        return Playback(self._trial, self.script) if self.script else None

    def add_exchange(self, request: Record) -> Record:
        """Start the record of an exchange. Its answer is added to it later."""
        record: Record = {"request": self._shortener.shorten(len(self.exchanges), request)}
        if not self.exchanges:
            record[keys.PROVIDERS] = keys.providers_with_keys()
            self._trial.on_close(self._close)
        self.exchanges.append(record)
        return record

    def count_request(self, request: Record) -> int:
        """How often the trial has now made this very request."""
        key = fingerprint(request)
        self._asked[key] += 1
        return self._asked[key]

    def note_question(self, path: str, body: Any) -> None:
        if not is_turn(path) or not isinstance(body, dict) or body == self._previous_body:
            return
        self._previous_body = body
        # With the conversation kept by the provider, a request holds only what is new.
        is_all_new = any(body.get(name) for name in _CONTINUATIONS) or conversation_of("POST", path, body)
        in_request: Counter[tuple[str, str]] = Counter()
        for role, text in replies.read_conversation(body):
            in_request[role, text] += 1
            if in_request[role, text] > self._said[role, text] or (is_all_new and role == "user"):
                self._say(role, text)

    def note_reply(self, path: str, body: Any, reply: replies.Reply) -> None:
        self.tokens["input"] += reply.input_tokens
        self.tokens["output"] += reply.output_tokens
        if not is_turn(path):
            return
        self.model_name = self.model_name or reply.model or model_asked_for(path, body)
        if reply.text:
            self._say("assistant", reply.text)

    def _say(self, role: str, text: str) -> None:
        self._said[role, text] += 1
        self._trial.transcript.append(Message(role, text))

    def _close(self) -> None:
        for abandon in list(self.unfinished):
            abandon()
        # Only now, since a later call may have shown that something the model said is a secret.
        for record in self.exchanges:
            if "answer" in record:
                record["answer"] = rejoin_secrets(record["answer"], self._trial.secrets)


MODEL_TRAFFIC = TrialLocal(ModelTraffic)
