"""What counts as each provider's model, whose failure an error is, and what a trial keeps of a reply.

A provider's name is only ever sent to a loopback proxy, which forwards nothing.
"""

import itertools
import json
import uuid
from contextlib import suppress

import httpx
import openai
import pytest
import requests
from support.http_backend import backend as backend
from support.model_clients import CHAT, said, stored, suite_of

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, tool
from replaybox._runs.folders import find_run

pytestmark = pytest.mark.usefixtures("project")

VERTEX = "europe-west4-aiplatform.googleapis.com/v1/projects/p/locations/l"
AGENTS = "bedrock-agent-runtime.eu-west-1.amazonaws.com"
GOES_LIVE = {
    "GET api.openai.com/v1/models": True,
    "POST api.openai.com/v1/images/generations": True,
    "POST acme.cognitiveservices.azure.com/openai/deployments/d/audio/speech": True,
    "GET acme.cognitiveservices.azure.com/openai/responses/r1": True,
    f"POST {AGENTS}/retrieveAndGenerateStream": True,
    f"POST {AGENTS}/agenticRetrieveStream": True,
    f"POST {VERTEX}/publishers/google/models/m:predict": True,
    "POST api.mistral.ai/v1/conversations/c1/restart": True,
    "POST api.cohere.com/v2/rerank": True,
    "DELETE api.openai.com/v1/models/ft:m": False,
    "POST api.anthropic.com/v1/anything_new": False,
    "POST api.anthropic.com/v1/messages/batches": False,
    "POST acme.cognitiveservices.azure.com/documentintelligence/documentModels:build": False,
    f"POST {AGENTS}/knowledgebases/k/retrieve": False,
    f"DELETE {AGENTS}/agents/a/agentAliases/b/memories": False,
    f"DELETE {VERTEX}/models/m": False,
    "POST api.mistral.ai/v1/agents": False,
    "POST desk.example/v1/conversations": False,
}


@pytest.mark.parametrize("request_line", GOES_LIVE)
def test_only_the_models_paths_are_live_in_replay(request_line, backend, cassette):
    method, address = request_line.split()
    with Sandbox(cassette, mode="record"):
        pass

    with httpx.Client(proxy=backend.url, trust_env=False, verify=False) as client:
        with suppress(CassetteMiss), Sandbox(cassette, mode="replay"):
            client.request(method, f"http://{address}", json={})

    assert bool(backend.seen) == GOES_LIVE[request_line]


def conversing(backend):
    numbers = itertools.count()
    backend.routes["/v1/conversations"] = lambda handler: handler.reply(
        {"id": f"conv_{next(numbers)}", "object": "conversation"}
    )
    return openai.OpenAI(api_key="dummy", base_url=f"{backend.url}/v1")


def say_in(client, conversation):
    client.responses.create(model="m", input="Hello", conversation=conversation)
    return "ok"


def test_each_trial_opens_its_own_conversation_behind_a_gateway(backend):
    client = conversing(backend)
    suite = suite_of(lambda trial: say_in(client, client.conversations.create().id))

    assert [suite.run(mode, trials=2).passed for mode in ("record", "replay")] == [2, 2]
    used = [json.loads(each.body)["conversation"] for each in backend.seen if each.target == "/v1/responses"]
    assert len(set(used)) == len(used) == 4


@pytest.mark.parametrize("source", ["constant", "tool", "endpoint"])
def test_a_conversation_that_trials_would_share_is_refused(backend, source):
    client = conversing(backend)
    open_conversation = {
        "constant": lambda: "conv_fixed",
        "tool": tool(lambda: client.conversations.create().id, name="open_conversation"),
        "endpoint": lambda: requests.post(f"{backend.url}/v1/conversations", json={}).json()["id"],
    }[source]

    with pytest.raises(SandboxError, match="conversation"):
        suite_of(lambda trial: say_in(client, open_conversation())).run("record", trials=2, jobs=1)

    assert sum(each.target == "/v1/responses" for each in backend.seen) <= 1


@pytest.mark.parametrize("between", ["tasks", "sandboxes", "readers"])
def test_a_conversation_is_not_shared_in_a_less_direct_way(backend, cassette, between):
    client = conversing(backend)
    backend.routes["/v1/conversations/conv_a"] = lambda handler: handler.reply({"id": "conv_a"})

    with pytest.raises(SandboxError, match=r"trial 0 of \w+ has used it too"):
        if between == "tasks":
            tasks = [Task(name, "", lambda outcome: True) for name in "ab"]
            Suite("s", lambda trial: say_in(client, "conv_a"), tasks).run("record", cassettes="c", trials=1, jobs=1)
        elif between == "readers":
            suite = suite_of(lambda trial: say_in(client, client.conversations.retrieve("conv_a").id))
            suite.run("record", trials=2, jobs=1)
        else:
            for index in range(2):
                with Sandbox(cassette, mode="record", index=index):
                    say_in(client, "conv_a")

    assert sum(each.target == "/v1/responses" for each in backend.seen) == 1


