"""An agent whose tools are on an MCP server. A fixed script stands in for the model.

sandbox record examples/mcp_agent    # starts the server
sandbox eval examples/mcp_agent      # does not
"""

import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

from replaybox import Suite, Task, graders

SHOP = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("shop_server.py"))])


async def agent(trial):
    async with Client(SHOP) as shop:
        order = await shop.call_tool("get_order", {"order_id": "A100"})
        if order.structured_content["status"] == "paid":
            await shop.call_tool("refund", {"order_id": "A100", "reason": f"Broken (trial {trial.index})"})
        order = await shop.call_tool("get_order", {"order_id": "A100"})
    return f"Your order is {order.structured_content['status']}."


def refunded(outcome):
    return [call.tool for call in outcome.writes] == ["refund"] and "refunded" in outcome.output


def fresh_shop(task):
    """There is nothing to undo: each trial that goes live starts a server of its own."""


suite = Suite(
    "mcp-agent",
    agent,
    tasks=[Task("broken-order", "Order A100 arrived broken.", graders=[refunded, graders.at_most(1, "refund")])],
    cassettes="examples/cassettes",
    setup=fresh_shop,
    mcp={"refund": {"ignore": ["reason"]}},
)
