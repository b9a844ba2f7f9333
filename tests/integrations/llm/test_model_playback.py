"""A stored trial's model exchanges reproduce it, and let it be resumed without a second roll of the dice."""

import asyncio
import json
import random
import shutil
import time
from pathlib import Path

import httpx2
import openai
import pytest
import requests
from scripted_model import Call, ScriptedModel
from support.http_backend import backend as backend
from support.model_clients import CHAT, KEY, STREAMERS, ask, converse, event, gpt, said, stored, suite_of

from replaybox._running.repro import reproduce
from replaybox._runs.folders import find_run

pytestmark = pytest.mark.usefixtures("project")


def again(suite, index=0):
    return reproduce(find_run("run"), suite, "t", index)


def order_tools(backend):
    return {"look": lambda id: requests.get(f"{backend.url}/orders/{id}").text}


def test_a_failure_of_a_nondeterministic_model_reproduces_20_times_of_20_with_its_server_stopped(backend):
    dice = random.Random(1)

    def script(chat):
        return dice.choice(["ok", "ok", "wrong"]) if chat.results else Call("look", id=dice.choice("AB"))

    suite = suite_of(lambda trial: converse(gpt(model), trial.prompt, order_tools(backend)))
    with ScriptedModel(script) as model:
        records = stored(suite.run(mode="record", trials=12, jobs=1, out="run"))
    failed = next(record for record in records if record.verdict == "failed")
    backend.seen.clear()

    repeats = [again(suite, failed.index) for _ in range(20)]

    assert {record.verdict for record in records} == {"passed", "failed"}
    assert [(each.difference, each.record.verdict, said(each.record)) for each in repeats] == [
        (None, "failed", said(failed))
    ] * 20
    assert backend.seen == []


def test_a_request_that_now_differs_is_shown():
    suite = suite_of(lambda trial: ask(gpt(model), prompt))
    with ScriptedModel(lambda chat: "ok") as model:
        prompt = "Some background. " * 50 + "Be polite."
        suite.run(mode="record", trials=1, out="run")
        prompt = prompt.replace("polite", "brief")
        record = again(suite).record

    assert (record.cause, len(model.requests)) == ("drift", 1)
    assert all(text in record.detail for text in ("messages.0.content", "Be polite.", "Be brief."))


@pytest.mark.parametrize("stream", STREAMERS.values(), ids=STREAMERS)
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "cut off"])
def test_a_stream_plays_back_through_every_client(stream, whole, backend):
    backend.routes["*"] = lambda handler: handler.stream([event("Hel"), event("lo")], whole=whole)
    suite = suite_of(lambda trial: stream(f"{backend.url}/v1/chat/completions", CHAT, str), lambda outcome: whole)
    [first] = stored(suite.run(mode="record", trials=1, out="run"))

    second = again(suite).record

    assert (second.verdict, second.cause, said(second), len(backend.seen)) == (
        first.verdict,
        first.cause,
        said(first),
        1,
    )
    assert not whole or second.output == first.output


def test_a_resumed_run_makes_no_model_request_twice(backend):
    def script(chat):
        return "ok" if chat.turn == 2 else Call("look", id=f"{chat.prompt}-{chat.turn}" if chat.turn else "A")

    suite = suite_of(lambda trial: converse(gpt(model), str(trial.index), order_tools(backend)))
    with ScriptedModel(script) as model:
        suite.run(mode="record", trials=1)
        model.requests.clear()
        before = [record.cause for record in stored(suite.run(trials=4, out="run"))]
        after = [record.verdict for record in stored(suite.run(mode="record", resume="run"))]

    assert (before, after) == (["", "miss", "miss", "miss"], ["passed"] * 4)
    assert len(model.requests) == len({json.dumps(each) for each in model.requests}) == 12


def test_resuming_after_an_outage_asks_again_only_what_failed():
    replies = iter([429, "first", 503, 503, "ok"])
    suite = suite_of(lambda trial: ask(gpt(model, retries=1), ask(gpt(model, retries=1))))
    with ScriptedModel(lambda chat: next(replies)) as model:
        [stopped] = stored(suite.run(mode="record", trials=1, out="run"))
        repeated = again(suite).record
        [resumed] = stored(suite.run(resume="run"))

    assert (stopped.cause, repeated.cause, resumed.verdict) == ("outage", "outage", "passed")
    assert [each["messages"][0]["content"] for each in model.requests] == ["Hello"] * 2 + ["first"] * 3


def test_a_trial_that_does_not_retrace_its_steps_stays_unresolved(backend):
    suite = suite_of(lambda trial: converse(gpt(model), prompt, order_tools(backend)))
    with ScriptedModel(lambda chat: "ok") as model:
        prompt = "Hello"
        suite.run(mode="record", trials=1)
        model.script = lambda chat: "ok" if chat.results else Call("look", id="A")
        suite.run(trials=1, out="run")
        prompt = "Goodbye"
        [record] = stored(suite.run(mode="record", resume="run"))

    assert (record.verdict, len(model.requests)) == ("unresolved", 2)


def test_a_miss_in_the_middle_of_a_stream_is_resumed_from_the_whole_answer(backend):
    def agent(trial):
        text = ""
        with gpt(model).chat.completions.create(**CHAT, stream=True) as stream:
            for chunk in stream if trial.index else ():
                requests.get(f"{backend.url}/orders/A")
                text += chunk.choices[0].delta.content
        return text

    def events():
        yield event("o")
        time.sleep(0.05)
        yield event("k")

    backend.routes["/v1/chat/completions"] = lambda handler: handler.stream(events())
    backend.openai_url, model, suite = f"{backend.url}/v1", backend, suite_of(agent)
    suite.run(mode="record", trials=1)
    assert stored(suite.run(trials=2, out="run"))[1].cause == "miss"

    assert stored(suite.run(mode="record", resume="run"))[1].output == "ok"


