"""What real frameworks and vcrpy write is imported, and replays under the same agent."""

import asyncio
import datetime
import enum
import gzip
import json
import threading
import urllib.request
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import agents
import aiohttp
import httpx
import pydantic
import pydantic_ai
import pytest
import requests
import vcr
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai.models.instrumented import InstrumentationSettings
from scripted_model import Call, ScriptedModel, steps
from support.framework_drivers import PROMPT, LangChain, OpenAIAgents, PydanticAI
from support.model_clients import ask, gpt
from support.traces import files, run_import

from replaybox import Suite, load_tasks, wrap
from replaybox._runs.folders import find_run

pytestmark = pytest.mark.usefixtures("project", "no_known_tools")
SCRIPT = steps(
    [Call("find_order", order_id="A100"), Call("read_policy", topic="7")],
    Call("pay_back", order_id="A100", amount="42.50", on="2026-03-17"),
    Call("close_ticket"),
    Call("find_order", order_id="A100"),
    "Refunded.",
)


class Status(enum.Enum):
    PAID = "paid"
    REFUNDED = "refunded"


class Order(pydantic.BaseModel):
    status: Status
    total: Decimal
    placed: datetime.date
    note: str


def shop_tools(live):
    looking = threading.Event()

    def find_order(order_id: str, detail: bool = False) -> Order:
        """Look an order up."""
        live.append("find_order")
        looking.set()
        status = Status.REFUNDED if "pay_back" in live else Status.PAID
        return Order(status=status, total=Decimal("42.50"), placed=datetime.date(2026, 3, 1), note="it's a=b")

    def read_policy(topic: str) -> dict[str, int]:
        """Read the policy."""
        live.append("read_policy")
        looking.wait(60)  # A trace in which this had ended first would rightly be imported in that order.
        return {"days": 30}

    def pay_back(order_id: str, amount: Decimal, on: datetime.date) -> str:
        """Refund an order."""
        live.append("pay_back")
        return "1042"

    def close_ticket() -> None:
        """Close the ticket."""
        live.append("close_ticket")

    return [find_order, read_policy, pay_back, close_ticket]


