"""Follow one model request from its sending to its last byte, and tell the trial's world what was said."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from replaybox._errors import SandboxError
from replaybox._integrations.http import answers, bodies
from replaybox._integrations.http.messages import Headers, Request, Response, header
from replaybox._integrations.llm import keys, replies
from replaybox._integrations.llm.conversation import Conversation
from replaybox._integrations.llm.fragments import rejoin_secrets
from replaybox._integrations.llm.log import Record, Shortener
from replaybox._integrations.llm.playback import Playback, fingerprint
from replaybox._integrations.llm.recognition import Kind
from replaybox._integrations.llm.traffic import MODEL_TRAFFIC
from replaybox._isolation import stopwatch
from replaybox._trial.backend.outage import causes, is_outage_status

if TYPE_CHECKING:
    from replaybox._trial.running_trial import RunningTrial

# Only what a client acts on. The rest names the account, or differs every time.
_KEPT_HEADER = re.compile(r"content-type|retry-after(-ms)?|x-should-retry|x-amzn-(errortype|bedrock-.*)", re.IGNORECASE)
_TRIAL_DIR = "<trial.dir>"
_LARGEST_KEPT = 32 << 20
"""A live host may also serve downloads."""
_TICK = 0.05
_GRACE = 1.0


class _Traffic:
    """What one trial's exchanges share."""

    def __init__(self, trial: RunningTrial) -> None:
        self.shortener = Shortener()
        self.playback = (
            None if MODEL_TRAFFIC.of(trial).script is None else Playback(trial, MODEL_TRAFFIC.of(trial).script)
        )
        self.conversation = Conversation(trial)
        self.asked: Counter[bytes] = Counter()
        self.open: dict[Exchange, None] = {}
        self.failed: list[Exchange] = []
        """Failures that no request sent after them has made good."""
        trial.on_close(lambda: self._close(trial))

    def _close(self, trial: RunningTrial) -> None:
        for exchange in list(self.open):
            exchange.abandon()
        # Only now, since a later call may have shown that something the model said is a secret.
        for record in MODEL_TRAFFIC.of(trial).exchanges:
            if "answer" in record:
                record["answer"] = rejoin_secrets(record["answer"], trial.secrets)