def test_parallel_requests_play_back_in_any_order_and_one_that_failed_is_still_an_outage():
    async def agent(trial):
        http = openai.DefaultAsyncHttpxClient(verify=False)
        async with openai.AsyncOpenAI(
            base_url=model.openai_url, api_key=KEY, max_retries=0, http_client=http
        ) as client:
            asked = (
                client.chat.completions.create(model="m", messages=[{"role": "user", "content": q}]) for q in questions
            )
            replies = await asyncio.gather(*asked, return_exceptions=True)
        return "ok" if [reply.choices[0].message.content for reply in replies] == questions else "mixed up"

    def script(chat):
        time.sleep(0.05 * (chat.prompt != "b"))
        return 500 if chat.prompt == "b" and len(model.requests) <= 3 else chat.prompt

    suite, questions = suite_of(agent), ["a", "b", "c"]
    with ScriptedModel(script) as model:
        [stopped] = stored(suite.run(mode="record", trials=1, out="run"))
        questions.reverse()
        [resumed] = stored(suite.run(resume="run"))

    assert (stopped.cause, resumed.verdict, len(model.requests)) == ("outage", "passed", 4)


def test_a_secret_and_the_trials_folder_in_a_prompt_do_not_prevent_a_repro(monkeypatch, project):
    def agent(trial):
        return ask(gpt(model), f"Use {token} in {trial.dir}").endswith(str(trial.dir)) and "ok"

    suite, token = suite_of(agent), "real-Zq81xT7mW4pL0vB3"
    monkeypatch.setenv("SHOP_TOKEN", token)
    with ScriptedModel(lambda chat: chat.prompt) as model:
        suite.run(mode="record", trials=1, out="run")
    assert not any(token.encode() in file.read_bytes() for file in project.root.rglob("*") if file.is_file())
    monkeypatch.delenv("SHOP_TOKEN")
    token = "dummy"

    assert again(suite).record.verdict == "passed"


def test_a_trial_that_timed_out_waiting_for_the_model_does_so_again():
    suite = suite_of(lambda trial: ask(gpt(model)), timeout=0.3)
    with ScriptedModel(lambda chat: time.sleep(0.8) or "ok") as model:
        [first] = stored(suite.run(mode="record", trials=1, out="run"))

        assert (first.cause, again(suite).record.cause) == ("timeout", "timeout")


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_the_limit_on_model_requests_is_shared_by_trials_and_its_wait_is_not_their_time(is_async):
    arrivals, client = [], httpx2.AsyncClient(verify=False)

    async def async_agent(trial):
        return (await client.post(f"{model.openai_url}/chat/completions", json=CHAT)).is_success and "ok"

    def sync_agent(trial):
        return requests.post(f"{model.openai_url}/chat/completions", json=CHAT).ok and "ok"

    suite = suite_of(async_agent if is_async else sync_agent, timeout=1, isolated=True)
    with ScriptedModel(lambda chat: arrivals.append(time.monotonic()) or "ok") as model:
        start = time.monotonic()
        records = stored(suite.run(mode="live", trials=8, requests_per_minute=360, out="run"))

    assert [record.verdict for record in records] == ["passed"] * 8
    assert all(arrival - start >= turn / 6 for turn, arrival in enumerate(sorted(arrivals)))


def test_in_live_mode_an_agent_that_raises_on_a_backends_503_had_an_outage(backend):
    suite = suite_of(lambda trial: requests.get(f"{backend.url}/status/{(503, 404)[trial.index]}").raise_for_status())

    assert [record.cause for record in stored(suite.run(mode="live", trials=2, out="run"))] == ["outage", "agent-error"]


def test_the_sdk_example_passes_from_its_cassettes_and_reproduces(project, monkeypatch):
    examples = Path(__file__).parents[3] / "examples"
    shutil.copytree(examples / "sdk_agent", project.root / "examples/sdk_agent")
    shutil.copy(examples / "scripted_model.py", project.root / "examples")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    # The example turns to a real provider if it finds a key. Even then no request may leave this machine.
    with ScriptedModel(lambda chat: 400) as model:
        project.sandbox("eval", "examples/sdk_agent", "-n", 2, code=0)
        nowhere = {"ANTHROPIC_BASE_URL": model.url, "OPENAI_BASE_URL": model.openai_url}
        shown = project.sandbox("repro", "last", "redirect-anthropic", 1, env=nowhere, code=0).stdout

    assert "Reproduced" in shown and "5 High Street" in shown and model.requests == []


def test_repro_lends_a_key_only_to_the_sdks_that_had_one(project, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with ScriptedModel(lambda chat: "ok") as model:
        project.write(
            "suite.py",
            f"""
            import os, httpx2
            from replaybox import Suite, Task

            key, name = os.environ["OPENAI_API_KEY"], "claude" if os.environ.get("ANTHROPIC_API_KEY") else "gpt"
            def agent(trial):
                httpx2.post("{model.openai_url}/chat/completions", json={CHAT} | {{"model": name}})
            suite = Suite("s", agent, [Task("t", "Hello", [lambda outcome: True])])
            """,
        )
        project.sandbox("eval", "suite.py", "--record", "-n", 1, env={"OPENAI_API_KEY": KEY}, code=0)

    assert "Reproduced" in project.sandbox("repro", "last", "t", 0, code=0).stdout
