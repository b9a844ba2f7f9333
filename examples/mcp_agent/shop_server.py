"""A small MCP server. Its orders live in memory, so each start is a fresh shop."""

from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("shop", log_level="WARNING")
orders = {"A100": {"total": 42, "status": "paid"}}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_order(order_id: str) -> dict[str, Any]:
    """Look up an order."""
    return orders[order_id]


@server.tool()
def refund(order_id: str, reason: str) -> str:
    """Refund an order in full."""
    orders[order_id]["status"] = "refunded"
    return f"Refunded {orders[order_id]['total']}."


if __name__ == "__main__":
    server.run()
