"""Graders of calls understand HTTP requests and MCP results."""

import httpx
import pytest
from mcp import Client
from mcp.server.mcpserver import MCPServer

from replaybox import Sandbox, graders


@pytest.mark.parametrize(("statuses", "passes"), [([201], True), ([422], False), ([409, 200], True)])
def test_an_http_error_status_is_a_failed_attempt(cassette, statuses, passes):
    left = list(statuses)
    endpoints = {"POST /refunds": {"name": "refund", "scope": (), "stub": lambda: {"status": left.pop(0), "json": {}}}}
    with Sandbox(cassette, mode="record", http=endpoints) as box:
        for _ in statuses:
            httpx.post("http://127.0.0.1:1/refunds")

    assert graders.expected_writes("refund")(box.outcome)[0] == passes


@pytest.mark.parametrize(("amount", "passes"), [(4, True), (0, False)])
@pytest.mark.asyncio
async def test_an_mcp_error_result_is_a_failed_attempt(cassette, amount, passes):
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    def refund(amount: int) -> float:
        return 1 / amount

    async with Sandbox(cassette, mode="record") as box, Client(server) as client:
        await client.call_tool("refund", {"amount": amount})

    assert graders.expected_writes("refund")(box.outcome)[0] == passes


@pytest.mark.parametrize(
    ("grader", "passes"),
    [
        (graders.never("refund", order_id="B200"), False),
        (graders.never("refund", order_id="A100"), True),
        (graders.never("refund", amount=lambda amount: amount > 100), False),
        (graders.expected_writes(("refund", {"order_id": "B200", "amount": 420, "by": "card"})), True),
        (graders.expected_writes(("refund", {"json": {"amount": 420}})), True),
        (graders.only_writes(("refund", {"amount": 42})), False),
    ],
)
def test_a_requests_fields_go_by_their_bare_names(cassette, grader, passes):
    endpoints = {"POST /orders/{order_id}/refund": {"name": "refund", "scope": (), "stub": {}}}
    with Sandbox(cassette, mode="record", http=endpoints) as box:
        httpx.post("http://127.0.0.1:1/orders/B200/refund?by=card", json={"amount": 420})

    assert grader(box.outcome)[0] == passes
