"""Clients of the official MCP SDK, against real servers."""

import asyncio
import json
import subprocess
import threading
from contextlib import ExitStack, suppress

import httpx2
import pytest
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import ElicitResult, JSONRPCRequest
from support.interpreters import mcp_python
from support.mcp_shop import Shop, events, over_stdio, python_server, status

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, tool

both_handshakes = pytest.mark.parametrize("handshake", ["auto", "legacy"])


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "tape.jsonl"


@pytest.fixture
def shop(log):
    return Shop(log)


@pytest.fixture
def url(shop):
    with shop.over_http() as address:
        yield address


def run(tape, mode, agent, server, handshake="auto", **options):
    """What the agent returns, and the outcome."""

    async def trial():
        async with Sandbox(tape, mode=mode, **options) as box, Client(server, mode=handshake) as client:
            result = await agent(client)
        return result, box.outcome

    return asyncio.run(trial())


async def refund(client):
    before = await status(client)
    await client.call_tool("refund", {"order_id": "A100", "reason": "it came broken"})
    return before, await status(client)


async def everything(client):
    with pytest.raises(MCPError) as refusal:
        await status(client, "Z9")
    results = [
        await client.list_tools(),
        await client.list_resource_templates(),
        await client.list_prompts(),
        await client.get_prompt("apology", {"name": "Ann"}),
        await client.read_resource("shop://orders/A100"),
        await client.call_tool("refund", {"order_id": "A100"}),
        await client.read_resource("shop://orders/A100"),
        await client.call_tool("get_order", {"order_id": "A100"}),
        await client.call_tool("get_order", {}),
        refusal.value.error,
    ]
    return [client.protocol_version, client.server_info.name, *(item.model_dump(exclude={"meta"}) for item in results)]


@both_handshakes
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_replay_gives_what_the_server_gave_without_starting_or_contacting_it(tape, log, shop, transport, handshake):
    with ExitStack() as stack:
        server = over_stdio(log) if transport == "stdio" else stack.enter_context(shop.over_http())
        recorded, _ = run(tape, "record", everything, server, handshake)
        assert "refund" in events(log)
        replayed, _ = run(tape, "replay", everything, server, handshake)
        again, _ = run(tape, "record", everything, server, handshake)

    assert replayed == again == recorded
    assert events(log) == []
    assert replayed[0] == {"auto": "2026-07-28", "legacy": "2025-11-25"}[handshake]
    assert [replayed[step]["contents"][0]["text"] for step in (6, 8)] == ["paid", "refunded"]


@both_handshakes
def test_the_client_sees_what_it_would_without_a_sandbox(tape, shop, url, handshake):
    async def plain():
        async with Client(url, mode=handshake) as client:
            return await everything(client)

    expected = asyncio.run(plain())
    assert run(tape, "record", everything, url, handshake, setup=shop.reset)[0] == expected


@pytest.mark.parametrize("handshake", ["auto", "legacy"])
def test_a_third_party_server_is_replayed_once_it_is_gone(tape, tmp_path, handshake):
    pytest.importorskip("mcp_server_time", reason="mcp-server-time is not installed")
    script = tmp_path / "time_server.py"
    script.write_text("from mcp_server_time import main\nmain()\n")
    server = python_server(script, "--local-timezone", "UTC")

    async def agent(client):
        return (await client.call_tool("get_current_time", {"timezone": "Asia/Tokyo"})).content[0].text

    recorded, _ = run(tape, "record", agent, server, handshake)
    script.unlink()
    replayed, outcome = run(tape, "replay", agent, server, handshake)

    assert replayed == recorded
    assert json.loads(replayed)["datetime"].endswith("+09:00")
    assert ([call.tool for call in outcome.calls], list(outcome.writes)) == (["get_current_time"], [])


def test_calls_keep_their_own_names_and_hints_say_which_are_writes(tape, url):
    _, outcome = run(tape, "record", refund, url)

    assert [call.tool for call in outcome.calls] == ["get_order", "refund", "get_order"]
    assert [(call.tool, call.args) for call in outcome.writes] == [
        ("refund", {"order_id": "A100", "reason": "it came broken"})
    ]
    assert outcome.calls[0].result["content"][0]["json"] == {"status": "paid", "region": "eu"}


