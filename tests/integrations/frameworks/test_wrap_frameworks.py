"""What `wrap` does with each framework's own features. The frameworks are real; the model is scripted."""

import asyncio
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import agents
import pydantic_ai
import pytest
from agents.editor import ApplyPatchOperation
from agents.tool import ShellActionRequest, ShellCallData, ShellCommandRequest
from agents.tool_context import ToolContext
from langchain.agents.middleware import AgentMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, StructuredTool, Tool
from langchain_core.tools import tool as langchain_tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command, interrupt
from pydantic_ai.capabilities import Capability, WebSearch
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR
from scripted_model import Call, Reply, ScriptedModel, steps
from support.framework_drivers import PROMPT, LangChain, OpenAIAgents, PydanticAI, Shop, async_openai, run
from support.releases import needs

from replaybox import Sandbox, SandboxError, tool, wrap

LOOK = Call("get_order", order_id="A100")
READ = {"get_order": {"read_only": True}}


@pytest.fixture
def model():
    with ScriptedModel(steps(LOOK)) as server:
        yield server


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def replayed(tmp_path, shop, model):
    """Record `act`, stop the shop and replay it. Gives the answer and the names of the tools that were called."""

    def record_and_replay(act):
        seen = []
        for mode in ("record", "replay"):
            with Sandbox(tmp_path / "cassette.jsonl", mode=mode) as box:
                answer = act()
            seen.append((answer, [call.tool for call in box.outcome.calls]))
            assert bool(shop.ran) == (mode == "record")
            shop.stop()
            # A live model words things anew and makes up new call ids in every trial.
            model.script = reworded(model.script)
        assert seen[0] == seen[1]
        return seen[1]

    return record_and_replay


def reworded(script):
    return lambda chat: Reply("One moment.", [step]) if isinstance(step := script(chat), Call) else step


def graph_of(**nodes):
    return StateGraph(MessagesState).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes))).compile()


@dataclass
class Price:
    amount: Decimal


@pytest.mark.parametrize("driver", [OpenAIAgents, PydanticAI, LangChain])
def test_an_answer_keeps_its_type_so_the_model_sees_the_same_text(driver, model, shop, replayed):
    def get_order(order_id: str) -> Price:
        """Price an order."""
        shop.get_order(order_id)
        return Price(Decimal("4.20"))

    framework = driver(model)
    agent = framework.build([get_order])
    expected = framework.sync(agent)

    assert replayed(lambda: framework.sync(wrap(agent))) == (expected, ["get_order"])


@pytest.mark.parametrize("sandboxing", ["wrap", "tool"])
@pytest.mark.parametrize(
    ("driver", "context"),
    [
        (OpenAIAgents, ToolContext),
        (OpenAIAgents, agents.RunContextWrapper[None]),
        (OpenAIAgents, "agents.RunContextWrapper[None]"),
        (PydanticAI, pydantic_ai.RunContext[None]),
        (PydanticAI, "pydantic_ai.RunContext[None]"),
        (LangChain, ToolRuntime),
        (LangChain, RunnableConfig),
        (LangChain, Annotated[str, InjectedToolCallId]),
        (LangChain, Annotated[dict, InjectedState]),
        (LangChain, Annotated[list, InjectedState("messages")]),
    ],
)
def test_an_injected_context_reaches_the_tool_but_not_the_key(driver, context, sandboxing, model, shop, replayed):
    def get_order(given: context, order_id: str) -> str:
        """Look up an order."""
        assert given
        return shop.get_order(order_id)

    framework = driver(model)
    agent = wrap(framework.build([get_order])) if sandboxing == "wrap" else framework.build([tool(get_order)])

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])


def test_arguments_that_only_look_like_contexts_stay_in_the_key(tmp_path):
    class RunContext(str):
        pass

    @tool(read_only=True)
    def greet(
        ctx: RunContext,
        config: dict,
        user: Annotated[str, InjectedToolArg],
        cart: Annotated[int, InjectedState("cart")],
    ):
        return "hello"

    with Sandbox(tmp_path / "cassette.jsonl", mode="record") as box:
        greet("a", {"callbacks": []}, "b", 3)

    assert list(box.outcome.calls[0].args) == ["ctx", "config", "user", "cart"]