class Exchange:
    """Clients call `begin`, `feed`, and then `finish`, `run_dry` or `fail`; only the first of those counts."""

    def __init__(self, trial: RunningTrial | None) -> None:
        """One that is not kept, for traffic that belongs to no trial. It obeys the request limit of `world`."""
        self.trial = trial
        self.is_kept = False
        self._stored: Record | None = None
        self._over = True

    @classmethod
    def of(cls, trial: RunningTrial, request: Request, arguments: Record, kind: Kind) -> Exchange:
        trial.check()
        exchange = cls(trial)
        with trial.lock:
            exchange._open(trial, request, arguments, kind)
        return exchange

    def _open(self, trial: RunningTrial, request: Request, arguments: Record, kind: Kind) -> None:
        self._trial, self._request, self._kind = trial, request, kind
        trial.secrets.conceal(arguments.get("headers"))  # They are not kept, but an error may quote the key.
        self._traffic: _Traffic = trial.extras.get(_Traffic) or trial.extras.setdefault(_Traffic, _Traffic(trial))
        # A model's address and credentials may differ on the machine that plays this back.
        names = ("method", *bodies.BODY_FIELDS) if kind == "model" else ("method", "query", *bodies.BODY_FIELDS)
        self._asked = {"path": request.path, **{name: arguments[name] for name in names if name in arguments}}
        if kind != "model":
            self._asked["host"] = request.origin.host
        if trial.folder.created:
            self._asked = _swap(self._asked, str(trial.folder.path), _TRIAL_DIR)
        if self._traffic.playback:
            self._stored = self._traffic.playback.take(self._asked)
        self.record: Record = {
            "request": self._traffic.shortener.shorten(len(MODEL_TRAFFIC.of(trial).exchanges), self._asked)
        }
        if not MODEL_TRAFFIC.of(trial).exchanges:
            self.record[keys.PROVIDERS] = keys.providers_with_keys()
        MODEL_TRAFFIC.of(trial).exchanges.append(self.record)
        self.is_kept, self._over = True, False
        self._traffic.open[self] = None
        self._head: tuple[int, Headers, Callable[[bytes], bytes] | None] | None = None
        self._chunks: list[bytes] = []
        self._size = 0
        self._failed_before = list(self._traffic.failed)
        self._began = stopwatch.now()
        self._traffic.conversation.note_question(request.path, arguments.get("json"))

    # Before the request

    @property
    def is_played(self) -> bool:
        return self._stored is not None

    def pauses(self) -> Generator[float]:
        """The sleeps that must come first. They are short, so that a stopped trial does not sit them out."""
        trial = self.trial
        if trial is None:
            return
        if self._stored is not None:
            if "abandoned" in self._stored:  # It never answered, so let whatever gave up on it do so again.
                yield from self._until(self._stored["abandoned"] + _GRACE)
        elif trial.settings.model_limiter is not None and (delay := trial.settings.model_limiter.delay()) > 0:
            with trial.waiting():
                yield from self._until(delay)

    def _until(self, seconds: float) -> Iterator[float]:
        end = stopwatch.now() + seconds
        with self.watching():
            while (left := end - stopwatch.now()) > 0:
                yield min(left, _TICK)
                if self.is_kept:
                    self._trial.check()

    def stored_arguments(self) -> Record:
        """The request as a call in a cassette. Asked again, or in another trial, it may be answered otherwise."""
        with self._trial.lock:
            key = fingerprint(self._asked)
            self._traffic.asked[key] += 1
            count = self._traffic.asked[key]
        arguments = {**self._asked, "asked": count} if count > 1 else self._asked
        return {**arguments, "trial": index} if (index := self._trial.view.index) else arguments

    # Answers that are not live

    def play(self) -> Response | str:
        """The stored response, or the kind of failure that took its place."""
        assert self._stored is not None
        if "too_large" in self._stored:
            self._trial.stop("drift", f"the answer to {self._request.label} was too large to be kept with the trial")
        answer, failure = self._stored.get("answer"), self._stored.get("failure")
        if "abandoned" in self._stored:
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
            answer = _swap(answer, _TRIAL_DIR, str(trial.folder.path))
        self._end(answer, failure)
        return answers.make_response(answer, self._request)

    def trimmed(self, answer: Record) -> Record:
        """An answer as it is stored."""
        headers = {name: value for name, value in answer.get("headers", {}).items() if _KEPT_HEADER.fullmatch(name)}
        kept = {
            name: answer[name]
            for name in ("status", "location", replies.UNFINISHED, *bodies.BODY_FIELDS)
            if name in answer
        }
        kept["headers"] = headers
        return _swap(kept, str(self._trial.folder.path), _TRIAL_DIR) if self._trial.folder.created else kept

    # The live response

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise
        except BaseException:
            self.abandon()
            raise

    def begin(self, status: int, headers: Headers, unframe: Callable[[bytes], bytes] | None = None) -> None:
        self._head = status, headers, unframe
        if is_outage_status(status):  # Said now, since a client need not read or close such a response.
            MODEL_TRAFFIC.of(self._trial).model_outage = f"{self._request.label} answered {status}"

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > _LARGEST_KEPT:
            self._chunks = []
            self.record["too_large"] = True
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

    def run_dry(self) -> None:
        """`finish`, at the end of what the server sent. With no length or chunks, a body that is cut off ends so."""
        if self._over or self._head is None or (answer := self._received()) is None:
            return
        is_framed = any(header(self._head[1], name) for name in ("content-length", "transfer-encoding"))
        self._end(
            answer if is_framed or not replies.is_unfinished(answer) else {**answer, replies.UNFINISHED: True}, None
        )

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
            self.record.update(abandoned=round(stopwatch.now() - self._began, 2), unsettled=True)
        self._end(self._received(), None)

    def _received(self) -> Record | None:
        if self._head is None:
            return None
        status, headers, unframe = self._head
        body = b"".join(self._chunks)
        return answers.describe_response(Response(status, "", headers, unframe(body) if unframe else body))

    def _end(self, answer: Record | None, failure: Record | None) -> None:
        reply = replies.read_reply(answer) if answer else replies.Reply()
        trial, traffic = self._trial, self._traffic
        with trial.lock:
            if self._over:
                return
            self._over, self._chunks = True, []
            del traffic.open[self]
            if answer:
                self.record["answer"] = self.trimmed(answer)
            if failure:
                self.record["failure"] = failure
            self.outage = _outage(self._request, answer, failure, reply)
            if self.outage:
                self.record["unsettled"] = True
                traffic.failed.append(self)
            elif answer:
                # A retry or a fallback makes good what failed before it was sent, but not what failed beside it.
                for made_good in set(self._failed_before) & set(traffic.failed):
                    # A live host may only be taking logs.
                    if self._kind == "model" or reply.text or made_good._request.origin == self._request.origin:
                        del made_good.record["unsettled"]
                        traffic.failed.remove(made_good)
            MODEL_TRAFFIC.of(trial).model_outage = traffic.failed[-1].outage if traffic.failed else None
            if answer and answer["status"] < 300:
                traffic.conversation.note_reply(self._request.path, self._asked.get("json"), reply)


def _outage(request: Request, answer: Record | None, failure: Record | None, reply: replies.Reply) -> str | None:
    if answer and is_outage_status(answer["status"]):
        return f"{request.label} answered {answer['status']}"
    if failure:
        return f"{request.label} failed: {failure['message']}"
    return f"{request.label} failed: {reply.failure}" if reply.failure and answer and answer["status"] < 300 else None


def _swap(data: Any, old: str, new: str) -> Any:
    if isinstance(data, str):
        return data.replace(old, new)
    if isinstance(data, dict):
        return {key: _swap(value, old, new) for key, value in data.items()}
    return [_swap(item, old, new) for item in data] if isinstance(data, list) else data