@pytest.mark.parametrize("way", ["own id", "previous response", "restart"])
def test_trials_may_start_from_what_none_of_them_changes(backend, way):
    def agent(trial):
        own = f"/agents/a/agentAliases/b/sessions/{uuid.uuid4()}/text"
        path, body = {
            "own id": (own, {"inputText": "Hello"}),
            "previous response": ("/v1/responses", {"model": "m", "previous_response_id": "resp_1"}),
            "restart": ("/v1/conversations/c/restart", {"inputs": "Hello", "from_entry_id": "e"}),
        }[way]
        return all(requests.post(backend.url + path, json=body).ok for _ in range(2)) and "ok"

    assert [suite_of(agent).run(mode, trials=2).passed for mode in ("record", "replay")] == [2, 2]
    assert len(backend.seen) == 8


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (402, "Insufficient Balance", "outage"),
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low."}, "outage"),
        (400, {"details": [{"reason": "API_KEY_INVALID"}]}, "outage"),
        (403, {"type": "permission_error"}, "outage"),
        (403, {"message": "Your input was flagged."}, "agent-error"),
        (400, {"code": "context_length_exceeded"}, "agent-error"),
        (500, "XML syntax error on line 7: element <parameter> closed by </function>", "agent-error"),
        (500, {"type": "api_error", "message": "error parsing tool call: raw='{]'"}, "agent-error"),
        (500, {"code": 500, "message": "Failed to parse input at pos 3: <tool_call>"}, "agent-error"),
        (500, {"message": "The model produced output that does not match the expected format"}, "agent-error"),
        (500, "EOF", "agent-error"),
        (500, "an error was encountered while running the model: unexpected EOF", "outage"),
        (400, {"code": "ServiceQuotaExceededException"}, "outage"),
        (500, "llama runner process has terminated", "outage"),
    ],
)
def test_an_error_is_the_agents_only_if_it_is_about_what_was_said(backend, status, error, cause):
    backend.routes["*"] = lambda handler: handler.reply({"error": error}, status)
    suite = suite_of(lambda trial: requests.post(f"{backend.url}/api/chat", json=CHAT).raise_for_status())

    assert [record.cause for record in stored(suite.run("record", trials=1, out="run"))] == [cause]


def events(*items):
    return "".join(f"data: {json.dumps(item)}\n\n" for item in items).encode()


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ({"code": "credit_balance_exhausted"}, "outage"),
        ({"code": 502, "message": "Provider returned an error."}, "outage"),
        ({"type": "authentication_error"}, "outage"),
        ("an error was encountered while running the model: unexpected EOF", "outage"),
        ({"code": "context_length_exceeded", "message": "The limit is 512 tokens."}, "grader"),
    ],
)
def test_an_error_inside_a_stream_is_judged_by_its_code(backend, error, cause):
    backend.routes["*"] = lambda handler: handler.reply(events({"error": error}))
    suite = suite_of(lambda trial: requests.post(f"{backend.url}/v1/chat/completions", json=CHAT).text)

    assert [record.cause for record in stored(suite.run("record", trials=1, out="run"))] == [cause]


def text(words):
    return {"type": "text", "text": words}


GEMINI_USAGE = {"total_input_tokens": 7, "total_output_tokens": 2, "total_thought_tokens": 1}
COHERE_META = {
    "billed_units": {"input_tokens": 1, "output_tokens": 1},
    "tokens": {"input_tokens": 7.0, "output_tokens": 3},
}
STEPS = [{"type": "user_input", "content": [text("Hello")]}, {"type": "model_output", "content": [text("Hi there")]}]
FORMATS = {
    "interactions": (
        "/v1beta/interactions",
        {"model": "m", "input": STEPS[:1]},
        {"steps": STEPS, "usage": GEMINI_USAGE},
    ),
    "interactions stream": (
        "/v1beta/interactions",
        {"model": "m", "input": [text("Hello")]},
        events(
            {"event_type": "step.start", "step": {"type": "model_output", "content": [text("Hi")]}},
            {"event_type": "step.delta", "delta": text(" there")},
            {"event_type": "interaction.completed", "interaction": {"steps": STEPS, "usage": GEMINI_USAGE}},
        ),
    ),
    "cohere": ("/v1/chat", {"model": "m", "message": "Hello"}, {"text": "Hi there", "meta": COHERE_META}),
    "cohere stream": (
        "/v1/chat",
        {"model": "m", "message": "Hello"},
        events(
            {"event_type": "text-generation", "text": "Hi there"},
            {"event_type": "stream-end", "response": {"text": "Hi there", "meta": COHERE_META}},
        ),
    ),
    "mistral": (
        "/v1/conversations",
        {"model": "m", "inputs": "Hello"},
        {
            "outputs": [{"type": "message.output", "content": "Hi there"}],
            "usage": {"prompt_tokens": 7, "completion_tokens": 3},
        },
    ),
}


