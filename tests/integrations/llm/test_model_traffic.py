"""Model traffic stays live, is written down, and can be played back. The model is a script on loopback."""

import asyncio
import contextvars
import itertools
import json
import os
import queue
import struct
import threading
import zlib
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
import requests
from agents.tracing.processors import BackendSpanExporter
from scripted_model import Call, Reply, ScriptedModel
from support.aws import aws, has_true_signature
from support.http_backend import Backend, every_client
from support.http_backend import backend as backend
from support.model_clients import CHAT, HELLO, KEY, STREAMERS, ask, converse, event, gpt, said, stored, suite_of

from replaybox import CassetteMiss, Sandbox, SandboxError, tool
from replaybox._integrations.http.arguments import describe_request
from replaybox._integrations.http.messages import Request, split_url
from replaybox._integrations.llm.limiter import Limiter
from replaybox._integrations.llm.recognition import classify

pytestmark = pytest.mark.usefixtures("project")

CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}


@pytest.fixture
def replay(cassette):
    with Sandbox(cassette, mode="record"):
        pass
    return lambda **options: Sandbox(cassette, mode="replay", **options)


def claude(model):
    return anthropic.Anthropic(base_url=model.url, api_key=KEY, max_retries=0, http_client=httpx2.Client(verify=False))


def kind_of(method, url, body=None, live_hosts=()):
    request = Request(method, *split_url(url), [], b"" if body is None else json.dumps(body).encode())
    body = describe_request(request).get("json")
    return classify(method, request.origin.host, request.origin.port, request.path, body, live_hosts)


@pytest.mark.parametrize(
    ("method", "url", "body"),
    [
        ("GET", "https://api.openai.com/v1/models", None),
        ("POST", "https://api.anthropic.com/v1/sessions", {}),
        ("POST", "https://bedrock-runtime.eu-west-1.amazonaws.com/model/x/invoke", {"text": "hi"}),
        ("POST", "http://gpu.test:8000/v1/chat/completions", CHAT),
        ("POST", "http://gateway.test/openai/deployments/x/chat/completions?api-version=1", {"messages": HELLO}),
        ("POST", "http://gateway.test/v1/responses", {"model": "m", "input": "hi"}),
        ("GET", "http://gateway.test/v1/responses/resp_1", None),
        ("POST", "http://gateway.test/v1/completions", {"model": "m", "prompt": "hi"}),
        ("POST", "http://gateway.test/anthropic/v1/messages?beta=true", CHAT),
        ("POST", "http://gateway.test/v1beta/models/g:streamGenerateContent?alt=sse", CONTENTS),
        ("POST", "http://gateway.test/model/a.b%3A0/converse-stream", {"messages": HELLO}),
        ("POST", "http://localhost:11434/api/chat", CHAT),
        ("POST", "http://localhost:11434/api/generate", {"model": "m", "prompt": "hi"}),
        ("POST", "http://gateway.test/llm", {**CHAT, "max_tokens": 5}),
        ("POST", "http://gpu.test/v1/completions", {"prompt": "hi", "max_tokens": 5}),
        ("POST", "http://gpu.test/completion", {"prompt": "hi", "n_predict": 5}),
        ("POST", "http://gpu.test/v1/messages", {"messages": HELLO, "max_tokens": 5}),
        ("POST", "http://gpu.test/v1/messages", {"model": "m", "messages": [], "previous_message_id": "m1"}),
        ("POST", "http://gpu.test/responses", {"model": "m", "input": "hi", "tools": [], "vendor_option": 1}),
    ],
)
def test_a_models_request_is_recognised(method, url, body):
    assert kind_of(method, url, body) == "model"


