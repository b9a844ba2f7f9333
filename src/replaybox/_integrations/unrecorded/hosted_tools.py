"""Stop a replaying trial before it offers the model a tool that the provider would run."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._data.stops import Stop
from replaybox._integrations.llm.replies import events_in
from replaybox._integrations.unrecorded.permission import is_allowed, refuse
from replaybox._isolation.always_running import replaying_trial
from replaybox._isolation.control import TrialControl

# Every other kind is taken for hosted, so that one which a provider adds later is not live unseen. These are run by the
# agent's own code, or only find, call or wait for its other tools.
_NOT_HOSTED = re.compile(
    r"function(_declarations)?|custom|namespace|tool_spec|cache_point|cache_control|bash|(local_)?shell|apply_patch"
    r"|text_editor|memory|computer.*|browser_toolset|tool_search.*|programmatic_tool_calling|wait"
)
_VERSION = re.compile(r"(_preview)?(_\d{4}_?\d\d_?\d\d)?$")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
_HOSTED_CALLS = ("mcp_call", "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
_ONLY_COUNTS = ("/count_tokens", "/input_tokens", ":countTokens")
# Frameworks and providers each have their own name for one kind of tool, and a user may know any of them.
_SYNONYMS = (
    {"mcp", "hosted_mcp", "mcp_server", "mcp_servers", "mcp_toolset"},
    {"web_search", "web_search_options", "google_search", "google_search_retrieval", "nova_grounding"},
    {"code_interpreter", "code_execution", "nova_code_interpreter"},
    {"web_fetch", "url_context"},
)

accepted_definitions: set[str] = set()
"""The bare definitions that `wrap` was told are `always_run`. Nothing shows which agent is later given one."""
_accepted: WeakKeyDictionary[TrialControl, set[str]] = WeakKeyDictionary()


def accept_in_trial(names: Iterable[str]) -> None:
    """An agent is starting, and `wrap` was told that these hosted tools of it are `always_run`."""
    if trial := replaying_trial():
        _accepted.setdefault(trial, set()).update(names)


def check_model_request(path: str, body: Any) -> None:
    """`body` is the request's JSON, if it has any."""
    trial = replaying_trial()
    if trial is None or not isinstance(body, dict) or path.endswith(_ONLY_COUNTS):
        return
    for name in _unlisted(trial, _offered(body)):
        refuse(trial, f"the provider-hosted tool {name}", "Replace it with a function tool", name)
    for prompt in _mappings(body.get("prompt")) if body.get("tool_choice") != "none" else ():
        if "id" in prompt and not is_allowed(trial, [name := str(prompt["id"])]):
            what = f"a request with the stored prompt {name}, whose tools cannot be seen,"
            refuse(trial, what, "Send its text and tools with the request", name)


def check_model_reply(trial: TrialControl, answer: Mapping[str, Any]) -> None:
    """A stored prompt that was allowed may have gained a tool since, and only the reply shows that it ran."""
    for event in events_in(answer):
        for response in _mappings(event.get("response", event)):
            calls = [each for each in _mappings(response.get("output")) if each.get("type") in _HOSTED_CALLS]
            for name in _unlisted(trial, ((each["type"].removesuffix("_call"), each) for each in calls)):
                fix = f"Replace it with a function tool, or let it run in every mode with allow=[{name!r}]."
                trial.note_stop(Stop("miss", f"the provider ran its hosted tool {name} live, in replay. {fix}"))


def _unlisted(trial: TrialControl, tools: Iterable[tuple[str, Mapping[str, Any]]]) -> Iterator[str]:
    """The names of those tools that are hosted, and that the user has not accepted."""
    for spelling, definition in tools:
        kind = _VERSION.sub("", _WORD_START.sub("_", spelling).lower())
        if not _is_hosted(kind, definition):
            continue
        labels = [str(definition[key]) for key in ("server_label", "mcp_server_name", "name") if key in definition]
        names = {spelling, kind, *labels}.union(*(group for group in _SYNONYMS if kind in group))
        if names.isdisjoint(accepted_definitions.union(_accepted.get(trial, ()))) and not is_allowed(trial, names):
            yield labels[0] if labels else kind


def _offered(body: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The kind and the definition of each tool that a request lets the model use."""
    if body.get("web_search_options") is not None:
        yield "web_search_options", {}
    if body.get("tool_choice") in ("none", {"type": "none"}):
        return
    for server in _mappings(body.get("mcp_servers")):
        yield "mcp_servers", server
    bedrock = body.get("toolConfig")
    for tool in _mappings(body.get("tools")) + _mappings(bedrock.get("tools") if isinstance(bedrock, dict) else None):
        if isinstance(kind := tool.get("type"), str):
            yield kind, tool
        elif system := _mappings(tool.get("systemTool")):
            yield str(system[0].get("name")), {}
        elif "name" not in tool:  # Gemini and Bedrock give the kind as a key.
            yield from ((key, {}) for key, value in tool.items() if value is not None)


def _mappings(value: Any) -> list[Mapping[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _is_hosted(kind: str, definition: Mapping[str, Any]) -> bool:
    if kind == "shell":
        return any(place.get("type") != "local" for place in _mappings(definition.get("environment")))
    return definition.get("execution") != "client" and not _NOT_HOSTED.fullmatch(kind)
