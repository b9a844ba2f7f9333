"""Build and run the same agent on each framework, against the scripted model."""

import asyncio
import functools
import inspect

import agents
import anthropic
import langchain.agents
import langchain_core.tools
import openai
import pydantic_ai
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

agents.set_tracing_disabled(True)

PROMPT = "Order A100 arrived broken."


@functools.cache
def _async_openai():
    # Making a client loads the certificate store, which is slow. Copies share it.
    return openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1")


def async_openai(model):
    return _async_openai().with_options(base_url=model.openai_url)


@functools.cache
def _anthropic(cls):
    return cls(api_key="none", base_url="http://127.0.0.1")


class OpenAIAgents:
    def __init__(self, model):
        self.llm = agents.OpenAIResponsesModel("scripted", async_openai(model))

    def build(self, functions, name="support", **settings):
        tools = [agents.function_tool(fn) if inspect.isroutine(fn) else fn for fn in functions]
        return agents.Agent(name, model=self.llm, tools=tools, **settings)

    def sync(self, agent):
        return agents.Runner.run_sync(agent, PROMPT).final_output

    async def asynchronous(self, agent):
        return (await agents.Runner.run(agent, PROMPT)).final_output

    async def streaming(self, agent):
        result = agents.Runner.run_streamed(agent, PROMPT)
        async for _ in result.stream_events():
            pass
        return result.final_output


class PydanticAI:
    def __init__(self, model):
        self.llm = OpenAIChatModel("scripted", provider=OpenAIProvider(openai_client=async_openai(model)))

    def build(self, functions, **settings):
        return pydantic_ai.Agent(self.llm, tools=functions, **settings)

    def sync(self, agent):
        return agent.run_sync(PROMPT).output

    async def asynchronous(self, agent):
        return (await agent.run(PROMPT)).output

    async def streaming(self, agent):
        async with agent.run_stream(PROMPT) as result:
            return await result.get_output()


class LangChain:
    def __init__(self, model):
        self.llm = ChatOpenAI(model="scripted", base_url=model.openai_url, api_key="none")

    def build(self, functions, middleware=(), **settings):
        # With this middleware LangChain hands a tool's exception to the model, as the other frameworks do.
        middleware = [ToolRetryMiddleware(max_retries=0), *middleware]
        return langchain.agents.create_agent(self.llm, functions, middleware=middleware, **settings)

    def sync(self, agent):
        return agent.invoke({"messages": [PROMPT]})["messages"][-1].content

    async def asynchronous(self, agent):
        return (await agent.ainvoke({"messages": [PROMPT]}))["messages"][-1].content

    async def streaming(self, agent):
        events = [event async for event in agent.astream_events({"messages": [PROMPT]})]
        return events[-1]["data"]["output"]["messages"][-1].content


class LangChainTools(LangChain):
    """The target is the list of tools, and the agent is made afterwards."""

    def build(self, functions):
        return [langchain_core.tools.tool(fn) for fn in functions]

    def sync(self, tools):
        return super().sync(super().build(tools))

    async def asynchronous(self, tools):
        return await super().asynchronous(super().build(tools))

    async def streaming(self, tools):
        return await super().streaming(super().build(tools))


class AnthropicRunner:
    def __init__(self, model):
        self.url = model.url

    def build(self, functions):
        decorators = {True: anthropic.beta_async_tool, False: anthropic.beta_tool}
        return [decorators[inspect.iscoroutinefunction(fn)](fn) for fn in functions]

    def _runner(self, cls, tools, **settings):
        messages = [{"role": "user", "content": PROMPT}]
        api = _anthropic(cls).with_options(base_url=self.url).beta.messages
        return api.tool_runner(model="scripted", max_tokens=99, tools=tools, messages=messages, **settings)

    def sync(self, tools):
        return self._runner(anthropic.Anthropic, tools).until_done().content[0].text

    async def asynchronous(self, tools, **settings):
        return (await self._runner(anthropic.AsyncAnthropic, tools, **settings).until_done()).content[0].text

    async def streaming(self, tools):
        return await self.asynchronous(tools, stream=True)


FRAMEWORKS = [OpenAIAgents, PydanticAI, LangChain, LangChainTools, AnthropicRunner]


def run(framework, target, style="sync"):
    answer = getattr(framework, style)(target)
    return answer if style == "sync" else asyncio.run(answer)


class Shop:
    """A backend whose tools fail once it is stopped, and note every time that they run."""

    def __init__(self):
        self.orders = {"A100": "paid", "B200": "shipped"}
        self.ran = []

    def stop(self):
        self.orders = None
        self.ran.clear()

    def get_order(self, order_id: str, detail: bool = False) -> str:
        """Look up an order.

        Args:
            order_id: The id on the receipt.
            detail: Whether to say more.
        """
        self.ran.append("get_order")
        return f"{order_id} is {self.orders[order_id]}"

    def refund(self, order_id: str, amount: float) -> str:
        """Refund an order."""
        self.ran.append("refund")
        self.orders[order_id] = "refunded"
        return f"refunded {amount}"

    def tools(self, style="sync"):
        return [_plain(method, style != "sync") for method in (self.get_order, self.refund)]


def _plain(method, asynchronous):
    async def coroutine(*args, **kwargs):
        await asyncio.sleep(0)
        return method(*args, **kwargs)

    fn = coroutine if asynchronous else lambda *args, **kwargs: method(*args, **kwargs)
    return functools.wraps(method)(fn)