def test_a_read_after_a_skipped_refund_still_says_paid(tape, url):
    async def look_twice(client):
        return [await status(client), await status(client)]

    run(tape, "record", refund, url)
    assert run(tape, "replay", look_twice, url)[0] == ["paid", "paid"]


def test_options_override_hints_with_no_new_recording(tape, url):
    async def reworded(client):
        await client.call_tool("refund", {"order_id": "A100", "reason": "other words"})
        return await status(client)

    run(tape, "record", refund, url)
    with pytest.raises(CassetteMiss):
        run(tape, "replay", reworded, url)
    assert run(tape, "replay", reworded, url, mcp={"refund": {"ignore": ["reason"]}})[0] == "refunded"

    _, outcome = run(tape.with_name("other.jsonl"), "record", status, url, mcp={"get_order": {"read_only": False}})
    assert [call.tool for call in outcome.writes] == ["get_order"]


def test_a_stubbed_tool_never_reaches_the_server(tape, log, url):
    async def agent(client):
        return await client.call_tool("refund", {"order_id": "A100"})

    result, _ = run(tape, "record", agent, url, mcp={"refund": {"stub": "pretend", "scope": ()}})

    assert (result.content[0].text, result.structured_content) == ("pretend", {"result": "pretend"})
    assert "refund" not in events(log)


@both_handshakes
def test_a_swallowed_miss_still_ends_the_trial_and_nothing_goes_live(tape, log, url, handshake):
    async def stubborn(client):
        for _ in range(2):
            with pytest.raises(BaseException, match=r"no recording"):
                await client.call_tool("refund", {"order_id": "B200"})

    run(tape, "record", refund, url, handshake)
    events(log)
    with pytest.raises(CassetteMiss, match=r"refund\(order_id='B200'"):
        run(tape, "replay", stubborn, url, handshake)
    assert events(log) == []


@both_handshakes
def test_catching_up_reaches_a_server_whose_client_has_closed(tape, shop, url, handshake):
    def trial(then_check):
        async def call(name, arguments):
            async with (
                httpx2.AsyncClient(headers={"x-team": "a"}) as http,
                Client(streamable_http_client(url, http_client=http), mode=handshake) as client,
            ):
                return (await client.call_tool(name, arguments)).structured_content

        with Sandbox(tape, mode="record", setup=shop.reset, mcp={"open_ticket": {"volatile": ["ticket_id"]}}):
            ticket = asyncio.run(call("open_ticket", {}))
            return asyncio.run(call("has_ticket", ticket)) if then_check else ticket

    first = trial(then_check=False)
    assert trial(then_check=True) == {"result": True}
    assert len(shop.tickets) == 1 and shop.tickets != [first["ticket_id"]]
    assert shop.headers["x-team"] == "a"


def test_a_sync_tool_can_catch_up_on_an_mcp_write_while_it_blocks_the_loop(tape, log):
    @tool(read_only=True)
    def server_log():
        return events(log)

    async def write(client):
        await client.call_tool("refund", {"order_id": "A100"})

    async def write_then_look(client):
        await write(client)
        return server_log(), await status(client)

    run(tape, "record", write, over_stdio(log), "legacy", setup=lambda: None)
    events(log)
    seen, _ = run(tape, "record", write_then_look, over_stdio(log), "legacy", setup=lambda: None)
    assert seen == (["start", "refund"], "refunded")


@both_handshakes
@pytest.mark.parametrize("in_process", [False, True])
def test_a_client_opened_before_the_trial_never_goes_live_in_replay(tape, log, shop, url, handshake, in_process):
    async def main():
        async with Client(shop.server if in_process else url, mode=handshake) as client:
            async with Sandbox(tape, mode="record"):
                recorded = await refund(client)
            events(log)
            async with Sandbox(tape, mode="replay"):
                assert await refund(client) == recorded == ("paid", "refunded")
            with pytest.raises(CassetteMiss):
                async with Sandbox(tape, mode="replay"):
                    await client.call_tool("refund", {"order_id": "B200"})
            assert events(log) == []
            assert await status(client, "B200") == "paid"

    asyncio.run(main())