# OpenAI Agents SDK


@pytest.mark.parametrize("link", [lambda agent: agent, agents.handoff])
def test_agents_in_a_cycle_of_handoffs_are_all_sandboxed(link, model, shop, replayed):
    framework = OpenAIAgents(model)
    get_order, refund = shop.tools()
    triage = framework.build([get_order], "triage")
    billing = framework.build([refund], "billing", handoffs=[link(triage)])
    triage.handoffs.append(link(billing))
    refunding = Call("refund", order_id="A100", amount=1)
    model.script = steps(Call("transfer_to_billing"), refunding, Call("transfer_to_triage"), LOOK)
    agent = wrap(triage, tools={**READ, "refund": {"scope": "orders"}})

    answer, called = replayed(lambda: framework.sync(agent))

    assert answer.endswith("A100 is refunded")
    assert called == ["refund", "get_order"]


def test_an_agent_used_as_a_tool_keeps_its_model_live_and_its_tools_sandboxed(model, shop, replayed):
    framework = OpenAIAgents(model)
    clerk = framework.build(shop.tools(), "clerk", instructions="clerk")
    agent = wrap(framework.build([clerk.as_tool("ask_clerk", "Ask the clerk.")]), tools=READ)
    model.script = lambda chat: steps(LOOK if chat.system else Call("ask_clerk", input="Status?"))(chat)

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])
    assert [request.get("instructions") for request in model.requests].count("clerk") == 4


def test_options_on_an_agent_used_as_a_tool_record_it_whole(model, shop, replayed):
    framework = OpenAIAgents(model)
    clerk = framework.build(shop.tools(), "clerk", instructions="clerk")
    agent = wrap(
        framework.build([clerk.as_tool("ask", "Ask the clerk.")]),
        tools={"ask": {"read_only": True, "record_model": True}},
    )
    model.script = lambda chat: steps(LOOK if chat.system else Call("ask", input="Status?"))(chat)

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["ask"])


def test_different_tools_of_one_name_do_not_share_answers(model, shop, replayed):
    framework, other = OpenAIAgents(model), Shop()
    other.orders["A100"] = "archived"
    archive = framework.build(other.tools(), "archive")
    agent = wrap(framework.build(shop.tools(), handoffs=[archive]), tools=READ)
    model.script = steps(LOOK, Call("transfer_to_archive"), LOOK)

    answer, called = replayed(lambda: framework.sync(agent))

    assert answer.startswith("A100 is paid") and answer.endswith("A100 is archived")
    assert called == ["support.get_order", "archive.get_order"]


def test_a_hand_built_function_tool_is_matched_on_its_json(model, shop, replayed):
    async def handler(context, text):
        return shop.get_order(**json.loads(text))

    schema = {"type": "object", "properties": {"order_id": {"type": "string"}}}
    framework = OpenAIAgents(model)
    agent = wrap(framework.build([agents.FunctionTool("get_order", "", schema, handler)]), tools=READ)

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])


def test_custom_shell_and_patch_tools_are_sandboxed(shop, replayed):
    class Editor:
        def delete_file(self, operation):
            return shop.get_order(operation.path)

    custom, shell, patch = wrap(
        [
            agents.CustomTool("query", "", lambda context, text: shop.get_order(text)),
            agents.ShellTool(lambda request: shop.get_order(*request.data.action.commands)),
            agents.ApplyPatchTool(Editor()),
        ]
    )

    async def use_all():
        call_id = str(len(shop.orders or ""))
        operation = ApplyPatchOperation("delete_file", "A100")
        if hasattr(operation, "call_id"):  # Older releases have none.
            operation.call_id = call_id
        return [
            await custom.on_invoke_tool(None, "A100"),
            await shell.executor(ShellCommandRequest(None, ShellCallData(call_id, ShellActionRequest(["B200"])))),
            await patch.editor.delete_file(operation),
        ]

    answers = ["A100 is paid", "B200 is shipped", "A100 is paid"]
    assert replayed(lambda: asyncio.run(use_all())) == (answers, ["query", "shell", "apply_patch"])


def openai_with_search(model):
    framework = OpenAIAgents(model)
    return framework.build([], handoffs=[framework.build([agents.WebSearchTool()], "researcher")])