@pytest.mark.parametrize(
    ("method", "url", "body"),
    [
        ("POST", "https://chat.test/v1/messages", {"to": "a", "body": "hi"}),
        ("POST", "https://chat.test/v1/messages", {"model": "bulk", "messages": [{"to": "a", "content": "hi"}]}),
        ("POST", "https://chat.test/api/chat", {"channel": "c", "messages": HELLO}),
        ("POST", "https://cars.test/cars", {"model": "T", "input": "x", "prompt": "y"}),
        ("POST", "https://survey.test/v1/responses", {"survey": 1, "input": "yes"}),
        ("POST", "https://survey.test/v1/responses", {"prompt": "How was it?", "answer": "Good"}),
        ("POST", "https://survey.test/surveys/3/responses", {"model": "Civic", "input": "Nice", "rating": 4}),
        ("POST", "https://desk.test/tickets/1/messages", {"model": "Kettle", "messages": [{"role": "customer"}]}),
        ("POST", "https://todo.test/completions", {"task": 1}),
        ("POST", "https://audit.test/conversations", CHAT),
        ("POST", "https://docs.test/files", {"contents": "text"}),
        ("GET", "https://shop.test/v1/chat/completions", None),
        ("GET", "https://api.openai.com.shop.test/v1/models", None),
        ("GET", "https://shop.test/?next=api.openai.com", None),
        ("DELETE", "https://api.openai.com/v1/files/f1", None),
        ("POST", "https://api.openai.com/v1/vector_stores/v/search", {"query": "q"}),
    ],
)
def test_a_tools_request_that_resembles_one_is_not(method, url, body):
    assert kind_of(method, url, body) == "tool"


@every_client
def test_the_model_is_live_in_replay_and_its_words_are_in_the_transcript(fetch, replay, cassette):
    turns = itertools.count()
    with ScriptedModel(lambda chat: f"Reply {next(turns)}") as model:
        for turn, stream in enumerate([False, True]):
            with replay() as box:
                fetch("POST", f"{model.openai_url}/chat/completions", json.dumps({**CHAT, "stream": stream}).encode())
            assert said(box.outcome) == [("user", "Hello"), ("assistant", f"Reply {turn}")]

    assert "Hello" not in cassette.read_text()


def test_a_declared_endpoint_is_a_tool_whatever_its_shape(cassette):
    with ScriptedModel(lambda chat: "Summary") as model:
        for mode in ("record", "replay"):
            with Sandbox(cassette, mode=mode, http={"POST /v1/chat/completions": {"read_only": True}}):
                assert ask(gpt(model)) == "Summary"

    assert len(model.requests) == 1


def test_an_unrecognised_model_is_an_error_until_it_is_in_live_hosts(backend, cassette):
    backend.routes["/brain"] = lambda handler: handler.reply({"choices": [{"message": {"content": "Hi"}}]})

    with pytest.raises(SandboxError, match="live_hosts"), Sandbox(cassette, mode="record"):
        requests.post(f"{backend.url}/brain", json={"messages": HELLO})
    with Sandbox(cassette, mode="replay", live_hosts=backend.address) as box:
        requests.post(f"{backend.url}/brain", json={"messages": HELLO})

    assert (len(backend.seen), said(box.outcome)) == (2, [("user", "Hello"), ("assistant", "Hi")])


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        ({"input": "hi"}, {"object": "response", "output": []}),
        ({"inputs": "hi"}, [{"generated_text": "Hi"}]),
        ({"messages": HELLO}, {"message": {"content": "Hi"}, "done": True, "eval_count": 1}),
    ],
)
def test_no_kind_of_model_is_quietly_recorded_as_a_tool(body, reply, backend, cassette):
    backend.routes["/brain"] = lambda handler: handler.reply(json.dumps(reply).encode())
    with pytest.raises(SandboxError, match="live_hosts"), Sandbox(cassette, mode="record"):
        requests.post(f"{backend.url}/brain", json=body)


@pytest.mark.parametrize("stream", STREAMERS.values(), ids=STREAMERS)
def test_the_first_event_arrives_before_the_second_is_sent(stream, backend, replay):
    arrived = threading.Event()

    def events():
        yield event("Hel")
        yield event("lo" if arrived.wait(5) else " was held back")

    backend.routes["*"] = lambda handler: handler.stream(events())
    with replay() as box:
        stream(f"{backend.url}/v1/chat/completions", CHAT, lambda line: arrived.set())

    assert said(box.outcome)[-1] == ("assistant", "Hello")