def test_a_client_made_and_a_name_imported_before_any_sandbox_are_covered(tape, log):
    async def record():
        async with (
            Sandbox(tape, mode="record"),
            stdio_client(over_stdio(log)) as streams,
            ClientSession(*streams) as session,
        ):
            await session.initialize()
            await status(session)

    asyncio.run(record())
    events(log)
    program = f"""
import asyncio
from mcp import Client, StdioServerParameters, stdio_client
from replaybox import Sandbox
server = StdioServerParameters(**{over_stdio(log).model_dump()!r})
early = Client(server, mode="legacy")
async def main():
    async with Sandbox({str(tape)!r}, mode="replay"), early, Client(stdio_client(server), mode="legacy") as late:
        for client in (early, late):
            print((await client.call_tool("get_order", {{"order_id": "A100"}})).structured_content["status"])
asyncio.run(main())
"""
    assert subprocess.check_output(mcp_python("-c", program), text=True).split() == ["paid", "paid"]
    assert events(log) == []


def test_the_sse_transport_is_sandboxed_too(tape, shop):
    with shop.over_http(sse=True) as url:
        run(tape, "record", refund, sse_client(url), "legacy")
    assert run(tape, "replay", refund, sse_client(url), "legacy")[0] == ("paid", "refunded")


def regions(tape, mode, urls):
    async def main():
        found = []
        async with Sandbox(tape, mode=mode):
            for url in urls:
                async with Client(url) as client:
                    found.append(
                        (await client.call_tool("get_order", {"order_id": "A100"})).structured_content["region"]
                    )
        return found

    return asyncio.run(main())


def test_two_servers_with_the_same_tool_are_never_confused(tape, log):
    with Shop(log, "eu").over_http() as eu, Shop(log, "us").over_http() as us:
        assert regions(tape, "record", [eu, us]) == ["eu", "us"]
        assert regions(tape.with_name("named.jsonl"), "record", [f"{eu}#eu", f"{us}#us"]) == ["eu", "us"]

    assert regions(tape, "replay", [us, eu]) == ["us", "eu"]
    assert regions(tape, "replay", [us]) == ["us"]
    with pytest.raises(CassetteMiss):
        regions(tape, "replay", [eu.replace("/mcp", "/other")])
    assert regions(tape.with_name("named.jsonl"), "replay", [f"{eu}#us"]) == ["us"]


def test_a_lone_server_may_move_to_another_port(tape, log):
    with Shop(log).over_http() as old, Shop(log).over_http() as new:
        regions(tape, "record", [old])
    assert regions(tape, "replay", [new]) == ["eu"]


def test_paths_may_differ_between_machines_but_arguments_may_not(tape, log):
    run(tape, "record", status, over_stdio(log, "--keyspace", "eu", "--data", "/here/shop"))
    elsewhere = over_stdio(log.with_name("other"), "--keyspace", "eu", "--data", "/there/shop")
    elsewhere.command = "/nowhere/bin/python3.13"

    assert run(tape, "replay", status, elsewhere)[0] == "paid"
    with pytest.raises(CassetteMiss):
        run(tape, "replay", status, over_stdio(log, "--keyspace", "us", "--data", "/here/shop"))


@pytest.mark.parametrize("is_argument", [True, False])
def test_a_server_on_another_folder_is_another_server(tape, log, tmp_path, is_argument):
    def server(name):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        return over_stdio(log, "--data", str(folder)) if is_argument else over_stdio(log, DATA=str(folder))

    run(tape, "record", status, server("north"))

    assert run(tape, "replay", status, server("north"))[0] == "paid"
    with pytest.raises(CassetteMiss):
        run(tape, "replay", status, server("south"))


async def whoami(client):
    return (await client.call_tool("whoami", {})).content[0].text


