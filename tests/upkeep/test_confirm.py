"""`sandbox confirm` plays a run's trials on the backend, and takes back the verdicts that rested on a false answer."""

import json
import uuid
from pathlib import Path

import pytest
from mcp import Client
from openai import OpenAI
from scripted_model import Call, ScriptedModel
from support.mcp_shop import Shop, status
from support.upkeep_suites import Upkeep, until_done

from replaybox import tool


@pytest.fixture
def upkeep(project, monkeypatch):
    return Upkeep(project, monkeypatch)


@pytest.fixture
def tools(store, upkeep):
    upkeep.define(setup=store.reset, snapshot=store.state)
    return store.tools()


def scores(run):
    result = json.loads(Path(run, "result.json").read_text())
    return result["passed"], result["failed"], result["unresolved"]


def test_true_trials_agree_identical_ones_are_made_once_and_nothing_is_changed(upkeep, store, tools):
    def take():
        return tools.look("a"), tools.take("a", "broken"), tools.look("a")

    run = upkeep.replayed(take, take, take, lambda: tools.look("b"))
    files = [upkeep.cassette, run / "trials.jsonl"]
    before, store.setups, store.writes = [path.read_bytes() for path in files], 0, 0

    assert "4 of 4 trials agree" in upkeep.confirm(run, code=0)
    assert (store.setups, store.writes) == (2, 1)
    assert [path.read_bytes() for path in files] == before


def test_a_trial_that_differs_is_unresolved_until_it_is_continued_on_the_backend(upkeep, store, tools):
    def buy_if_cheap():
        return tools.take("a") if tools.look("a")["price"] < 6 else "too dear"

    upkeep.grade_with(lambda outcome: outcome["stock"]["a"] == 9)
    run = upkeep.replayed(buy_if_cheap, buy_if_cheap)
    store.price, store.writes = 7, 0

    output = upkeep.confirm(run, code=1)

    assert "look(item='a') differs" in output
    assert "the trial had 5, live 7" in output
    assert "--resume last --record" in output
    assert (scores(run), store.writes) == ((0, 0, 2), 0)
    assert "2 differ" in upkeep.confirm(run, code=1)
    assert upkeep.suite.run("replay", resume=run).unresolved == 2
    assert upkeep.suite.run("record", resume=run).failed == 2
    assert "2 of 2 trials agree" in upkeep.confirm(run, code=0)


def test_the_model_is_played_back_and_is_asked_again_only_after_the_difference(upkeep, store, tools):
    def script(chat):
        return Call("look", item="ab"[chat.turn]) if chat.turn < 2 else " ".join(chat.results)

    def agent():
        messages = [{"role": "user", "content": "Go."}]
        while True:
            message = client.chat.completions.create(model="m", messages=messages).choices[0].message
            if not message.tool_calls:
                return message.content
            [call] = message.tool_calls
            result = json.dumps(tools.look(**json.loads(call.function.arguments)))
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]

    with ScriptedModel(script) as model, OpenAI(base_url=model.openai_url, api_key="none") as client:
        run = upkeep.replayed(agent, agent)
        model.requests.clear()
        upkeep.confirm(run, code=0)
        upkeep.define(setup=lambda task: (store.reset(), store.stock.update(b=3)), snapshot=store.state)
        assert "look(item='b') differs" in upkeep.confirm(run, code=1)
        assert model.requests == []

        assert upkeep.suite.run("record", resume=run).passed == 2
        assert [json.loads(each["messages"][-1]["content"])["left"] for each in model.requests] == [3, 3]


def test_a_tool_whose_code_has_changed_since_the_run_is_compared(upkeep, store):
    upkeep.define(setup=store.reset, snapshot=store.state)
    tools = {"price": tool(lambda: 5, name="price", read_only=True)}
    run = upkeep.replayed(lambda: tools["price"]())
    tools["price"] = tool(lambda: abs(-5), name="price", read_only=True)
    upkeep.confirm(run, code=0)
    tools["price"] = tool(lambda: 6, name="price", read_only=True)

    assert "the trial had 5, live 6" in upkeep.confirm(run, code=1)


def test_a_false_scope_is_found_though_every_recorded_line_is_true(upkeep, store):
    upkeep.define(setup=store.reset)
    look, take = tool(store.look, read_only=True, scope="prices"), tool(store.take, scope="stock")
    upkeep.record(lambda: look("a"), lambda: take("a"))
    upkeep.command("verify", code=0)
    run = upkeep.play("replay", lambda: (take("a"), look("a")), lambda: look("a")).run

    assert "the trial had 10, live 9" in upkeep.confirm(run, code=1)
    assert scores(run) == (1, 0, 1)


