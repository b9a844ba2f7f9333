"""Small traces written by hand, and a shop to import them into."""

import json
from pathlib import Path

from click.testing import CliRunner

from replaybox._cli.group import sandbox

START = 1_773_655_200 * 10**9  # 2026-03-16T10:00:00Z
TRACE = "0af7651916cd43dd8448eb211c80319c"
PROMPT = "Order A100 arrived broken."
ASKED = json.dumps([{"role": "user", "parts": [{"type": "text", "content": PROMPT}]}])
SHOP = """
    import os
    from datetime import date
    from decimal import Decimal
    from pathlib import Path
    from pydantic import BaseModel
    from replaybox import Suite, Task, load_tasks, tool

    class Order(BaseModel):
        status: str
        placed: date

    def sent(name):
        with Path("live.log").open("a") as log:
            print(name, file=log)

    @tool(read_only=True)
    def get_order(order_id: str, detail: bool = False) -> Order:
        sent("get_order")
        return Order(status=os.environ.get("STATUS", "paid"), placed=date(2026, 3, 1))

    @tool(ignore=["why"])
    def refund(order_id: str, amount: Decimal, why: str = "") -> str:
        sent("refund")
        return "7"

    @tool(read_only=True)
    def balance() -> int:
        sent("balance")
        return 58

    def agent(trial):
        order = get_order("A100")
        done = refund("A100", Decimal("42.50"))
        return [order.placed.year, done, date.today().isoformat(), *([balance()] if "MORE" in os.environ else [])]
"""


def span(id, attributes, *, parent="", at=0, until=None, trace=TRACE, name="", **fields):
    times = {"startTimeUnixNano": str(START + at * 10**6), "endTimeUnixNano": str(START + (until or at + 1) * 10**6)}
    listed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items() if value is not None]
    return {
        "traceId": trace,
        "spanId": id,
        "parentSpanId": parent,
        "name": name,
        **times,
        "attributes": listed,
    } | fields


def chat(id="c0", **options):
    return span(id, {"gen_ai.operation.name": "chat", "gen_ai.input.messages": ASKED}, **options)


def call(id, tool, arguments, result, **options):
    texts = [each if isinstance(each, str | None) else json.dumps(each) for each in (arguments, result)]
    content = dict(zip(("gen_ai.tool.call.arguments", "gen_ai.tool.call.result"), texts, strict=True))
    return span(id, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, **content}, **options)


def otlp(*spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "test"}, "spans": list(spans)}]}]}


def refund_spans(**options):
    return [
        call("s2", "refund", {"order_id": "A100", "amount": "42.50", "why": "broken"}, "7", at=20, **options),
        call("s1", "get_order", {"order_id": "A100"}, {"status": "paid", "placed": "2026-03-01"}, at=10, **options),
        chat(**options),
    ]


def write(name, *records):
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


def run_import(*arguments, code=0):
    """In this process, for a folder with no suite of the user's."""
    result = CliRunner().invoke(sandbox, ["import", *arguments, "--into", "in"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def answers(folder="in"):
    """The tool, arguments and answer of each line that has one, in the folder's only cassette."""
    [path] = Path(folder).rglob("*.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    answered = [line for line in lines if "result" in line or "error" in line]
    return [(line["tool"], line["args"], line.get("result", line.get("error"))) for line in answered]


def files(folder="in"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.suffix in (".jsonl", ".yaml", ".py")}
