"""Make the calls of a trace fit to store: typed, in order, with no secret, and with no answer that is not one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from replaybox._cassette.rules import Query, Rules
from replaybox._data.settings import Settings
from replaybox._data.transcript import is_refusal
from replaybox._errors import SandboxError
from replaybox._integrations import mcp
from replaybox._integrations.http import answers, credentials
from replaybox._integrations.http.arguments import describe_request
from replaybox._integrations.http.endpoints import endpoints_of
from replaybox._integrations.traces.assembly import in_order_of_effect
from replaybox._integrations.traces.failures import is_outage, mcp_failure, reports_outage, stored_error
from replaybox._integrations.traces.model import Trace, TracedCall, TracedRequest
from replaybox._redaction.secrets import Secrets
from replaybox._trial.declared_types import Misfit, positional_by_name, typed_arguments, typed_result
from replaybox._trial.known_tools import KnownTools, known_tools
from replaybox._trial.tool import Tool
from replaybox._trial.tool_call import encode_arguments
from replaybox._values import Json, encode

_OUTAGE = "it failed with an outage, which is no answer"
_JUDGED_PARTS = ("url", "query", "json", "form")


@dataclass
class ImportedCall:
    """A call as a cassette and a grader need it."""

    name: str
    place: str
    tool: Tool | None
    """None if the suite does not define it. It then counts as a write."""
    args: dict[str, Json] | None = None
    plain_args: dict[str, Any] | None = None
    """Those that the agent chose, as a task file can spell them."""
    answer: dict[str, Json] | None = None
    text: str = ""
    """The result as the trace has it, for when its tool's type is known."""
    gap: str = ""
    """Why it has no answer."""
    has_failed: bool = False
    mcp_rules: Rules | None = None
    """What the suite's `mcp` option says of a tool of this name."""

    @property
    def rules(self) -> Rules:
        rules = self.tool.rules if self.tool else self.mcp_rules or Rules()
        return rules if self.args is None else Query(self.name, self.args, rules).rules

    @property
    def has_succeeded(self) -> bool:
        return not (self.has_failed or is_refusal((self.answer or {}).get("result")))

    @property
    def is_recorded(self) -> bool:
        return self.tool is None or (self.tool.recorded and not self.tool.options.never_run)


def imported_calls(trace: Trace, settings: Settings, secrets: Secrets) -> list[ImportedCall]:
    """`secrets` learns what the calls show to be secret."""
    known = known_tools(settings)
    functions = (
        _function_call(each, known, settings) for each in in_order_of_effect(list(_outermost(trace.calls, known)))
    )
    calls = [*filter(None, functions), *_requests(trace.requests, settings, secrets)]
    for call in calls:
        call.mcp_rules = mcp.rules_for(settings.mcp, call.name, None)
        if isinstance(result := (call.answer or {}).get("result"), str):
            secrets.note_bare_answer(call.name, result)
    # One call may show what is secret in another, so they are concealed together.
    concealed = secrets.conceal([[call.args, call.plain_args, call.answer, call.text] for call in calls])
    for call, (args, plain_args, answer, text) in zip(calls, concealed, strict=True):
        # Text does not name its fields, so it may still hold what was hidden in the answer.
        call.text = text if answer == call.answer else ""
        call.args, call.plain_args, call.answer = args, plain_args, answer
    return calls


def _outermost(calls: list[TracedCall], known: KnownTools) -> Iterator[TracedCall]:
    """A recorded tool answers for all that it calls. A sub-agent runs again in every trial, and so do its calls."""
    for call in calls:
        tool = known.likeliest(call.tool)
        is_sub_agent = call.asks_model and not (tool and tool.options.record_model)
        if is_sub_agent or (tool and tool.options.always_run):
            yield from _outermost(call.inner, known)
        else:
            yield call


def _function_call(traced: TracedCall, known: KnownTools, settings: Settings) -> ImportedCall | None:
    tool = known.likeliest(traced.tool)
    if tool is None and (endpoint := endpoints_of(settings).tool(traced.tool)):
        gap = traced.gap or "the trace holds what a function made of this endpoint's answer. Make that function a tool"
        return ImportedCall(traced.tool, traced.place, endpoint, gap=gap, has_failed=traced.failure is not None)
    failure = traced.failure or (None if tool else mcp_failure(traced.tool, traced.result))
    call = ImportedCall(traced.tool, traced.place, tool, gap=traced.gap, has_failed=failure is not None)
    if (given := traced.arguments) is None:
        return call
    if traced.positional:
        if tool is None or (named := positional_by_name(tool, traced.positional)) is None:
            call.gap = "its arguments are given without names. Pass a --suite that defines the tool"
            return call
        given = named | given
    may_be_refused = call.has_failed or not traced.has_span
    try:
        try:
            arguments = typed_arguments(tool, given, strictly=may_be_refused) if tool else given
        except Misfit:
            if may_be_refused:
                return None  # The framework refused it, and will again.
            raise
        call.args = encode_arguments(tool, arguments) if tool else encode(arguments)
        chosen = {name: arguments.get(name, value) for name, value in given.items()}
        call.plain_args = to_jsonable_python(chosen, fallback=str, inf_nan_mode="strings") if tool else given
        if (failure and is_outage(failure)) or (traced.result and _is_outage_told(traced, tool)):
            call.gap, call.has_failed = _OUTAGE, True
        elif failure:
            call.answer = {"error": stored_error(failure)}
        elif result := traced.result:
            call.answer = {"result": encode(typed_result(tool, *result) if tool else result.value)}
            call.text = "" if result.text == result.value else result.text
    except (SandboxError, ValueError) as error:
        call.gap = str(error).rstrip(".")
    return call


def _is_outage_told(traced: TracedCall, tool: Tool | None) -> bool:
    return bool(traced.result and reports_outage(traced.result)) and not (tool and tool.options.reports_outages)


def _requests(requests: list[TracedRequest], settings: Settings, secrets: Secrets) -> Iterator[ImportedCall]:
    heard = ""
    for place, request, response in requests:
        described = describe_request(request)
        for key, is_certain in credentials.unnamed_keys(described):
            if is_certain or key not in heard:
                secrets.conceal({"api_key": key})
        tool, arguments = endpoints_of(settings).call_for(described)
        call = ImportedCall(tool.name, place, tool, encode_arguments(tool, arguments))
        call.plain_args = {part: arguments[part] for part in _JUDGED_PARTS if arguments.get(part)}
        if response is None:
            call.gap = "the cassette lacks its body, or part of it. Record it again with vcrpy"
        elif answers.outage_of(answer := answers.describe_response(response)):
            call.gap, call.has_failed = _OUTAGE, True
        else:
            call.answer = {"result": encode(answer)}
            heard += str(answer)
        yield call
