"""Make a request a tool call: send it when the trial asks, and give the client the trial's answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from secrets import token_hex
from typing import Any

from replaybox._data.options import ToolOptions
from replaybox._errors import SandboxError
from replaybox._integrations.http import answers, sign_in, streams
from replaybox._integrations.http.arguments import amend
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.endpoints import endpoints_of
from replaybox._integrations.http.faults import Struck
from replaybox._integrations.http.frozen_models import which_is_it
from replaybox._integrations.http.incoming import Feed, Incoming
from replaybox._integrations.http.messages import Request, Response, without
from replaybox._integrations.http.model_exchange import ModelExchange
from replaybox._integrations.http.observed_exchange import Observer
from replaybox._integrations.llm import keys, recognition
from replaybox._integrations.llm.failures import is_providers_failure
from replaybox._integrations.llm.fragments import rejoin_secrets
from replaybox._isolation.hook_errors import own_work
from replaybox._isolation.network import unintercepted
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, is_async, run_blocking
from replaybox._trial.backend.refusals import Outage
from replaybox._trial.running_trial import RunningTrial
from replaybox._trial.tool import STREAM, Tool

PLAYED_FAILURE = "the connection failed here in the trial that is being played back"
_STORED_MODEL = Tool(
    keys.MODEL_TOOL,
    ToolOptions(read_only=True, scope=()),
    incidental=("headers", keys.PROVIDERS),
    quiet=True,
    register=False,
)


class Adapter(ABC):
    """Sends one request through the client that made it. An async client's `open` and `forward` are awaited."""

    failures: tuple[type[Exception], ...]
    """What the client raises when the connection fails."""

    @abstractmethod
    def open(self, request: Request, is_late: bool) -> Any:
        """Fetch an `Incoming` response. It `is_late` if the client has moved on, and may be closed."""

    @abstractmethod
    def forward(self, request: Request, exchange: Observer | None) -> Any:
        """Fetch the client's own streaming response, and show the exchange its bytes as they pass."""

    @abstractmethod
    def build(self, response: Response) -> Any:
        """Make the client's own response."""

    def send_again(self, request: Request) -> Any:
        """Fetch a whole `Response`, whatever has become of the client."""

        async def fetch(wait: Waiter) -> Response:
            incoming: Incoming = await wait.settle(self.open(request, True))
            return await incoming.whole()

        return fetch(AWAITING) if is_async(self.open) else run_blocking(fetch(BLOCKING))

    def failure(self, kind: str, message: str = PLAYED_FAILURE) -> Exception:
        """Make the client's own error for a "timeout" or a failed "connection"."""
        return TimeoutError(message) if kind == "timeout" else ConnectionResetError(message)


