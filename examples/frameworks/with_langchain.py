"""Record and replay a LangChain agent. Run: python examples/frameworks/with_langchain.py"""

from demo_shop import get_order, model, record_then_replay, refund
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from replaybox import wrap

with model:
    llm = ChatOpenAI(model="scripted", base_url=model.openai_url, api_key="none")
    agent = create_agent(llm, tools=[get_order, refund])

    sandboxed = wrap(agent, tools={"get_order": {"read_only": True}})

    record_then_replay(lambda prompt: sandboxed.invoke({"messages": [prompt]})["messages"][-1].content)