def run_once(agent):
    return stored(suite_of(agent).run(mode="live", trials=1, out="run"))[0]


@pytest.mark.parametrize("stream", STREAMERS.values(), ids=STREAMERS)
def test_a_stream_that_is_cut_off_is_an_outage(stream, backend):
    backend.routes["*"] = lambda handler: handler.stream([event("Hel")], whole=False)

    record = run_once(lambda trial: stream(f"{backend.url}/v1/chat/completions", CHAT, str))

    assert (record.verdict, record.cause) == ("unresolved", "outage")


@pytest.mark.parametrize(
    ("replies", "verdict"),
    [([429, 500, "ok"], "passed"), ([429, "wrong"], "failed"), ([529] * 3, "unresolved"), ([400], "failed")],
)
def test_only_a_failure_that_outlasts_the_sdks_retries_is_an_outage(replies, verdict):
    script = iter(replies)
    with ScriptedModel(lambda chat: next(script)) as model:
        assert run_once(lambda trial: ask(gpt(model, retries=2))).verdict == verdict


def test_a_provider_that_is_down_is_an_outage_even_if_the_agent_swallows_it():
    with ScriptedModel(lambda chat: "ok") as model:
        client = gpt(model)

    def agent(trial):
        with suppress(openai.APIConnectionError):
            return ask(client)

    assert run_once(agent).cause == "outage"


def test_an_error_inside_a_stream_is_an_outage(backend):
    overloaded = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"Busy"}}\n\n'
    backend.routes["*"] = lambda handler: handler.stream([overloaded])

    record = run_once(lambda trial: list(claude(backend).messages.create(**CHAT, max_tokens=5, stream=True)))

    assert record.cause == "outage" and "Busy" in record.reason


def _stream_with_claude(model):
    with claude(model).messages.stream(**CHAT, max_tokens=5) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize(
    "talk",
    [
        lambda model: ask(gpt(model)),
        lambda model: list(
            gpt(model).chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
        ),
        lambda model: gpt(model).responses.create(model="m", input="Hello"),
        lambda model: list(gpt(model).responses.create(model="m", input=HELLO, stream=True)),
        lambda model: claude(model).messages.create(**CHAT, max_tokens=5),
        _stream_with_claude,
    ],
)
def test_a_trial_keeps_the_conversation_the_models_name_and_its_tokens(talk, project):
    with ScriptedModel(lambda chat: Reply("Hi there", input_tokens=12, output_tokens=3)) as model:
        record = run_once(lambda trial: talk(model) and "ok")

    assert said(record) == [("user", "Hello"), ("assistant", "Hi there")]
    assert (record.model, record.input_tokens, record.output_tokens) == ("m", 12, 3)
    assert not any(KEY.encode() in file.read_bytes() for file in project.root.rglob("*") if file.is_file())


def frames(*events, kind="chunk"):
    def checked(data):
        return data + struct.pack(">I", zlib.crc32(data))

    named = {":message-type": "event", ":event-type": kind}
    head = b"".join(struct.pack(f">{len(k) + 1}pBH", k.encode(), 7, len(v)) + v.encode() for k, v in named.items())
    bodies = [head + json.dumps(each).encode() for each in events]
    return b"".join(checked(checked(struct.pack(">II", len(each) + 16, len(head))) + each) for each in bodies)


def wrapped(event):
    return {"bytes": b64encode(json.dumps(event).encode()).decode()}


GEMINI = {
    "candidates": [{"content": {"parts": [{"text": "Hm", "thought": True}, {"text": "Hi"}]}}],
    "usageMetadata": {"promptTokenCount": 12, "candidatesTokenCount": 2, "thoughtsTokenCount": 1},
}
BEDROCK = {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]}
USAGE = {"usage": {"inputTokens": 12, "outputTokens": 3}}