def test_a_final_state_that_no_answer_showed_is_compared(upkeep, store, tools):
    upkeep.grade_with(lambda outcome: not outcome["done"])
    run = upkeep.replayed(lambda: tools.take("a"))
    store.polls_needed = -1

    assert "the final state differs" in upkeep.confirm(run, code=1)
    assert upkeep.suite.run("record", resume=run).failed == 1


def test_the_verdict_is_compared_and_a_judge_is_not_paid_again(upkeep, store, tools):
    judged = []

    def judge(outcome):
        judged.append(outcome)
        return True

    judge.slow = True
    upkeep.grade_with(judge, lambda outcome: store.report == "fine")
    run = upkeep.replayed(lambda: tools.look("a"))
    judged.clear()
    upkeep.confirm(run, code=0)
    store.report = "poor"

    assert "the verdict differs" in upkeep.confirm(run, code=1)
    assert judged == []


def test_generated_ids_fresh_keys_and_slower_jobs_are_no_difference(upkeep, store, tools):
    def work():
        tools.read_ticket(tools.open_ticket()["ticket_id"])
        return tools.take("a", uuid.uuid4().hex), until_done(tools.job)

    run = upkeep.replayed(work)
    for store.polls_needed in (0, 6):
        upkeep.define(setup=store.reset)
        upkeep.confirm(run, code=0)


def test_with_no_setup_reads_are_compared_and_no_write_is_sent(upkeep, store):
    upkeep.define(snapshot=store.state)
    tools = store.tools()
    run = upkeep.replayed(lambda: (tools.look("b"), tools.take("a"), tools.look("a")))

    assert "with no `setup`" in upkeep.confirm(run, code=3)
    assert scores(run) == (1, 0, 0)
    store.price = 6
    assert "look(item='b') differs" in upkeep.confirm(run, code=1)
    assert store.writes == 1


def test_an_outage_and_a_trial_with_no_verdict_are_unchecked(upkeep, store, tools):
    upkeep.record(lambda: tools.look("a"))
    run = upkeep.play("replay", lambda: tools.look("a"), lambda: tools.look("b")).run
    assert "1 of 2 trials agree with the backend, 1 unchecked" in upkeep.confirm(run, code=3)
    store.down = True

    assert "outage" in upkeep.confirm(run, "--sample", "1", code=3)
    assert scores(run) == (1, 0, 1)


def test_task_and_sample_choose_the_trials(upkeep, store, tools):
    upkeep.define(tasks=("t", "u"), setup=store.reset)
    run = upkeep.replayed(lambda: tools.look("a"), lambda: tools.look("b"))

    assert "2 of 2 trials" in upkeep.confirm(run, "--task", "u", code=0)
    assert "3 of 3 trials" in upkeep.confirm(run, "--sample", "3", code=0)
    assert "no task 'v'" in upkeep.confirm(run, "--task", "v", code=2)


def test_a_live_run_is_refused(upkeep, tools):
    assert "nothing to confirm" in upkeep.confirm(upkeep.play("live", lambda: tools.look("a")).run, code=2)


def test_calls_of_an_mcp_server_are_compared(upkeep, tmp_path):
    shop = Shop(tmp_path / "log")
    upkeep.define(setup=shop.reset, mcp={"open_ticket": {"volatile": "ticket_id"}})
    with shop.over_http() as url:

        async def work():
            async with Client(url) as client:
                ticket = (await client.call_tool("open_ticket")).structured_content
                await client.call_tool("has_ticket", ticket)
                await client.call_tool("refund", {"order_id": "A100"})
                return await status(client), await status(client, "B200")

        run = upkeep.replayed(work)
        shop.reset()
        upkeep.confirm(run, code=0)
        assert shop.orders["A100"] == "refunded"
        upkeep.define(setup=lambda task: (shop.reset(), shop.orders.update(B200="lost")), mcp=upkeep.suite.settings.mcp)

        assert "get_order(order_id='B200'" in upkeep.confirm(run, code=1)
        assert upkeep.suite.run("record", resume=run).passed == 1


def test_a_list_in_another_order_differs_and_the_option_for_that_is_named(upkeep, tools):
    names = ["customers", "orders"]
    run = upkeep.replayed(tool(lambda: {"tables": names}, name="list_tables", read_only=True))
    names.reverse()
    assert 'add unordered=["tables"]' in upkeep.confirm(run, code=1)