@pytest.mark.parametrize(
    "build",
    [
        openai_with_search,
        lambda model: PydanticAI(model).build([], capabilities=[WebSearch()]),
        lambda model: LangChain(model).build([{"type": "web_search"}]),
        lambda model: graph_of(ask=LangChain(model).llm.bind_tools([Shop().tools()[0], {"type": "web_search"}])),
    ],
)
def test_a_hosted_tool_is_named_before_the_run_unless_allowed_to_stay_live(build, model):
    agent = build(model)
    with pytest.raises(SandboxError, match=r"live in replay:\n  web_search: [^\n]*\nReplace"):
        wrap(agent)
    assert type(wrap(agent, tools={"web_search": {"always_run": True}})) is type(agent)


def pydantic_with_search(model):
    provider = OpenAIProvider(openai_client=async_openai(model))
    return pydantic_ai.Agent(OpenAIResponsesModel("scripted", provider=provider), capabilities=[WebSearch()])


@pytest.mark.parametrize(
    ("driver", "build"),
    [
        (OpenAIAgents, lambda model: OpenAIAgents(model).build([agents.WebSearchTool()])),
        (PydanticAI, pydantic_with_search),
        (LangChain, lambda model: LangChain(model).build([{"type": "web_search"}])),
    ],
)
def test_a_hosted_tool_stays_live_only_in_the_trials_of_the_agent_that_may_use_it(driver, build, cassette):
    with ScriptedModel(lambda conversation: Reply("Found.")) as model:
        agent = build(model)
        allowed = wrap(agent, tools={"web_search": {"always_run": True}})

        with Sandbox(cassette, mode="replay", state={}):
            assert "Found." in str(run(driver(model), allowed))
        with pytest.raises(SandboxError, match="hosted tool web_search"), Sandbox(cassette, mode="replay", state={}):
            run(driver(model), agent)


# Pydantic AI


class HandMadeToolset(AbstractToolset):
    id = None

    def __init__(self, shop):
        self.shop = shop

    async def get_tools(self, ctx):
        definition = pydantic_ai.ToolDefinition(name="get_order")
        made = ToolsetTool(toolset=self, tool_def=definition, max_retries=1, args_validator=TOOL_SCHEMA_VALIDATOR)
        return {"get_order": made}

    async def call_tool(self, name, tool_args, ctx, tool):
        return self.shop.get_order(**tool_args)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("get_order", lambda shop: {"toolsets": [FunctionToolset(shop.tools(), id="shop", instructions="Be kind.")]}),
        ("eu_get_order", lambda shop: {"toolsets": [FunctionToolset(shop.tools()).prefixed("eu")]}),
        ("look", lambda shop: {"toolsets": [FunctionToolset(shop.tools()).renamed({"look": "get_order"})]}),
        ("get_order", lambda shop: {"toolsets": [lambda ctx: FunctionToolset(shop.tools())]}),
        ("get_order", lambda shop: {"toolsets": [HandMadeToolset(shop)]}),
        ("get_order", lambda shop: {"capabilities": [Capability(tools=shop.tools(), instructions="Be kind.")]}),
    ],
)
def test_tools_from_any_kind_of_toolset_are_sandboxed_under_the_models_name(name, settings, model, shop, replayed):
    framework = PydanticAI(model)
    model.script = steps(Call(name, order_id="A100"))
    original = framework.build([], **settings(shop))
    framework.sync(original)
    agent = wrap(original, tools={name: {"read_only": True}})

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", [name])
    assert model.requests[:2] == model.requests[2:4]


def test_a_capability_that_is_loaded_on_demand_is_sandboxed(model, shop, replayed):
    framework = PydanticAI(model)
    orders = Capability(id="orders", description="Orders.", tools=shop.tools(), defer_loading=True)
    loading = Call("load_capability", id="orders")
    model.script = lambda chat: "Done." if "A100 is paid" in chat.results else LOOK if chat.turn else loading
    original = framework.build([], capabilities=[orders])
    framework.sync(original)
    unwrapped = len(model.requests)

    assert replayed(lambda: framework.sync(wrap(original, tools=READ))) == ("Done.", ["get_order"])
    assert model.requests[:unwrapped] == model.requests[unwrapped : 2 * unwrapped]