@pytest.mark.parametrize(("path", "body", "reply"), FORMATS.values(), ids=FORMATS)
def test_a_trial_keeps_the_turns_and_tokens(backend, path, body, reply):
    backend.routes["*"] = lambda handler: handler.reply(reply)

    suite = suite_of(lambda trial: requests.post(backend.url + path, json=body).reason)
    [record] = stored(suite.run("record", trials=1, out="run"))

    assert said(record) == [("user", "Hello"), ("assistant", "Hi there")]
    assert (record.input_tokens, record.output_tokens) == (7, 3)


@pytest.mark.parametrize(("path", "reply"), [("/v1/traces", {"partialSuccess": {}}), ("/our/own/log", b"")])
def test_what_is_only_exported_does_not_keep_a_trial_from_being_resumed(backend, path, reply):
    backend.routes["*"] = lambda handler: handler.reply(reply)
    look_up, wanted = tool(lambda name: "ok", name="look_up", read_only=True), ["a"]

    def agent(trial):
        requests.post(backend.url + path, json={"span": uuid.uuid4().hex})
        return look_up(wanted[0])

    suite = suite_of(agent, live_hosts=backend.address)
    suite.run("record", trials=1)
    wanted[0] = "b"
    assert suite.run("replay", trials=1, out="run").unresolved == 1

    assert suite.run("record", resume=find_run("run").folder).passed == 1


def test_a_token_from_a_function_tool_is_real_for_the_model_or_an_error(backend, cassette):
    sign_in = tool(lambda: {"access_token": f"tok-{uuid.uuid4().hex}"}, name="sign_in", read_only=True)

    def agent():
        headers = {"Authorization": f"Bearer {sign_in()['access_token']}"}
        requests.post(f"{backend.url}/v1/chat/completions", json=CHAT, headers=headers)

    with Sandbox(cassette, mode="record"):
        agent()
    with pytest.raises(SandboxError, match="always_run=True"), Sandbox(cassette, mode="replay"):
        agent()

    assert [each.headers["Authorization"].partition("-")[0] for each in backend.seen] == ["Bearer tok"]


def test_a_token_that_only_tools_get_is_not_fetched_in_replay(backend, cassette):
    backend.routes["/token"] = lambda handler: handler.reply({"access_token": f"tok-{uuid.uuid4().hex}"})

    def agent():
        token = requests.post(f"{backend.url}/token", data={"grant_type": "client_credentials"}).json()["access_token"]
        return requests.get(f"{backend.url}/orders/1", headers={"Authorization": f"Bearer {token}"}).json()["status"]

    for mode in ("record", "replay"):
        backend.seen.clear()
        with Sandbox(cassette, mode=mode) as box:
            assert agent() == "paid"

    assert (backend.seen, list(box.outcome.writes)) == ([], [])


def signing_in(backend, issuer, rotates=False):
    """An agent whose client keeps its token, and a function that asks the model with it. Only real tokens work."""
    issued, held = [], []

    def issue(handler):
        issued.append(f"tok-{uuid.uuid4().hex}")
        handler.reply({"access_token": issued[-1]} | ({"refresh_token": f"new-{uuid.uuid4().hex}"} if rotates else {}))

    def answer(handler):
        if handler.path.endswith("/token"):
            return issue(handler)
        handler.reply({}, 200 if handler.headers["Authorization"].removeprefix("Bearer ") in issued else 401)

    def ask(_=None):
        if not held:
            grant = {"grant_type": "refresh_token", "refresh_token": "old-4f9a1c77d2e04b6b"}
            with httpx.Client(proxy=backend.url, trust_env=False, verify=False) as client:
                held.append(client.post(f"http://{issuer}/token", data=grant).json()["access_token"])
        headers = {"Authorization": f"Bearer {held[0]}"}
        return requests.post(f"{backend.url}/v1/chat/completions", json=CHAT, headers=headers).ok

    backend.routes["*"] = answer
    return ask, issued


def test_googles_refresh_token_signs_in_once_for_all_trials_and_their_graders(backend):
    look_up = tool(lambda: "paid", name="look_up", read_only=True)

    for mode, trials in (("record", 1), ("replay", 3)):
        ask, issued = signing_in(backend, "oauth2.googleapis.com")
        suite = Suite("s", lambda trial, ask=ask: ask() and look_up(), [Task("t", "", ask)])

        assert (suite.run(mode, cassettes="c", trials=trials, jobs=1).passed, len(issued)) == (trials, 1)


@pytest.mark.parametrize("why", ["rotates", "declared"])
def test_a_grant_that_is_used_up_or_declared_a_tool_is_never_sent_in_replay(backend, cassette, why):
    options = {"http": {"POST /token": {"name": "issue_token"}}} if why == "declared" else {}
    with Sandbox(cassette, mode="record", **options):
        assert signing_in(backend, "login.example", why == "rotates")[0]()
    backend.seen.clear()

    with pytest.raises(SandboxError, match="live_hosts"), Sandbox(cassette, mode="replay", **options):
        signing_in(backend, "login.example")[0]()

    assert backend.seen == []