@pytest.mark.parametrize(
    ("page", "question", "reply"),
    [
        ("/v1beta/models/m:generateContent", CONTENTS, GEMINI),
        ("/v1beta/models/m:streamGenerateContent", CONTENTS, [GEMINI]),
        ("/model/m/converse", BEDROCK, {"output": {"message": {"content": [{"text": "Hi"}]}}, **USAGE}),
        ("/model/m/converse-stream", BEDROCK, frames({"delta": {"text": "H"}}, {"delta": {"text": "i"}}, USAGE)),
        ("/model/m/invoke-with-response-stream", BEDROCK, frames(wrapped({"delta": {"text": "Hi"}}), wrapped(USAGE))),
        ("/api/chat", CHAT, b'{"message":{"content":"Hi"}}\n{"done":true,"prompt_eval_count":12,"eval_count":3}\n'),
        (
            "/api/generate",
            {"model": "m", "prompt": "Hello"},
            {"response": "Hi", "prompt_eval_count": 12, "eval_count": 3},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_providers_formats_are_read_too(page, question, reply, backend):
    backend.routes["*"] = lambda handler: handler.reply(reply)

    record = run_once(lambda trial: requests.post(backend.url + page, json=question).ok)

    assert said(record) == [("user", "Hello"), ("assistant", "Hi")]
    assert (record.model, record.input_tokens, record.output_tokens) == ("m", 12, 3)


def test_turns_and_calls_are_in_order_and_a_long_conversation_is_stored_once():
    @tool(read_only=True)
    def page(number):
        return f"page {number} " + "x" * 500

    def script(chat):
        return Reply("Reading", [Call("page", number=chat.turn)]) if chat.turn < 20 else "ok"

    with ScriptedModel(script) as model:
        record = run_once(lambda trial: converse(gpt(model), "Hello", {"page": page}))

    assert said(record)[1:] == [("user", "Hello"), *[("assistant", "Reading"), "page"] * 20, ("assistant", "ok")]
    assert json.dumps(record.exchanges).count("page 0 ") == json.dumps(record.exchanges).count("Be brief. " * 20) == 1


def test_a_stopped_trial_makes_no_more_model_requests(backend, replay):
    with ScriptedModel(lambda chat: "ok") as model, pytest.raises(CassetteMiss), replay():
        with suppress(BaseException):
            requests.get(backend.url)
        ask(gpt(model))

    assert model.requests == []


def test_record_model_replays_with_no_server_and_no_key(cassette):
    turns = itertools.count()

    def agent():
        return [ask(gpt(model)), ask(gpt(model)), _stream_with_claude(model)]

    with (
        ScriptedModel(lambda chat: f"Reply {next(turns)}") as model,
        Sandbox(cassette, mode="record", record_model=True),
    ):
        assert agent() == ["Reply 0", "Reply 1", "Reply 2"]
    with Sandbox(cassette, mode="replay", record_model=True) as box:
        assert agent() == ["Reply 0", "Reply 1", "Reply 2"]
    with pytest.raises(CassetteMiss, match="Goodbye"), Sandbox(cassette, mode="replay", record_model=True):
        ask(gpt(model), "Goodbye")

    assert (said(box.outcome)[-1], list(box.outcome.calls)) == (("assistant", "Reply 2"), [])
    assert KEY not in cassette.read_text()


def test_record_model_lends_a_key_to_the_sdks_that_had_one_until_the_last_sandbox_closes(cassette, monkeypatch):
    def agent():
        assert "ANTHROPIC_API_KEY" not in os.environ
        transport = openai.DefaultHttpxClient(verify=False)
        return ask(openai.OpenAI(base_url=model.openai_url, http_client=transport), "It is unused.")

    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ScriptedModel(lambda chat: "ok") as model, Sandbox(cassette, mode="record", record_model=True):
        agent()
    monkeypatch.delenv("OPENAI_API_KEY")
    first, second = (Sandbox(cassette, mode="replay", record_model=True) for _ in range(2))
    elsewhere = contextvars.copy_context()

    elsewhere.run(first.__enter__)
    with second:
        elsewhere.run(first.__exit__, None, None, None)
        assert agent() == "ok"
        assert BackendSpanExporter().api_key is None  # With one, it would upload the conversation.

    assert "OPENAI_API_KEY" not in os.environ


def test_record_model_keeps_each_trials_own_answers(cassette):
    replies = iter(["right", "wrong"])
    with ScriptedModel(lambda chat: next(replies)) as model:
        for mode, index in itertools.product(["record", "replay"], range(2)):
            with Sandbox(cassette, mode=mode, index=index, record_model=True):
                assert ask(gpt(model)) == ["right", "wrong"][index]


def test_200_concurrent_trials_that_mix_replay_and_live_streams_keep_apart(backend):
    together, arrivals = asyncio.Event(), itertools.count(1)

    async def agent(trial):
        async with httpx2.AsyncClient(verify=False) as client:
            order, name = f"{backend.url}/orders/A100", f"trial {trial.index}"
            if trial.index % 2:
                await client.post(order)
            if replaying:
                if next(arrivals) == 200:
                    together.set()
                await together.wait()
            question = {"model": "m", "messages": [{"role": "user", "content": name}], "stream": True}
            await client.post(f"{model.url}/v1/chat/completions", json=question)
            return (await client.get(order)).json()["status"] == ("refunded" if trial.index % 2 else "paid")

    def echo(handler):
        handler.stream(map(event, json.loads(handler.body)["messages"][0]["content"]))

    suite = suite_of(agent, lambda outcome: outcome.output, setup=lambda task: backend.orders.clear(), timeout=60)
    with Backend() as model:
        model.routes["*"], replaying = echo, False
        suite.run(mode="record", trials=2)
        backend.seen.clear()
        replaying = True
        records = stored(suite.run(trials=200, jobs=200, out="run"))

    assert [record.verdict for record in records] == ["passed"] * 200 and backend.seen == []
    for record in records:
        name = f"trial {record.index}"
        assert [each for each in said(record) if isinstance(each, tuple)] == [("user", name), ("assistant", name)]


def test_the_limiter_spaces_turns_evenly_and_refuses_nonsense():
    limiter = Limiter(6)

    assert [round(limiter.delay()) for _ in range(4)] == [0, 10, 20, 30]
    with pytest.raises(SandboxError, match="above 0"):
        Limiter(0)


def test_a_thread_older_than_the_sandbox_reaches_live_hosts_and_nothing_else(backend, replay):
    jobs, results = queue.Queue(), queue.Queue()

    def work():
        while url := jobs.get():
            try:
                results.put(requests.get(url).status_code)
            except SandboxError:
                results.put("refused")

    threading.Thread(target=work, daemon=True).start()
    with Backend() as traces, replay(live_hosts=traces.address):
        for url in (traces.url, backend.url, None):
            jobs.put(url)
        assert [results.get(), results.get()] == [200, "refused"]

    assert backend.seen == []


def test_bedrock_through_boto3_stays_live_with_a_true_signature(backend, replay):
    reply = {"output": {"message": {"role": "assistant", "content": [{"text": "Hi"}]}}, **USAGE}
    backend.routes["*"] = lambda handler: handler.reply(reply, 200 if has_true_signature(handler, "bedrock") else 403)
    bedrock = aws("bedrock-runtime", backend)

    with replay() as box:
        bedrock.converse(modelId="maker.model-v1:0", **BEDROCK)

    assert said(box.outcome) == [("user", "Hello"), ("assistant", "Hi")]


@pytest.mark.parametrize("stream", STREAMERS.values(), ids=STREAMERS)
@pytest.mark.parametrize(("last", "cause"), [(b"", "outage"), (b"data: [DONE]\n\n", "grader")], ids=["cut", "whole"])
def test_a_stream_with_no_length_or_chunks_is_cut_off_if_its_last_event_is_missing(stream, last, cause, backend):
    def until_closed(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + event("o") + last)
        handler.close_connection = True

    backend.routes["*"] = until_closed

    assert run_once(lambda trial: stream(f"{backend.url}/v1/chat/completions", CHAT, str)).cause == cause


def test_a_log_sent_to_a_live_host_does_not_make_good_the_models_failure(backend):
    def agent(trial):
        try:
            return ask(gpt(model))
        finally:
            requests.post(f"{backend.url}/logs", json={})

    with ScriptedModel(lambda chat: 503) as model:
        [record] = stored(suite_of(agent, live_hosts=backend.address).run(mode="live", trials=1, out="run"))

    assert record.cause == "outage"


def test_a_key_that_the_providers_error_quotes_is_not_stored(backend):
    key = "Zq81xT7mW4pL0vB3Kk29"
    backend.routes["*"] = lambda handler: handler.reply({"error": {"message": f"{key} is wrong"}}, 401)

    record = run_once(lambda trial: ask(openai.OpenAI(base_url=f"{backend.url}/v1", api_key=key)))

    assert record.cause == "outage" and key not in Path("run/trials.jsonl").read_text()


def test_a_secret_that_the_model_streams_in_pieces_is_not_stored(backend, cassette, monkeypatch):
    pieces = ["Use Zq81", "xT7m", "W4pL", "0vB3 now"]
    monkeypatch.setenv("SHOP_TOKEN", "Zq81xT7mW4pL0vB3")
    backend.routes["*"] = lambda handler: handler.stream(map(event, pieces))

    def agent(trial=None):
        transport = openai.DefaultHttpxClient(verify=False)
        client = openai.OpenAI(base_url=f"{backend.url}/v1", api_key=KEY, http_client=transport)
        return "".join(each.choices[0].delta.content for each in client.chat.completions.create(**CHAT, stream=True))

    run_once(agent)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, record_model=True):
            assert agent() == "".join(pieces)

    assert "xT7m" not in Path("run/trials.jsonl").read_text() + cassette.read_text()


@pytest.mark.parametrize("api", ["converse", "invoke"])
@pytest.mark.parametrize("pieces", [["Use Zq81", "xT7m", "W4pL", "0vB3 now"], ["Use Zq81xT7mW4pL0vB3 now"]])
def test_a_secret_in_bedrocks_frames_is_not_stored_and_they_still_play(backend, cassette, monkeypatch, api, pieces):
    monkeypatch.setenv("SHOP_TOKEN", "Zq81xT7mW4pL0vB3")
    deltas = [{"contentBlockIndex": 0, "delta": {"text": piece}} for piece in pieces]
    body = frames(*deltas, kind="contentBlockDelta") if api == "converse" else frames(*map(wrapped, deltas))
    backend.routes["*"] = lambda handler: handler.reply(body)
    bedrock = aws("bedrock-runtime", backend)

    def agent(trial=None):
        if api == "converse":
            events = [each["contentBlockDelta"] for each in bedrock.converse_stream(modelId="m.m", **BEDROCK)["stream"]]
        else:
            stream = bedrock.invoke_model_with_response_stream(modelId="m.m", body=json.dumps(BEDROCK))["body"]
            events = [json.loads(each["chunk"]["bytes"]) for each in stream]
        return "".join(each["delta"]["text"] for each in events)

    [exchange] = run_once(agent).exchanges
    with Sandbox(cassette, mode="record", record_model=True):
        agent()
    with Sandbox(cassette, mode="replay", record_model=True):
        played = agent()

    assert played.startswith("Use ") and played.endswith(" now") and "xT7m" not in played
    [line] = [each for each in map(json.loads, cassette.read_text().splitlines()) if "result" in each]
    assert exchange["answer"]["base64"] == line["result"]["base64"] != b64encode(body).decode()
    assert b"xT7m" not in b64decode(line["result"]["base64"])