def traced(run):
    """The spans of a run, with all three instrumented."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    why = "needs: pip install --ignore-requires-python --group tracing"
    instrumentors = [
        pytest.importorskip("openinference.instrumentation.langchain", reason=why).LangChainInstrumentor(),
        pytest.importorskip("openinference.instrumentation.openai_agents", reason=why).OpenAIAgentsInstrumentor(),
    ]
    for each in instrumentors:
        each.instrument(tracer_provider=provider)  # This also takes the place of OpenAI's own exporter.
    pydantic_ai.Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
    agents.set_tracing_disabled(False)
    try:
        run()
    finally:
        agents.set_tracing_disabled(True)
        pydantic_ai.Agent.instrument_all(False)
        for each in instrumentors:
            each.uninstrument()
    return exporter.get_finished_spans()


def replay(agent, **options):
    suite = Suite("imported", agent, load_tasks("in/tasks.yaml"), cassettes=Path("in/cassettes").absolute(), **options)
    suite.root = Path.cwd()
    result = suite.run(trials=1)
    return result, next(find_run("last").trials())


@pytest.mark.parametrize("knows_tools", [True, False])
@pytest.mark.parametrize("driver", [PydanticAI, OpenAIAgents, LangChain])
def test_a_frameworks_trace_replays_and_the_model_is_told_the_same(driver, knows_tools):
    live = []
    with ScriptedModel(SCRIPT) as model:
        framework = driver(model)
        agent = framework.build(shop_tools(live))
        spans = traced(lambda: framework.sync(agent))
        Path("t.json").write_text(
            MessageToJson(encode_spans(spans)) if knows_tools else "\n".join(each.to_json() for each in spans)
        )
        told, live[:] = model.requests[-1], []
        reads = {"find_order": {"read_only": True}, "read_policy": {"read_only": True}}
        wrapped = wrap(agent, tools=reads) if knows_tools else None

        run_import("t.json")
        wrapped = wrapped or wrap(agent)
        result, trial = replay(lambda trial: framework.sync(wrapped))

    assert (trial.reason, result.passed, live) == ("", 1, [])
    assert [call.source for call in trial.calls] == ["cassette"] * 5
    assert model.requests[-1] == told
    assert load_tasks("in/tasks.yaml")[0].prompt == PROMPT


@pytest.mark.parametrize("serializer", ["yaml", "json"])
@pytest.mark.parametrize("client", [requests, httpx])
def test_a_vcrpy_cassette_replays_while_its_model_stays_live(client, serializer):
    key = "Zq81xT7mW4pL0vB3Zq81"
    with ScriptedModel(lambda chat: "Go on.") as model, ScriptedModel(lambda chat: "") as backend:
        backend._answer = lambda path, request: (200, "application/json", json.dumps({"n": next(numbers)}))
        numbers, llm = iter(range(9)), gpt(model)

        def agent(trial=None):
            ask(llm, PROMPT)
            options = {"json": {"order": "A100"}, "headers": {"Authorization": f"Bearer {key}"}}
            return [client.post(f"{backend.url}/refunds?page=1", **options).json()["n"] for _ in range(2)]

        with vcr.use_cassette("tape", serializer=serializer):
            assert agent() == [0, 1]

        run_import("tape")
        result, trial = replay(agent)

    assert (trial.reason, result.passed, trial.output, next(numbers)) == ("", 1, [0, 1], 2)
    assert (len(model.requests), load_tasks("in/tasks.yaml")[0].prompt) == (2, PROMPT)
    assert key.encode() not in b"".join(files().values())


def test_a_vcrpy_cassette_without_its_credentials_replays_with_the_option_that_its_miss_gives():
    with ScriptedModel(lambda chat: "") as backend:
        backend._answer = lambda path, request: (200, "application/json", json.dumps(request))

        def agent(trial=None):
            options = {"headers": {"Authorization": "Bearer Zq81xT7mW4pL0vB3Zq81"}, "params": {"api_key": "k7Hs02mQ4p"}}
            return [requests.post(f"{backend.url}/refunds", json={"n": n}, **options).json()["n"] for n in (1, 2)]

        with vcr.use_cassette("tape", filter_headers=["authorization"], filter_query_parameters=["api_key"]):
            agent()
    run_import("tape")

    _, missed = replay(agent)
    result, trial = replay(agent, http=json.loads(missed.advice.partition("http=")[2]))

    assert (trial.reason, result.passed, trial.output) == ("", 1, [1, 2])


class NoSuchInvoice(LookupError):
    pass


def test_a_sub_agents_calls_and_errors_replay_while_its_model_stays_live():
    live = []

    def find_invoice(number: int) -> str:
        live.append(number)
        if number == 1:
            raise pydantic_ai.ModelRetry("Numbers have four digits.")
        raise NoSuchInvoice(f"no invoice {number}")

    lookups = steps(Call("find_invoice", number=1), Call("find_invoice", number=1042))
    with ScriptedModel(steps(Call("ask_billing"), "Done.")) as model, ScriptedModel(lookups) as inner_model:
        billing = PydanticAI(inner_model).build([find_invoice])

        async def ask_billing() -> str:
            try:
                return (await billing.run("Find the invoice.")).output
            except NoSuchInvoice as error:
                return str(error)

        framework = PydanticAI(model)
        agent = framework.build([ask_billing])
        Path("t.json").write_text(MessageToJson(encode_spans(traced(lambda: framework.sync(agent)))))
        run_import("t.json")
        billing, agent = wrap(billing), wrap(agent, tools={"ask_billing": {"always_run": True}})
        _, trial = replay(lambda trial: framework.sync(agent))

    assert (trial.finished, live) == (True, [1, 1042]), trial.detail
    assert (model.requests[2:], inner_model.requests[2:]) == (model.requests[:2], inner_model.requests[:2])
    assert load_tasks("in/tasks.yaml")[0].prompt == PROMPT


async def _get_with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return await response.json()


GETTERS = {
    "requests": lambda url: requests.get(url).json(),
    "httpx": lambda url: httpx.get(url).json(),
    "aiohttp": lambda url: asyncio.run(_get_with_aiohttp(url)),
    "urllib": lambda url: json.loads(gzip.decompress(urllib.request.urlopen(url).read())),
}


@pytest.mark.parametrize("get", GETTERS.values(), ids=GETTERS)
def test_a_compressed_poll_in_a_vcrpy_cassette_replays_with_its_server_gone(get):
    states = iter(["running", "done"])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = gzip.compress(json.dumps({"job": next(states)}).encode())
            self.send_response(200)
            for name, value in {"Type": "application/json", "Encoding": "gzip", "Length": len(body)}.items():
                self.send_header(f"Content-{name}", str(value))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server, vcr.use_cassette("tape.yaml"):
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/jobs/1"
        recorded = [get(url), get(url)]

    run_import("tape.yaml")
    _, trial = replay(lambda trial: [get(url), get(url)])

    assert (trial.reason, trial.output) == ("", recorded) and recorded[1] == {"job": "done"}
