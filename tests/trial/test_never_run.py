"""An endpoint or an MCP tool that is `never_run` is not reached, whoever calls it."""

import asyncio
import urllib.request

import aiohttp
import httpx
import pytest
import requests
from mcp import Client
from mcp.server.mcpserver.exceptions import ToolError
from support.http_backend import Backend
from support.mcp_shop import Shop

from replaybox import Sandbox, SandboxError, tool


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as session, session.post(url):
        pass


async def with_async_httpx(url):
    async with httpx.AsyncClient() as client:
        await client.post(url)


POSTS = {
    "httpx": lambda url: httpx.post(url),
    "requests": lambda url: requests.post(url),
    "urllib": lambda url: urllib.request.urlopen(url, b"").close(),
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
    "async httpx": lambda url: asyncio.run(with_async_httpx(url)),
}


@pytest.mark.parametrize("client", POSTS)
@pytest.mark.parametrize("mode", ["record", "live"])
def test_a_real_tool_may_not_reach_a_never_run_endpoint(cassette, backend, client, mode):
    @tool
    def send(path):
        POSTS[client](backend.url + path)

    http = {"POST /mail/{to}": {"never_run": True, "simulate": lambda state: {}}}
    with (
        pytest.raises(SandboxError, match="never_run, but the live tool send"),
        Sandbox(cassette, mode=mode, http=http, snapshot=dict),
    ):
        send("/echo")
        send("/mail/ann?urgent=1")

    assert len(backend.seen) == 1


def simulate_refund(state, order_id, reason):
    if order_id not in state["orders"]:
        raise ToolError("no such order")
    return "done"


@pytest.fixture
def refunding(cassette, tmp_path):
    """A function that refunds through an MCP server, and a sandbox in which that is never run."""
    shop = Shop(tmp_path / "log")

    async def refund(order_id):
        async with Client(shop.server) as client:
            result = await client.call_tool("refund", {"order_id": order_id})
        return result.is_error, result.content[0].text

    mcp = {"refund": {"never_run": True, "simulate": simulate_refund}}
    box = Sandbox(cassette, mode="record", mcp=mcp, snapshot=lambda: {"orders": shop.orders})
    yield lambda order_id: asyncio.run(refund(order_id)), box
    assert shop.orders["A100"] == "paid"


def test_a_never_run_mcp_tool_answers_in_the_form_that_its_listing_promises(refunding):
    refund, box = refunding
    with box:
        assert [refund("A100"), refund("Z9")] == [(False, "done"), (True, "no such order")]


def test_a_real_tool_may_not_reach_a_never_run_mcp_tool(refunding):
    refund, box = refunding
    with pytest.raises(SandboxError, match="never_run, but the live tool outer"), box:
        tool(refund, name="outer")("A100")
