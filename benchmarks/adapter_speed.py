"""CPU time of one tool call through each framework: replayed by `wrap`, and with the framework alone.

The tool does no work and there is no model, so the difference is all that the sandbox adds.
"""

import asyncio
import json
import time
from functools import partial

from langchain_core.messages import AIMessage
from langchain_core.tools import tool as langchain_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from workloads import Row
lazy import agents
lazy import anthropic
lazy import pydantic_ai
lazy from agents.tool_context import ToolContext
lazy from pydantic_ai.models.test import TestModel
lazy from pydantic_ai.toolsets import CombinedToolset
lazy from pydantic_ai.usage import RunUsage

from replaybox import Sandbox, wrap

CALLS = 100
ROUNDS = 7
ANSWER = "x" * 1024


async def get_order(order_id: str, detail: bool = False) -> str:
    """Look up an order."""
    return ANSWER


async def call_function(tools):
    return lambda arguments: tools[0](**arguments)


async def call_anthropic(tools):
    return tools[0].call


async def call_openai_agents(agent):
    context = ToolContext(None, tool_name="get_order", tool_call_id="1", tool_arguments="")
    return lambda arguments: agent.tools[0].on_invoke_tool(context, json.dumps(arguments))


async def call_pydantic_ai(agent):
    context = pydantic_ai.RunContext(deps=None, model=TestModel(), usage=RunUsage())
    toolset = CombinedToolset(agent.toolsets)
    tool = (await toolset.get_tools(context))["get_order"]
    return lambda arguments: toolset.call_tool("get_order", arguments, context, tool)


async def call_langchain(tools):
    return tools[0].ainvoke


async def call_langgraph(graph, together=1):
    def call(arguments):
        calls = [
            {"name": "get_order", "args": {"order_id": f"{arguments['order_id']}-{at}"}, "id": str(at)}
            for at in range(together)
        ]
        return graph.ainvoke({"messages": [AIMessage("", tool_calls=calls)]})

    return call


def graph():
    return StateGraph(MessagesState).add_node("tools", ToolNode([get_order])).add_edge(START, "tools").compile()


def targets():
    return [
        ("functions", [get_order], call_function),
        ("Anthropic tool runner", [anthropic.beta_async_tool(get_order)], call_anthropic),
        ("OpenAI Agents SDK", agents.Agent("shop", tools=[agents.function_tool(get_order)]), call_openai_agents),
        ("Pydantic AI", pydantic_ai.Agent(tools=[get_order]), call_pydantic_ai),
        ("LangChain tool", [langchain_tool(get_order)], call_langchain),
        ("LangGraph graph", graph(), call_langgraph),
    ]


async def seconds_per_call(call):
    start = time.process_time()
    for number in range(CALLS):
        await call({"order_id": f"A{number}"})
    return (time.process_time() - start) / CALLS


async def compare(target, caller, cassette):
    alone = await caller(target)
    wrapped = await caller(wrap(target, tools={"get_order": {"read_only": True}}))
    async with Sandbox(cassette, mode="record"):
        await seconds_per_call(wrapped)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        theirs.append(await seconds_per_call(alone))
        async with Sandbox(cassette, mode="replay") as box:
            ours.append(await seconds_per_call(wrapped))
        assert len(box.outcome.calls) >= CALLS, "the calls did not go through the sandbox"
    return min(ours), min(theirs)


def frameworks():
    for number, (name, target, caller) in enumerate(targets()):
        ours, theirs = asyncio.run(compare(target, caller, f"{number}.jsonl"))
        yield Row(f"A call through `wrap`: {name}", ours, "The framework alone", theirs)


def parallel_calls():
    ours, theirs = asyncio.run(compare(graph(), partial(call_langgraph, together=4), "parallel.jsonl"))
    yield Row("A turn of four parallel calls on async LangGraph", ours, "LangGraph alone", theirs)
    yield Row("What that adds to each call", (ours - theirs) / 4, "The limit", 0.2e-3, 1)
