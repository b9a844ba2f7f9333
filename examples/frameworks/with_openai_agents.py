"""Record and replay an OpenAI Agents SDK agent. Run: python examples/frameworks/with_openai_agents.py"""

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from demo_shop import get_order, model, record_then_replay, refund
from openai import AsyncOpenAI

from replaybox import wrap

set_tracing_disabled(True)

with model:
    llm = OpenAIResponsesModel("scripted", AsyncOpenAI(base_url=model.openai_url, api_key="none"))
    agent = Agent("support", model=llm, tools=[function_tool(get_order), function_tool(refund)])

    sandboxed = wrap(agent, tools={"get_order": {"read_only": True}})

    record_then_replay(lambda prompt: Runner.run_sync(sandboxed, prompt).final_output)
