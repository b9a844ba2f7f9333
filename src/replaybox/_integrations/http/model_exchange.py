"""Follow one model request from its sending to its last byte, and add what was said to the trial's `ModelTraffic`."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from replaybox._errors import SandboxError
from replaybox._integrations.http import answers, bodies
from replaybox._integrations.http.messages import Headers, Request, Response, header
from replaybox._integrations.http.observed_exchange import LARGEST_KEPT, Observer
from replaybox._integrations.llm import replies
from replaybox._integrations.llm.conversations import refuse_shared
from replaybox._integrations.llm.failures import is_providers_failure
from replaybox._integrations.llm.log import Record
from replaybox._integrations.llm.prices import billed
from replaybox._integrations.llm.recognition import Kind, conversation_of
from replaybox._integrations.llm.script import ONE_WAY
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC, Failure
from replaybox._integrations.unrecorded.hosted_tools import check_model_reply
from replaybox._isolation import stopwatch
from replaybox._isolation.always_running import replaying_trial
from replaybox._trial.backend.outage import causes
from replaybox._trial.backend.refusals import is_outage_status
from replaybox._trial.running_trial import RunningTrial

# Only what a client acts on. The rest names the account, or differs every time.
_KEPT_HEADER = re.compile(r"content-type|retry-after(-ms)?|x-should-retry|x-amzn-(errortype|bedrock-.*)", re.IGNORECASE)
_KEPT_FIELDS = ("status", "location", replies.UNFINISHED, *bodies.BODY_FIELDS)
_TRIAL_DIR = "<trial.dir>"
_GRACE = 1.0


class ModelExchange(Observer):
    """One request to a model or a live host, and its response.

    Adapters call `begin`, `feed`, and then `finish`, `end_of_stream` or `fail`. Only the first of those three counts.
    """

    def __init__(self, trial: RunningTrial, request: Request, arguments: Record, kind: Kind) -> None:
        trial.check()
        self._trial, self._request, self._kind = trial, request, kind
        self._traffic = traffic = MODEL_TRAFFIC.of(trial)
        self._over = False
        self._is_held_to_replay = kind == "model" and replaying_trial() is trial and not trial.settings.record_model
        self._chunks: list[bytes] = []
        self._size = 0
        self._began = stopwatch.now()
        # A model's address and credentials may differ on the machine that plays this back.
        names = ("method", *bodies.BODY_FIELDS) if kind == "model" else ("method", "query", *bodies.BODY_FIELDS)
        asked = {"path": request.path, **{name: arguments[name] for name in names if name in arguments}}
        if kind != "model":
            asked["host"] = request.origin.host
        self._asked = self._without_folder(asked)
        with trial.lock:
            trial.secrets.conceal(arguments.get("headers"))  # They are not kept, but an error may quote the key.
            self.stored = traffic.playback.take(self._asked) if traffic.playback else None
            """The exchange of a stored trial that answers this one."""
            conversation = conversation_of(request.method, request.path, arguments.get("json"))
            if conversation and kind == "model" and self.stored is None and not trial.settings.record_model:
                refuse_shared(trial, conversation)
            self._number = len(traffic.exchanges)
            self._record = traffic.add_exchange(self._asked)
            self._failed_before = set(traffic.failures)
            traffic.unfinished.append(self.abandon)
            traffic.note_question(request.path, arguments.get("json"))

    def _without_folder(self, data: Record) -> Record:
        """Each trial has a folder of its own, whose path would make the same request differ."""
        folder = self._trial.folder
        portable: Record = _replaced(data, str(folder.path), _TRIAL_DIR) if folder.created else data
        return portable

    def stored_arguments(self) -> Record:
        """The request as a call in a cassette. Asked again, or in another trial, it may be answered otherwise."""
        with self._trial.lock:
            count = self._traffic.count_request(self._asked)
        arguments = {**self._asked, "asked": count} if count > 1 else self._asked
        return {**arguments, "trial": index} if (index := self._trial.view.index) else arguments

    # Answers that are not live

    @property
    def playback_delay(self) -> float:
        """If the stored request was never answered, the seconds that let whatever gave up on it do so again."""
        return self.stored["abandoned"] + _GRACE if self.stored and "abandoned" in self.stored else 0

    def play(self) -> Response | str:
        """The stored response, or the kind of failure that took its place."""
        assert self.stored is not None
        if "too_large" in self.stored:
            self._trial.stop("drift", f"the answer to {self._request.label} was too large to be kept with the trial")
        answer, failure = self.stored.get("answer"), self.stored.get("failure")
        if "abandoned" in self.stored:
            failure = {"kind": "timeout", "message": "it was never answered"}
        if answer is None:
            assert failure
            self._end(None, failure)
            return str(failure["kind"])
        response = self.answered(answer, failure)
        response.cut_off = failure is not None
        return response

    def answered(self, answer: Record, failure: Record | None = None) -> Response:
        """End the exchange with a stored answer."""
        trial = self._trial
        with suppress(SandboxError):  # If this machine lacks the secret, the agent gets its placeholder.
            answer = trial.secrets.reveal(answer)
        if trial.folder.created:
            answer = _replaced(answer, _TRIAL_DIR, str(trial.folder.path))
        self._end(answer, failure)
        return answers.make_response(answer, self._request)

    def trimmed(self, answer: Record) -> Record:
        """An answer as it is stored."""
        headers = {name: value for name, value in answer.get("headers", {}).items() if _KEPT_HEADER.fullmatch(name)}
        kept = {name: answer[name] for name in _KEPT_FIELDS if name in answer}
        return self._without_folder({**kept, "headers": headers})

    # The live response

    def begin(self, status: int, headers: Headers, unframe: Callable[[bytes], bytes] = bytes) -> None:
        super().begin(status, headers, unframe)
        if is_outage_status(status):  # Said now, since a client need not read or close such a response.
            self._traffic.model_outage = f"{self._request.label} answered {status}"

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > LARGEST_KEPT:
            self._chunks = []
            self._record["too_large"] = True
        elif not self._over:
            self._chunks.append(chunk)

    @property
    def is_wanted_whole(self) -> bool:
        """Whether to read on although the agent will not: a miss in mid-stream is resumed from the whole answer."""
        stop = self._trial.stopped
        return not self._over and self._trial.running and stop is not None and stop.cause == "miss"

    def finish(self) -> None:
        if not self._over:
            self._end(self._received(), None)

    def end_of_stream(self) -> None:
        """`finish`, at the end of what the server sent. With no length or chunks, a body that is cut off ends so."""
        if self._over or self._head is None or (answer := self._received()) is None:
            return
        is_framed = any(header(self._head.headers, name) for name in ("content-length", "transfer-encoding"))
        if not is_framed and replies.is_unfinished(answer):
            answer[replies.UNFINISHED] = True
        self._end(answer, None)

    def fail(self, error: BaseException) -> None:
        if not self._over:
            timed_out = any("Timeout" in type(cause).__name__ for cause in causes(error))
            message = f"{type(error).__name__}: {error}".rstrip(": ")
            self._end(self._received(), {"kind": "timeout" if timed_out else "connection", "message": message})

    def abandon(self) -> None:
        """The agent, or the trial, ended before the response did."""
        if self._over:
            return
        stop = self._trial.stopped
        if self._head is None or self._trial.running or (stop and stop.cause == "timeout"):
            self._record.update(abandoned=round(stopwatch.now() - self._began, 2), unsettled=True)
        self._end(self._received(), None)

    def _received(self) -> Record | None:
        if self._head is None:
            return None
        return answers.describe_response(replace(self._head, body=self._unframe(b"".join(self._chunks))))

    def _end(self, answer: Record | None, failure: Record | None) -> None:
        reply = replies.read_reply(answer) if answer else replies.Reply()
        traffic = self._traffic
        with self._trial.lock:
            if self._over:
                return
            self._over, self._chunks = True, []
            traffic.unfinished.remove(self.abandon)
            if answer:
                self._record["answer"] = self.trimmed(answer)
                is_empty = answer["status"] < 300 and not any(map(answer.get, bodies.BODY_FIELDS))
                if is_empty and self._kind == "live host" and self._request.method != "GET" and not failure:
                    self._record[ONE_WAY] = True
            if failure:
                self._record["failure"] = failure
            if outage := _outage(self._request, answer, failure, reply):
                self._record["unsettled"] = True
                traffic.failures[self._number] = Failure(outage, self._request.origin, self._record)
            elif answer:
                self._make_good_failures(reply)
            latest = next(reversed(traffic.failures.values()), None)
            traffic.model_outage = latest.description if latest else None
            if answer and answer["status"] < 300:
                if self._is_held_to_replay and self._request.path.endswith("/responses"):
                    check_model_reply(self._trial, answer)
                traffic.bill += billed(self._request.address, self._asked.get("json"), reply)
                traffic.note_reply(self._request.path, self._asked.get("json"), reply)

    def _make_good_failures(self, reply: replies.Reply) -> None:
        """A retry or a fallback makes good what failed before it was sent, but not what failed beside it."""
        failures = self._traffic.failures
        for number in self._failed_before & failures.keys():
            # A live host may only be taking logs.
            if self._kind == "model" or reply.text or failures[number].origin == self._request.origin:
                del failures.pop(number).record["unsettled"]


def _outage(request: Request, answer: Record | None, failure: Record | None, reply: replies.Reply) -> str | None:
    if answer and is_providers_failure(answer):
        return f"{request.label} answered {answer['status']}"
    if failure:
        return f"{request.label} failed: {failure['message']}"
    return f"{request.label} failed: {reply.failure}" if reply.failure and answer and answer["status"] < 300 else None


def _replaced(data: Any, old: str, new: str) -> Any:
    if isinstance(data, str):
        return data.replace(old, new)
    if isinstance(data, dict):
        return {key: _replaced(value, old, new) for key, value in data.items()}
    return [_replaced(item, old, new) for item in data] if isinstance(data, list) else data