class HttpCall:
    """A request as a tool call."""

    is_late = False
    """Whether the client has had its answer. Catching up may still send the request after that."""
    _live: streams.LiveBody | None = None
    _stream: streams.RecordedStream | None = None

    def __init__(
        self, request: Request, adapter: Adapter, trial: RunningTrial | None, tool: Tool, arguments: Fields
    ) -> None:
        self.request, self.adapter, self.trial = request, adapter, trial
        self.tool, self.arguments = tool, arguments
        self._sent: Response | None = None
        self._is_stream_asked_for = streams.is_asked_for.get()

    @property
    def _is_stored(self) -> bool:
        return self.tool.recorded and (self.trial is None or self.trial.mode != "live")

    def invoke(self, arguments: Fields) -> Fields:
        return run_blocking(self._fetch(arguments, BLOCKING))

    async def invoke_async(self, arguments: Fields) -> Fields:
        return await self._fetch(arguments, AWAITING)

    async def _fetch(self, arguments: Fields, wait: Waiter) -> Fields:
        with self._sending():
            incoming: Incoming = await wait.settle(self.adapter.open(self._amend(arguments), self.is_late))
            if not (self.trial and self._may_stream(incoming.head)):
                return self._describe(await incoming.whole(self._check_time))
            feed = Feed(incoming)
            self.trial.on_close(feed.close)
            if self._stream is None:
                await feed.until(lambda: False, streams.GRACE, wait, self._check_time)
                if feed.has_ended:
                    return self._describe(feed.whole())
            self._live = live = streams.LiveBody(feed, self._check_trial)
            if self._stream:
                self._stream.close()
                self._stream.live = live
            return {**self._describe(live.head), STREAM: token_hex(6)}

    def _may_stream(self, head: Response) -> bool:
        """A request that is sent again is read as it was when the agent got its answer."""
        if self.is_late:
            return self._stream is not None and head.status < 300
        return head.status < 300 and (self._is_stream_asked_for or streams.looks_endless(head))

    async def _reopen(self, wait: Waiter) -> None:
        """Send the request of a replayed stream, which the agent is reading beyond its recording."""
        trial = self.trial
        assert trial and self._stream
        problem = f"the stream of {self.request.label} is read further than it was recorded"
        if self.tool.is_write(self.arguments):
            trial.stop("miss", f"{problem}, and its request is a write. Give it a `setup`, or record the task again.")
        try:
            arguments = trial.secrets.reveal(self.arguments)
        except SandboxError as error:
            trial.stop("miss", f"{problem}. {error}")
        if STREAM not in (answer := await self._fetch(arguments, wait)):
            trial.stop("drift", f"{problem}, and its request is now answered with {answer['status']}")

    def _check_trial(self) -> None:
        assert self.trial
        self._check_time()
        self.trial.check()

    @contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            with unintercepted():  # An `always_run` tool is invoked with the agent as its caller.
                yield
        except self.adapter.failures as error:
            if not self._is_stored:
                raise  # Where nothing is stored, the agent gets its client's own error.
            raise Outage(f"{self.request.label} failed: {type(error).__name__}: {error}") from error

    def _amend(self, arguments: Fields) -> Request:
        return amend(self.request, self.arguments, arguments)

    def _check_time(self) -> None:
        """A stream that never ends would hold the trial, and the backend, for ever."""
        if self.trial:
            self.trial.stop_if_overdue()

    def _outage_of(self, answer: Fields) -> Outage | None:
        return answers.outage_of(answer)

    def _describe(self, response: Response) -> Fields:
        answer = answers.describe_response(response)
        if refusal := self._outage_of(answer):
            outage = refusal.of(self.request.label)
            if self._is_stored:
                raise outage
            if self.trial:
                self.trial.answering.backend_failures.append(outage)
        if self._is_stored and self.trial:
            sign_in.note_live(self.arguments, answer, self.trial.secrets)
        elif not self._is_stored:
            self._sent = replace(response, headers=without(response.headers, "transfer-encoding"))
        return answer

    def deliver(self, answer: Any) -> Any:
        if isinstance(answer, Struck):
            return self._deliver_fault(answer)
        if self._sent is not None:  # Nothing is stored, so the agent gets the server's own bytes.
            self._sent.stream = streams.UnrecordedStream(self._live) if self._live else None
            return own_work(self.adapter.build, self._sent)
        try:
            response = answers.make_response(answers.from_stub(answer) if self.tool.is_stub else answer, self.request)
            if self.request.method == "POST" and self.tool.recorded:
                self._refuse_hidden_model(answer)
                assert self.trial
                sign_in.note_replayed(self.request, self.arguments, answer, self.adapter.send_again, self.trial)
        except SandboxError as error:
            assert self.trial
            self.trial.fail(error)
        if self.trial and self.tool.recorded and STREAM in answer:
            label, name = self.request.label, answer[STREAM]
            stream = streams.RecordedStream(self.trial, label, name, self._reopen, self._refuse_hidden_model)
            response.stream, self._stream, stream.live = stream, stream, self._live
        return own_work(self.adapter.build, response)

    def _deliver_fault(self, struck: Struck) -> Any:
        assert self.trial and self.trial.answering.fault
        if struck.times_out:
            self.trial.answering.fault.errors.append(error := self.adapter.failure("timeout", "timed out"))
            raise error
        try:
            return self.adapter.build(answers.make_response(answers.from_stub(struck.stub), self.request))
        except SandboxError as mistake:
            self.trial.fail(mistake)

    def _refuse_hidden_model(self, answer: Fields) -> None:
        """A model that is replayed as a tool would make every trial the same, and pass^k a fiction."""
        request = self.request
        if not recognition.is_model_reply(self.arguments, answer):
            return
        assert self.trial
        if not endpoints_of(self.trial.settings).declares("POST", request.address):
            self.trial.fail(which_is_it(request, "answers like a model, but was not recognised as one"))


class StoredModelCall(HttpCall):
    """A model request under `record_model`: a read that only the same request, asked as often before, can answer."""

    def __init__(self, request: Request, adapter: Adapter, trial: RunningTrial, exchange: ModelExchange) -> None:
        super().__init__(request, adapter, trial, _STORED_MODEL, exchange.stored_arguments())
        self.exchange = exchange

    def _may_stream(self, head: Response) -> bool:
        return False

    def _outage_of(self, answer: Fields) -> Outage | None:
        if not is_providers_failure(answer):
            return None
        return answers.outage_of(answer) or Outage(f"answered {answer['status']}")

    def _amend(self, arguments: Fields) -> Request:
        # The model sees what the agent saw, placeholders and recorded ids included.
        unchanged = {"method": self.request.method}
        assert self.trial
        signed_in = run_blocking(sign_in.with_real_credentials(self.request, self.trial, BLOCKING))
        return amend(signed_in, unchanged, unchanged)

    def _describe(self, response: Response) -> Fields:
        assert self.trial
        answer = rejoin_secrets(self.exchange.trimmed(super()._describe(response)), self.trial.secrets)
        return answer | {keys.PROVIDERS: keys.providers_with_keys()}

    def deliver(self, answer: Any) -> Any:
        return own_work(self.adapter.build, self.exchange.answered(answer))
