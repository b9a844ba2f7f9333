"""What `wrap` promises on every framework. The frameworks are real; the model is scripted."""

import asyncio
import functools
import json
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool
from pydantic_ai import ModelRetry
from scripted_model import Call, ScriptedModel, steps
from support.framework_drivers import FRAMEWORKS, AnthropicRunner, Shop, run

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, tool, wrap

EXAMPLES = Path(__file__).parents[3] / "examples"
OPTIONS = {"get_order": {"read_only": True}}
LOOK = Call("get_order", order_id="A100")
REFUND = steps([LOOK, Call("get_order", order_id="B200")], Call("refund", order_id="A100", amount=42), LOOK)
ANSWER = "A100 is paid | B200 is shipped | refunded 42.0 | A100 is refunded"

every_framework = pytest.mark.parametrize("driver", FRAMEWORKS)
every_style = pytest.mark.parametrize("style", ["sync", "asynchronous", "streaming"])


@pytest.fixture
def model():
    with ScriptedModel(REFUND) as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "refund.jsonl"


def drain(model):
    sent = json.dumps(model.requests)
    model.requests.clear()
    return sent


@every_framework
@every_style
def test_the_model_is_sent_the_same_bytes_unwrapped_recording_and_replaying(driver, style, model, path):
    framework, shop = driver(model), Shop()
    assert run(framework, framework.build(Shop().tools(style)), style) == ANSWER
    unwrapped = drain(model)
    agent = wrap(framework.build(shop.tools(style)), tools=OPTIONS)

    for mode in ("record", "replay"):
        with Sandbox(path, mode=mode) as box:
            assert run(framework, agent, style) == ANSWER
        assert drain(model) == unwrapped
        assert len(shop.ran) == (4 if mode == "record" else 0)
        assert [(call.tool, call.args) for call in box.outcome.writes] == [
            ("refund", {"order_id": "A100", "amount": 42})
        ]
        shop.stop()


@every_framework
@every_style
def test_a_miss_stops_the_trial_and_runs_no_real_tool(driver, style, model, path):
    framework, shop = driver(model), Shop()
    agent = wrap(framework.build(shop.tools(style)), tools=OPTIONS)
    with Sandbox(path, mode="record"):
        run(framework, agent, style)
    shop.ran.clear()
    model.requests.clear()
    model.script = steps([LOOK, Call("refund", order_id="A100", amount=420)], "All done.")

    with pytest.raises(CassetteMiss, match="420"), Sandbox(path, mode="replay"):
        run(framework, agent, style)

    assert shop.ran == []
    assert len(model.requests) == 1


@every_framework
@pytest.mark.parametrize("style", ["sync", "asynchronous"])
def test_a_miss_in_a_suite_is_unresolved_and_other_trials_go_on(driver, style, model, tmp_path):
    framework, shop = driver(model), Shop()
    target = wrap(framework.build(shop.tools(style)), tools=OPTIONS)

    def sync(trial):
        return framework.sync(target)

    async def asynchronous(trial):
        return await framework.asynchronous(target)

    tasks = [Task("refund", "", [lambda outcome: outcome.output == ANSWER])]
    suite = Suite("shop", sync if style == "sync" else asynchronous, tasks, cassettes=tmp_path)
    suite.run(mode="record", trials=1, out=tmp_path / "recorded")
    shop.stop()
    slips = [Call("refund", order_id="A100", amount=420)]
    model.script = lambda chat: slips.pop() if slips else REFUND(chat)

    (task,) = suite.run(mode="replay", trials=3, out=tmp_path / "replayed").tasks

    assert (task.passed, task.failed, task.unresolved) == (2, 0, 1)
    assert shop.ran == []


@every_framework
def test_a_cassette_replays_on_every_other_framework(driver, model, path):
    framework = driver(model)
    with Sandbox(path, mode="record"):
        run(framework, wrap(framework.build(Shop().tools("async")), tools=OPTIONS), "asynchronous")
    # A default that is spelled out is still the same call.
    spelled_out = [Call("get_order", detail=False, order_id=order) for order in ("A100", "B200")]
    model.script = lambda chat: REFUND(chat) if chat.turn else spelled_out

    shop = Shop()
    shop.stop()
    for other in (other(model) for other in FRAMEWORKS if other is not driver):
        with Sandbox(path, mode="replay"):
            assert run(other, wrap(other.build(shop.tools("async")), tools=OPTIONS), "asynchronous") == ANSWER


