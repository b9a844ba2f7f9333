"""Record and replay a Pydantic AI agent. Run: python examples/frameworks/with_pydantic_ai.py"""

from demo_shop import get_order, model, record_then_replay, refund
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from replaybox import wrap

with model:
    llm = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=model.openai_url, api_key="none"))
    agent = Agent(llm, tools=[get_order, refund])

    sandboxed = wrap(agent, tools={"get_order": {"read_only": True}})

    record_then_replay(lambda prompt: sandboxed.run_sync(prompt).output)
