"""Make a request a tool call: send it when the world asks, and give the client the world's answer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from replaybox._data.options import ToolOptions
from replaybox._errors import SandboxError
from replaybox._integrations.http import answers
from replaybox._integrations.http.arguments import amend
from replaybox._integrations.http.bodies import Fields
from replaybox._integrations.http.endpoints import Endpoints
from replaybox._integrations.http.messages import Request, Response
from replaybox._integrations.llm import keys, recognition
from replaybox._integrations.llm.exchange import Exchange
from replaybox._integrations.llm.fragments import rejoin_secrets
from replaybox._isolation.network import unintercepted
from replaybox._trial.backend.outage import Outage, is_outage_status
from replaybox._trial.tool import Tool

if TYPE_CHECKING:
    from replaybox._trial.running_trial import RunningTrial

_STORED_MODEL = Tool(
    keys.MODEL_TOOL,
    ToolOptions(read_only=True, scope=()),
    incidental=("headers", keys.PROVIDERS),
    quiet=True,
    register=False,
)


class Line(Protocol):
    """One request's way to the network and back, through the client that made it. Async clients' lines are awaited."""

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What the client raises when the connection fails."""

    def send(self, request: Request, late: bool, on_chunk: Callable[[], None]) -> Any:
        """Fetch a whole `Response`. It is `late` if the client has moved on, and may be closed."""

    def forward(self, request: Request, exchange: Exchange | None) -> Any:
        """Fetch the client's own streaming response, and show the exchange its bytes as they pass."""

    def build(self, response: Response) -> Any:
        """Make the client's own response."""

    def failure(self, kind: str) -> Exception:
        """Make the client's own error for a "timeout" or a failed "connection"."""


class Call:
    """A request as a tool call."""

    late = False

    def __init__(
        self, request: Request, line: Line, trial: RunningTrial | None, endpoints: Endpoints, arguments: Fields
    ) -> None:
        self.request, self.line, self.trial = request, line, trial
        self.endpoints = endpoints
        name, self.arguments = endpoints.place(arguments)
        tool = endpoints.tool(name)
        if tool is None:
            raise SandboxError(
                f"{request.method!r} to {request.origin.host!r} is not an HTTP request that can be recorded."
            )
        self.tool = tool
        self._sent: Response | None = None

    @property
    def _is_stored(self) -> bool:
        return self.tool.recorded and (self.trial is None or self.trial.mode != "live")

    def invoke(self, arguments: Fields) -> Fields:
        try:
            with unintercepted():  # An `always_run` tool is invoked in the agent's own place.
                return self._describe(self.line.send(self._amend(arguments), self.late, self._check_time))
        except self.line.failures as error:
            self._raise_outage(error)
            raise

    async def invoke_async(self, arguments: Fields) -> Fields:
        try:
            with unintercepted():
                return self._describe(await self.line.send(self._amend(arguments), self.late, self._check_time))
        except self.line.failures as error:
            self._raise_outage(error)
            raise

    def _amend(self, arguments: Fields) -> Request:
        return amend(self.request, self.arguments, arguments)

    def _check_time(self) -> None:
        """A stream that never ends would hold the trial, and the backend, for ever."""
        if self.trial and self.trial.stopwatch.overdue():
            self.trial.check_time()
            self.trial.check()

    def _raise_outage(self, error: Exception) -> None:
        """Where nothing is stored, the agent gets its client's own error instead."""
        if self._is_stored:
            raise Outage(f"{self.request.label} failed: {type(error).__name__}: {error}") from error

    def _describe(self, response: Response) -> Fields:
        if is_outage_status(response.status):
            outage = Outage(f"{self.request.label} answered {response.status} {response.reason}".rstrip())
            if self._is_stored:
                raise outage
            if self.trial:
                self.trial.answering.backend_failures.append(outage)
        if not self._is_stored:
            self._sent = response
        return answers.describe_response(response)

    def deliver(self, answer: Any) -> Any:
        if self._sent is not None:  # Nothing is stored, so the agent gets the server's own bytes.
            return self.line.build(self._sent.unframed())
        try:
            response = answers.make_response(answers.from_stub(answer) if self.tool.is_stub else answer, self.request)
            if self.request.method == "POST" and self.tool.recorded:
                self._refuse_hidden_model(answer)
        except SandboxError as error:
            assert self.trial
            self.trial.fail(error)
        return self.line.build(response)

    def _refuse_hidden_model(self, answer: Fields) -> None:
        """A model that is replayed as a tool would make every trial the same, and pass^k a fiction."""
        request = self.request
        if recognition.is_model_reply(self.arguments, answer) and not self.endpoints.declares("POST", request.address):
            raise SandboxError(
                f"{request.label} answers like a model, but was not recognised as one, and replaying it would make "
                f"every trial the same. If it is the agent's model, add {request.origin.authority!r} to live_hosts. "
                f"If it is a tool, declare it: http={{'POST {request.path}': {{'read_only': True}}}}."
            )


class StoredModelCall(Call):
    """A model request under `record_model`: a read that only the same request, asked as often before, can answer."""

    def __init__(self, request: Request, line: Line, trial: RunningTrial, exchange: Exchange) -> None:
        self.request, self.line, self.trial = request, line, trial
        self.exchange = exchange
        self.tool = _STORED_MODEL
        self.arguments = exchange.stored_arguments()
        self._sent = None

    def _amend(self, arguments: Fields) -> Request:
        # The model sees what the agent saw, placeholders and recorded ids included.
        unchanged = {"method": self.request.method}
        return amend(self.request, unchanged, unchanged)

    def _describe(self, response: Response) -> Fields:
        assert self.trial
        answer = rejoin_secrets(self.exchange.trimmed(super()._describe(response)), self.trial.secrets)
        return answer | {keys.PROVIDERS: keys.providers_with_keys()}

    def deliver(self, answer: Any) -> Any:
        return self.line.build(self.exchange.answered(answer))