def test_a_server_whose_variable_has_another_value_is_another_server(tape, log, monkeypatch):
    run(tape, "record", status, over_stdio(log, TENANT="acme", SHOP_PORT="1"))

    assert run(tape, "replay", status, over_stdio(log / "moved", TENANT="acme", SHOP_PORT="2"))[0] == "paid"
    with pytest.raises(CassetteMiss):
        run(tape, "replay", status, over_stdio(log, TENANT="acme", NEW="1"))
    monkeypatch.setenv("TENANT", "globex")
    with pytest.raises(CassetteMiss):
        run(tape, "replay", status, over_stdio(log, TENANT="globex"))


def test_secrets_in_a_command_or_its_environment_stay_off_the_disk(tape, log):
    secrets = ["plum-tree-41-walks", "pear-tree-52-talks", "lime-tree-63-stalks"]

    def server(first, second, third):
        return over_stdio(log, "--api-key", first, f"--db=postgres://shop:{second}@db/shop", SHOP_TOKEN=third)

    run(tape, "record", whoami, server(*secrets))

    assert not [secret for secret in secrets if secret in tape.read_text()]
    assert "--api-key" in run(tape, "replay", whoami, server("none", "none", "none"))[0]


def test_secrets_in_headers_and_urls_stay_off_the_disk(tape, shop, url):
    http = httpx2.AsyncClient(headers={"Authorization": "Bearer plum-tree-41-walks"})
    run(tape, "record", whoami, streamable_http_client(f"{url}?api_key=pear-tree-52", http_client=http))

    assert shop.headers["authorization"] == "Bearer plum-tree-41-walks"
    assert "-tree-" not in tape.read_text()
    assert "Bearer" in run(tape, "replay", whoami, url)[0]


@pytest.mark.parametrize("code", [401, 503])
def test_a_refusal_by_the_http_front_is_an_outage_and_is_not_stored(tape, shop, url, code):
    async def agent(client):
        await client.list_tools()
        await status(client)
        shop.status_code = code
        await client.call_tool("refund", {"order_id": "A100"})

    with pytest.raises(SandboxError, match=f"HTTP {code}"):
        run(tape, "record", agent, url)
    assert '"error"' not in tape.read_text()


def test_a_server_that_dies_or_cannot_start_is_an_outage(tape, log, tmp_path):
    with pytest.raises(SandboxError, match="did not answer tools/call"):
        run(tape, "record", lambda client: client.call_tool("crash", {}), over_stdio(log))
    with pytest.raises(SandboxError, match="could not be started"):
        run(tape.with_name("b.jsonl"), "record", status, StdioServerParameters(command=str(tmp_path / "absent")))


def test_the_tool_list_follows_a_write_that_changes_it(tape, url):
    async def agent(client):
        before = await client.list_tools()
        await client.call_tool("unlock", {})
        return {listed.name for listed in (await client.list_tools()).tools} - {listed.name for listed in before.tools}

    assert run(tape, "record", agent, url)[0] == run(tape, "replay", agent, url)[0] == {"greet"}


@pytest.mark.parametrize("is_open_before", [False, True])
def test_an_answer_that_followed_a_confirmation_needs_the_same_confirmation(tape, url, is_open_before):
    async def trial(mode, action):
        async def confirm(context, params):
            return ElicitResult(action=action, content={"sure": True} if action == "accept" else None)

        box, client = Sandbox(tape, mode=mode), Client(url, mode="legacy", elicitation_callback=confirm)
        async with client if is_open_before else box, box if is_open_before else client:
            return (await client.call_tool("wipe", {})).content[0].text

    assert asyncio.run(trial("record", "accept")) == asyncio.run(trial("replay", "accept")) == "wiped"
    with pytest.RaisesGroup(
        pytest.RaisesExc(CassetteMiss, match="decline"), flatten_subgroups=True, allow_unwrapped=True
    ):
        asyncio.run(trial("replay", "decline"))


