"""A model is never replayed as a tool unless the user has said that it is one."""

import json
from pathlib import Path

import pytest
import requests
from support.http_backend import backend as backend
from support.http_backend import every_client
from support.model_clients import CHAT, suite_of

from replaybox import Sandbox, SandboxError, tool

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def model(backend):
    backend.routes["*"] = lambda handler: handler.reply({"choices": [{"message": {"content": "ok"}}]})
    return f"{backend.url}/v1/chat/completions"


@every_client
def test_a_chat_model_inside_a_tool_stops_the_recording_before_it_is_asked(fetch, model, backend, cassette):
    @tool(read_only=True)
    def ask_expert():
        try:
            return fetch("POST", model, json.dumps(CHAT).encode()).status
        except BaseException:
            return "the expert is away"

    with pytest.raises(SandboxError, match=r"always_run=True.*record_model=True"), Sandbox(cassette, mode="record"):
        ask_expert()

    assert backend.seen == []
    assert not any("away" in path.read_text() for path in cassette.parent.glob("*.jsonl"))


@pytest.mark.parametrize(("option", "requests_made"), [("record_model", 1), ("always_run", 2)])
def test_the_user_says_whether_it_is_the_backends_or_the_agents(model, backend, cassette, option, requests_made):
    @tool(read_only=True, **{option: True})
    def ask_expert():
        return requests.post(model, json=CHAT).status_code

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert ask_expert() == 200

    assert len(backend.seen) == requests_made


def test_a_tool_may_embed_its_query(backend, cassette):
    @tool(read_only=True)
    def search():
        return requests.post(f"{backend.url}/v1/embeddings", json={"model": "m", "input": "shoes"}).status_code

    with Sandbox(cassette, mode="record"):
        assert search() == 200


@pytest.mark.parametrize(
    "body",
    [{"question": "User: Hello"}, {"prompt": "Hell"}, {"inputs": "Greet me.", "parameters": {"temperature": 1}}],
    ids=["whole", "a piece", "reworded"],
)
def test_an_endpoint_that_gets_the_prompt_where_no_model_is_asked_must_be_declared(backend, body):
    def agent(trial):
        requests.post(f"{backend.url}/brain", json=body)
        return "ok"

    for mode in ("record", "replay"):
        with pytest.raises(SandboxError, match="was sent the task's prompt"):
            suite_of(agent).run(mode, trials=1)

    assert suite_of(agent, http={"POST /brain": {"read_only": True}}).run("record", trials=1).passed == 1
    assert suite_of(agent, live_hosts=backend.address).run("replay", trials=1).passed == 1


@pytest.mark.parametrize("body", [{"id": "Hell"}, {"prompt": "How was it?"}, {"room": "hall", "temperature": 20}])
def test_an_agent_with_no_model_may_send_anything_else(backend, body):
    suite = suite_of(lambda trial: requests.post(f"{backend.url}/things", json=body) and "ok")

    assert suite.run("record", trials=1).passed == 1


def test_an_agent_may_search_for_its_prompt_before_it_asks_its_model(model, backend):
    def agent(trial):
        requests.get(f"{backend.url}/search", params={"q": trial.prompt})
        return requests.post(model, json=CHAT).json()["choices"][0]["message"]["content"]

    assert suite_of(agent).run("record", trials=1).passed == 1


@pytest.mark.parametrize("asks", [True, False])
def test_the_summary_says_when_no_model_request_was_seen(project, model, asks):
    suite_of(lambda trial: requests.post(model, json=CHAT) and "ok" if asks else "ok").run("record", out=Path("run"))

    assert ("No model request was seen" in project.sandbox("show", "run").stdout) != asks