def test_toolsets_given_to_one_run_are_sandboxed_and_output_tools_are_not(model, shop, replayed):
    agent = wrap(PydanticAI(model).build([], output_type=Price))
    model.script = steps(LOOK, Call("final_result", amount="4.20"))

    answer = replayed(lambda: agent.run_sync(PROMPT, toolsets=[FunctionToolset(shop.tools())]).output)

    assert answer == (Price(Decimal("4.20")), ["get_order"])


def test_a_tool_added_to_the_copy_is_sandboxed_and_absent_from_the_original(model, shop, replayed):
    framework = PydanticAI(model)
    original = framework.build([])
    agent = wrap(original)
    agent.tool_plain(shop.tools()[0])

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])
    assert original.toolsets[0].tools == {}


def test_a_tool_that_delegates_to_a_wrapped_agent_keeps_its_model_live(model, shop, replayed):
    framework = PydanticAI(model)
    clerk = wrap(framework.build(shop.tools(), instructions="clerk"))

    async def ask_clerk() -> str:
        return (await clerk.run("Status?")).output

    agent = wrap(framework.build([ask_clerk]), tools={"ask_clerk": {"always_run": True}})
    model.script = lambda chat: steps(LOOK if chat.system else Call("ask_clerk"))(chat)

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["ask_clerk", "get_order"])


# LangChain and LangGraph


@pytest.mark.parametrize("style", ["sync", "asynchronous"])
@pytest.mark.parametrize("kind", ["subclass", "async subclass", "single input"])
def test_each_kind_of_langchain_tool_keeps_its_schema_and_is_replayed(kind, style, model, shop, replayed):
    class GetOrder(BaseTool):
        name: str = "get_order"
        description: str = "Look up an order."

        def _run(self, order_id: str, run_manager=None) -> str:
            return shop.get_order(order_id)

    class AsyncGetOrder(GetOrder):
        async def _arun(self, order_id: str, run_manager=None) -> str:
            return shop.get_order(order_id)

    single = Tool("get_order", lambda text: shop.get_order(text), "Look up an order.")
    original = {"subclass": GetOrder(), "async subclass": AsyncGetOrder(), "single input": single}[kind]
    framework = LangChain(model)
    tools = wrap([original], tools=READ)

    assert convert_to_openai_tool(tools[0]) == convert_to_openai_tool(original)
    assert replayed(lambda: run(framework, framework.build(tools), style)) == ("A100 is paid", ["get_order"])


def test_a_tools_function_and_coroutine_are_one_tool(shop, replayed):
    async def coroutine(order_id: str, detail: bool = False) -> str:
        return shop.get_order(order_id)

    both = wrap(StructuredTool.from_function(shop.get_order, coroutine), tools=READ)

    answers, _ = replayed(lambda: [both.invoke({"order_id": "A100"}), asyncio.run(both.ainvoke({"order_id": "B200"}))])

    assert answers == ["A100 is paid", "B200 is shipped"]


def hand_written_node(framework, tools):
    by_name = {each.name: each for each in tools}
    return graph_of(look=lambda state: {"messages": [by_name["get_order"].invoke({"order_id": "A100"})]})


def agent_called_by_a_node(framework, tools):
    inner = framework.build(tools, checkpointer=InMemorySaver())
    return graph_of(delegate=lambda state: inner.invoke(state, {"configurable": {"thread_id": str(id(state))}}))


def tool_node(framework, tools):
    def ask(state):
        return {"messages": [framework.llm.bind_tools(tools).invoke(state["messages"])]}

    return graph_of(ask=ask, tools=ToolNode(tools))


def functional_api(framework, tools):
    @task
    def look():
        return tools[0].invoke({"type": "tool_call", "id": "1", "name": "get_order", "args": {"order_id": "A100"}})

    return entrypoint()(lambda state: {"messages": [look().result()]})