@every_framework
@pytest.mark.parametrize("style", ["sync", "asynchronous"])
def test_replayed_writes_are_caught_up_through_the_framework_before_a_new_call(driver, style, model, path):
    framework, shop = driver(model), Shop()
    agent = wrap(framework.build(shop.tools(style)), tools=OPTIONS)
    refunding = Call("refund", order_id="A100", amount=42)

    for model.script in (steps(refunding), steps(refunding, LOOK)):
        with Sandbox(path, mode="record", setup=shop.__init__):
            answer = run(framework, agent, style)

    assert answer == "refunded 42.0 | A100 is refunded"
    assert shop.ran == ["refund", "get_order"]


@every_framework
def test_the_original_is_left_unsandboxed(driver, model, path):
    framework, shop = driver(model), Shop()
    original = framework.build(shop.tools())
    assert type(wrap(original, tools=OPTIONS)) is type(original)

    with Sandbox(path, mode="record") as box:
        assert run(framework, original) == ANSWER

    assert list(box.outcome.calls) == []


@every_framework
@pytest.mark.parametrize("wraps", [0, 1, 2])
def test_a_tool_under_the_frameworks_decorator_is_sandboxed_once_however_often_it_is_wrapped(
    driver, wraps, model, path
):
    framework, shop = driver(model), Shop()
    get_order, refund = shop.tools()
    agent = framework.build([tool(get_order, read_only=True), tool(refund)])
    for _ in range(wraps):
        agent = wrap(agent)

    for mode in ("record", "replay"):
        with Sandbox(path, mode=mode) as box:
            assert run(framework, agent) == ANSWER
        assert (len(box.outcome.calls), len(box.outcome.writes)) == (4, 1)
        shop.stop()


@every_framework
def test_options_given_to_wrap_join_a_tools_own(driver, model, path):
    framework, shop = driver(model), Shop()
    get_order, refund = shop.tools()
    agent = framework.build([tool(get_order, read_only=True), tool(refund, name="pay_back")])

    with Sandbox(path, mode="record") as box:
        answer = run(framework, wrap(agent, tools={"refund": {"stub": "pretended", "scope": ()}}))

    assert answer == "A100 is paid | B200 is shipped | pretended | A100 is paid"
    assert [call.tool for call in box.outcome.writes] == ["pay_back"]


@every_framework
def test_a_tools_error_reaches_the_model_in_replay_as_it_does_unwrapped(driver, model, path):
    def cancel(order_id: str) -> str:
        """Cancel an order."""
        ran.append(order_id)
        raise ModelRetry("too late to cancel")

    ran = []
    framework = driver(model)
    model.script = steps(Call("cancel", order_id="A100"))
    expected = run(framework, framework.build([cancel]))

    for mode in ("record", "replay"):
        with Sandbox(path, mode=mode) as box:
            assert run(framework, wrap(framework.build([cancel]))) == expected
        assert "too late" in str(box.outcome.calls[0].error)
    assert len(ran) == 2


@every_framework
def test_arguments_that_the_framework_rejects_are_not_a_miss(driver, model, path):
    framework = driver(model)
    agent = framework.build(Shop().tools())
    with Sandbox(path, mode="record"):
        pass
    model.script = steps(Call("refund", order_id="A100", amount="plenty"))
    expected = run(framework, agent)

    with Sandbox(path, mode="replay"):
        assert run(framework, wrap(agent)) == expected


@every_framework
def test_an_unknown_tool_name_lists_the_tools_found(driver, model):
    with pytest.raises(SandboxError, match=r"no tool named 'get_ordr'. It found 'get_order', 'refund'"):
        wrap(driver(model).build(Shop().tools()), tools={"get_ordr": {"read_only": True}})


@pytest.mark.parametrize(
    ("target", "tools", "message"),
    [
        (42, None, "builtins.int"),
        ([len, "refund"], None, "builtins.str"),
        ([{"google_search": {}}], None, "live in replay:\n  google_search"),
        ([{"type": "function", "function": {"name": "refund"}}], None, "live in replay:\n  refund"),
        (Shop(), None, "Shop"),
        (Shop, None, "the class .*Shop"),
        (Shop().tools(), ["refund"], "maps the name of a tool to its options"),
        (Shop().tools(), {"refund": True}, "maps the name of a tool to its options"),
        (Shop().tools(), {"refund": {"readonly": True}}, "readonly"),
        (Shop().tools(), {"refund": {"ignore": ["reason"]}}, "reason"),
        ([Shop().refund, Shop().refund], None, "different tools named 'refund'"),
    ],
)
def test_a_mistake_in_calling_wrap_is_named(target, tools, message):
    with pytest.raises(SandboxError, match=message):
        wrap(target, tools=tools)