def test_trials_side_by_side_each_get_their_own_verdict(tmp_path, log, shop, url):
    async def agent(trial):
        async with Client(url) as client:
            await asyncio.gather(status(client), status(client, "B200"))
            await client.call_tool("refund", {"order_id": "B200" if trial.index == 3 else "A100"})
            return await status(client)

    task = Task("refund", "Refund A100.", [lambda outcome: outcome.output == "refunded"])
    suite = Suite("shop", agent, [task], cassettes=tmp_path, setup=shop.reset)
    suite.run(mode="record", trials=3, out=tmp_path / "recorded")
    events(log)
    [result] = suite.run(mode="replay", trials=6, out=tmp_path / "replayed").tasks

    assert (result.passed, result.failed, result.unresolved) == (5, 0, 1)
    assert events(log) == []


def test_a_request_written_straight_to_the_transport_is_an_error_and_does_not_hang(tape, log):
    async def main():
        async with Sandbox(tape, mode="record"), stdio_client(over_stdio(log)) as (_, write):
            await write.send(SessionMessage(JSONRPCRequest(jsonrpc="2.0", id=1, method="tools/list")))

    with pytest.raises(SandboxError, match="straight to ClientSession"):
        asyncio.run(main())
    assert events(log) == []


def test_a_client_in_a_bare_thread_is_refused(tape, log, url):
    async def look():
        async with Client(url) as client:
            await status(client)

    def in_thread():
        with suppress(Exception):
            asyncio.run(look())

    with pytest.raises(SandboxError, match="outside any running trial"), Sandbox(tape, mode="record"):
        thread = threading.Thread(target=in_thread)
        thread.start()
        thread.join()
    assert events(log) == []


def test_live_mode_reaches_the_server_and_keeps_the_transcript(tape, url):
    statuses, outcome = run(tape, "live", refund, url)

    assert statuses == ("paid", "refunded")
    assert [(call.tool, call.source) for call in outcome.writes] == [("refund", "live")]
    assert not tape.exists()


def test_an_option_that_names_no_argument_is_an_error(tape, url):
    with pytest.raises(SandboxError, match="Did you mean 'reason'"):
        run(tape, "record", refund, url, mcp={"refund": {"ignore": ["raeson"]}})


def test_an_outage_is_not_stored_for_a_client_that_was_already_open(tape, shop, url):
    async def main():
        async with Client(url) as client:
            with pytest.raises(SandboxError, match="HTTP 503"):
                async with Sandbox(tape, mode="record"):
                    await status(client)
                    shop.status_code = 503
                    await client.call_tool("refund", {"order_id": "A100"})

    asyncio.run(main())
    assert '"error"' not in tape.read_text()


def test_a_server_that_forgets_when_it_restarts_is_not_answered_for_as_if_it_had_not(tape, log):
    server = over_stdio(log, "--note-stop")

    async def agent(reconnects):
        async with Client(server) as client:
            await client.call_tool("refund", {"order_id": "A100"})
            if not reconnects:
                return await status(client)
        async with Client(server) as client:
            return await status(client)

    def play(mode, reconnects):
        with Sandbox(tape, mode=mode, setup=lambda: None):
            return asyncio.run(agent(reconnects))

    assert play("record", False) == "refunded"
    with pytest.raises(CassetteMiss, match="mcp_writes_seen='none'"):
        play("replay", True)
    events(log)
    assert play("record", True) == "paid"
    assert events(log) == ["start", "refund", "stop", "start", "get_order", "stop"]
    assert [play("replay", False), play("replay", True)] == ["refunded", "paid"]


def test_an_agent_that_connects_for_each_call_keeps_its_arguments_and_its_freedom_of_order(tape, shop):
    async def agent(orders):
        for order in orders:
            for name in ("refund", "get_order"):
                async with Client(shop.server) as client:
                    await client.call_tool(name, {"order_id": order})

    options = {name: {"scope": "orders/{order_id}"} for name in ("refund", "get_order")}
    for mode, orders in (("record", ["A100", "B200"]), ("replay", ["B200", "A100"])):
        with Sandbox(tape, mode=mode, mcp=options) as box:
            asyncio.run(agent(orders))

    assert box.outcome.calls[-1].args == {"order_id": "A100", "verbose": False}