@pytest.mark.parametrize("style", ["sync", "asynchronous", "streaming"])
@pytest.mark.parametrize(
    "build",
    [
        hand_written_node,
        agent_called_by_a_node,
        tool_node,
        functional_api,
        lambda framework, tools: graph_of(subgraph=framework.build(tools)),
        lambda framework, tools: framework.build(tools).with_retry(),
    ],
)
def test_tools_anywhere_in_a_graph_are_sandboxed(build, style, model, shop, replayed):
    if (build, style) == (functional_api, "streaming"):
        needs("langgraph", "1.3.1", "a task's result under astream_events")
    framework = LangChain(model)
    graph = build(framework, [langchain_tool(fn) for fn in shop.tools()])
    agent = wrap(graph, tools=READ).with_config(tags=["configured after wrapping"])

    assert replayed(lambda: run(framework, agent, style)) == ("A100 is paid", ["get_order"])


def test_a_wrapped_tool_node_sandboxes_the_graph_that_it_is_put_in(model, shop, replayed):
    framework = LangChain(model)
    node = wrap(ToolNode(shop.tools()), tools=READ)
    graph = graph_of(ask=lambda state: {"messages": [framework.llm.invoke(state["messages"])]}, tools=node)

    assert replayed(lambda: framework.sync(graph)) == ("A100 is paid", ["get_order"])


def test_a_tool_that_middleware_makes_during_the_run_is_sandboxed(model, shop, replayed):
    class Late(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool=langchain_tool(shop.tools()[0])))

    framework = LangChain(model)
    agent = wrap(framework.build([], middleware=[Late()]))

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])


def test_a_langchain_tool_that_a_read_only_tool_calls_is_part_of_that_read(model, shop, replayed):
    helper = langchain_tool("helper")(shop.tools()[0])

    def get_order(order_id: str) -> str:
        """Look up an order."""
        return helper.invoke({"order_id": order_id})

    framework = LangChain(model)
    agent = wrap(framework.build([get_order]), tools=READ)

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])


@pytest.mark.filterwarnings("ignore:.*beta")
def test_a_graph_used_as_a_tool_keeps_its_model_live_and_its_tools_sandboxed(model, shop, replayed):
    framework = LangChain(model)
    clerk = framework.build(shop.tools(), system_prompt="clerk").as_tool(name="ask", arg_types={"messages": list[str]})
    agent = wrap(framework.build([clerk]), tools=READ)
    asking = steps(Call("ask", messages=["Status?"]), "Done.")
    model.script = lambda chat: (steps(LOOK) if chat.system else asking)(chat)

    assert replayed(lambda: framework.sync(agent)) == ("Done.", ["get_order"])


@pytest.mark.parametrize("sandboxing", ["wrap", "tool"])
@pytest.mark.parametrize("envelope", [lambda message: message, lambda message: Command(update={"messages": [message]})])
def test_a_replayed_tool_message_carries_this_trials_call_id(envelope, sandboxing, model, shop, replayed):
    def get_order(order_id: str, runtime: ToolRuntime):
        """Look up an order."""
        return envelope(ToolMessage(shop.get_order(order_id), tool_call_id=runtime.tool_call_id))

    framework = LangChain(model)
    agent = wrap(framework.build([get_order])) if sandboxing == "wrap" else framework.build([tool(get_order)])

    assert replayed(lambda: framework.sync(agent)) == ("A100 is paid", ["get_order"])
    _, asked, answered = model.requests[-1]["messages"]
    assert answered["tool_call_id"] == asked["tool_calls"][0]["id"]
    assert answered["tool_call_id"] != model.requests[1]["messages"][-1]["tool_call_id"]


def interrupting(order_id: str) -> str:
    """Ask first."""
    return interrupt("Sure?")


def needing_approval(order_id: str) -> str:
    raise pydantic_ai.ApprovalRequired


def quoting(order_id: str, runtime: ToolRuntime) -> Command:
    """Hand the conversation on."""
    done = ToolMessage("done", tool_call_id=runtime.tool_call_id)
    return Command(update={"messages": [*runtime.state["messages"], done]})


@pytest.mark.parametrize(
    ("driver", "fn"), [(LangChain, interrupting), (PydanticAI, needing_approval), (LangChain, quoting)]
)
def test_an_answer_that_holds_only_for_this_run_is_refused(driver, fn, model, tmp_path):
    framework = driver(model)
    model.script = steps(Call(fn.__name__, order_id="A100"))

    with pytest.raises(SandboxError, match="always_run"), Sandbox(tmp_path / "cassette.jsonl", mode="record"):
        framework.sync(wrap(framework.build([fn])))