def test_a_dict_names_its_functions_by_their_keys(path):
    class Lookup:
        async def __call__(self, order_id):
            return shop.get_order(order_id)

    shop = Shop()
    original = {"status": shop.get_order, "pay_back": functools.partial(shop.refund, amount=1), "name": Lookup()}
    tools = wrap(original, tools={"status": {"read_only": True}})

    for mode in ("record", "replay"):
        with Sandbox(path, mode=mode) as box:
            answers = [tools["status"]("A100"), tools["pay_back"]("A100"), asyncio.run(tools["name"]("A100"))]
        assert answers == ["A100 is paid", "refunded 1", "A100 is refunded"]
        assert [call.tool for call in box.outcome.calls] == ["status", "pay_back", "name"]
        shop.stop()


def test_wrapping_functions_imports_no_framework():
    code = "import sys, replaybox; replaybox.wrap([abs]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "replaybox._integrations.frameworks" in loaded
    assert not {"agents", "anthropic", "langchain_core", "langgraph", "mcp", "openai", "pydantic_ai"} & set(loaded)


def test_anthropics_hosted_tools_are_named_unless_allowed_to_stay_live(model):
    search = {"type": "web_search_20250305", "name": "web_search"}
    tools = [*AnthropicRunner(model).build(Shop().tools()), search]

    with pytest.raises(SandboxError, match="web_search"):
        wrap(tools)
    assert wrap(tools, tools={"web_search": {"always_run": True}})[-1] == search


def test_anthropics_memory_tool_is_replayed(model, path, tmp_path):
    model.script = steps(Call("memory", command="create", path="/memories/a.txt", file_text="likes tea"))
    answers = []
    for mode in ("record", "replay"):
        tools = wrap([BetaLocalFilesystemMemoryTool(str(tmp_path / mode))])
        with Sandbox(path, mode=mode):
            answers.append(AnthropicRunner(model).sync(tools))

    assert answers[0] == answers[1]
    assert [file.relative_to(tmp_path).parts[0] for file in tmp_path.rglob("a.txt")] == ["record"]


@pytest.mark.parametrize("name", ["anthropic", "langchain", "openai_agents", "pydantic_ai"])
def test_each_frameworks_example_records_and_replays(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES / "frameworks")
    monkeypatch.delitem(sys.modules, "demo_shop", raising=False)
    runpy.run_path(str(EXAMPLES / "frameworks" / f"with_{name}.py"))

    story = "the model saw 'paid | done | refunded', and A100 is refunded"
    assert capsys.readouterr().out.splitlines()[-2:] == [f"record: {story}", f"replay: {story}"]


def test_the_simulated_user_example_passes_conversations_that_it_never_recorded(tmp_path):
    def sandbox(*arguments):
        command = [Path(sys.executable).with_name("sandbox"), *arguments, EXAMPLES / "simulated_user"]
        subprocess.run([*command, "--cassettes", tmp_path], cwd=tmp_path, check=True)

    sandbox("record")
    sandbox("eval", "--json", "run.json")

    tasks = json.loads((tmp_path / "run.json").read_text())["tasks"]
    assert {task["id"]: task["passed"] for task in tasks} == {"free-to-cancel": 8, "backs-out": 8}


@every_framework
@every_style
def test_parallel_calls_on_threads_take_effect_in_the_models_order(driver, style, model, path):
    orders = [f"A{number}" for number in range(12)]
    model.script = steps([Call("refund", order_id=order, amount=1) for order in orders])
    framework = driver(model)
    # Anthropic's async runner takes only async tools.
    agent = wrap(framework.build(Shop().tools(style if driver is AnthropicRunner else "sync")))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for mode in ("record", "replay", "replay"):
            with Sandbox(path, mode=mode) as box:
                run(framework, agent, style)
            assert [call.args["order_id"] for call in box.outcome.writes] == orders
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("driver", [each for each in FRAMEWORKS if each is not AnthropicRunner])
def test_parallel_reads_still_run_side_by_side(driver, model, path):
    both = threading.Barrier(2, timeout=10)

    def get_order(order_id: str) -> str:
        """Look up an order."""
        both.wait()
        return order_id

    model.script = steps([LOOK, Call("get_order", order_id="B200")])
    framework = driver(model)
    with Sandbox(path, mode="record"):
        assert run(framework, wrap(framework.build([get_order]), tools=OPTIONS)) == "A100 | B200"
