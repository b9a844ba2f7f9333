"""Agents in another process: `sandbox mcp`, and `mcp_config` in a trial."""

import asyncio
import json
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from click.testing import CliRunner
from mcp import Client, StdioServerParameters
from support.mcp_shop import Shop, events, status

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, mcp_config
from replaybox._cli.group import sandbox

SANDBOX = str(Path(sysconfig.get_path("scripts"), "sandbox"))
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "plain", "version": "1"}}
LOOK = ("get_order", {"order_id": "A100"})
REFUND = ("refund", {"order_id": "A100"})


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "log")


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "tape.jsonl"


def talk(command, *calls, env=None):
    """An agent with no SDK: it waits for each reply. Returns their texts, the exit code and standard error."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=env, text=True, **pipes) as server:

        def ask(method, params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(message), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        ask("initialize", HELLO)
        replies = [ask("tools/call", {"name": name, "arguments": arguments}) for name, arguments in calls]
        _, errors = server.communicate(timeout=30)
    texts = [
        reply["result"]["content"][0]["text"] if "result" in reply else reply["error"]["message"] for reply in replies
    ]
    return texts, server.returncode, errors


def talk_through(config, *calls):
    server = config["mcpServers"]["shop"]
    return talk([server["command"], *server["args"]], *calls, env=server["env"])[0]


def test_a_third_party_server_is_replayed_to_the_official_client_without_its_repository(tape, tmp_path):
    pytest.importorskip("mcp_server_git", reason="mcp-server-git is not installed")
    repository = tmp_path / "repository"
    subprocess.run(["git", "init", "-q", str(repository)], check=True)
    (repository / "notes.txt").write_text("hello")

    async def agent(*words):
        server = StdioServerParameters(command=SANDBOX, args=["mcp", "--cassette", str(tape), *words])
        where = {"repo_path": str(repository)}
        async with Client(server) as git:
            steps = [("git_status", where), ("git_add", where | {"files": ["notes.txt"]}), ("git_status", where)]
            return [(await git.call_tool(*step)).content[0].text for step in steps]

    recorded = asyncio.run(agent("--record", "--", sys.executable, "-m", "mcp_server_git"))
    repository.rename(tmp_path / "gone")

    assert asyncio.run(agent("--", "no-such-server")) == recorded
    assert "new file:" in recorded[2] and "new file:" not in recorded[0]


def test_a_url_is_recorded_then_replayed_and_a_miss_exits_with_3(tape, shop, tmp_path):
    command = [SANDBOX, "mcp", "--cassette", str(tape)]
    setup = shlex.join([sys.executable, "-c", f"print('noise'); open({str(tmp_path / 'set-up')!r}, 'w')"])
    with shop.over_http() as url:
        options = ["--record", "--setup", setup, "--header", "Authorization: Bearer plum-tree-41-walks"]
        refund = ("refund", {"order_id": "A100", "reason": "broken"})
        recorded, code, _ = talk([*command, *options, "--", url], LOOK, refund, LOOK)
    assert (code, shop.headers["authorization"]) == (0, "Bearer plum-tree-41-walks")
    assert (tmp_path / "set-up").exists() and "plum" not in tape.read_text()

    reworded = ("refund", {"order_id": "A100", "reason": "late"})
    ignoring = ["--tools", '{"refund": {"ignore": ["reason"]}}']
    replayed, code, errors = talk([*command, *ignoring], LOOK, reworded, LOOK, ("refund", {"order_id": "B200"}), LOOK)

    assert replayed[:3] == recorded and "refunded" in replayed[2]
    assert all("no recording of refund" in text for text in [*replayed[3:], errors])
    assert code == 3


def test_requests_piped_in_all_at_once_are_all_answered(tape, shop):
    requests = [("initialize", HELLO), ("tools/call", {"name": "refund", "arguments": {"order_id": "A100"}})]
    lines = [json.dumps({"jsonrpc": "2.0", "id": n, "method": m, "params": p}) for n, (m, p) in enumerate(requests)]
    with shop.over_http() as url:
        command = [SANDBOX, "mcp", "--cassette", str(tape), "--record", "--", url]
        output = subprocess.check_output(command, input="not json\n" + "\n".join(lines), text=True)

    assert json.loads(output.splitlines()[-1])["result"]["content"][0]["text"] == "done"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--record"], "needs the real server"),
        (["--", "server"], "tape.jsonl"),
        (["--tools", "[", "--", "server"], "JSON object"),
        (["--record", "--header", "oops", "--", "http://127.0.0.1/mcp"], "NAME: VALUE"),
    ],
)
def test_bad_usage_exits_with_2(tape, words, message):
    result = CliRunner().invoke(sandbox, ["mcp", "--cassette", str(tape), *words])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_another_process_s_calls_land_in_its_own_trial(tmp_path, shop):
    def agent(trial):
        calls = {0: [LOOK, REFUND, LOOK], 1: [LOOK], 2: [("refund", {"order_id": "B200"})]}[trial.index % 3]
        return talk_through(mcp_config({"mcpServers": {"shop": {"url": url}}}), *calls)

    def refunded(outcome):
        return [call.tool for call in outcome.calls] == ["get_order", "refund", "get_order"] and outcome[
            "A100"
        ] == "refunded"

    task = Task("refund", "Refund A100.", [refunded])
    suite = Suite("far", agent, [task], cassettes=tmp_path, setup=shop.reset, snapshot=lambda task: shop.orders)
    with shop.over_http() as url:
        suite.run(mode="record", trials=1, out=tmp_path / "recorded")
        events(shop.log)
        [result] = suite.run(mode="replay", trials=6, out=tmp_path / "replayed").tasks

    assert (result.passed, result.failed, result.unresolved) == (2, 2, 2)
    assert events(shop.log) == []


def test_another_process_loses_a_reply_whose_write_takes_effect(tape, shop):
    with shop.over_http() as url, Sandbox(tape, mode="record", fault="lost-reply:refund"):
        told = str(talk_through(mcp_config({"shop": url}), REFUND, LOOK))

    assert "refund timed out" in told and "refunded" in told and "done" not in told


def test_a_configuration_serves_the_official_client_and_a_miss_ends_the_trial(tape, shop):
    async def look(mode, order_id):
        async with Sandbox(tape, mode=mode):
            server = mcp_config({"shop": url})["mcpServers"]["shop"]
            program = f"""
import asyncio
from mcp import Client, StdioServerParameters
async def main():
    async with Client(StdioServerParameters(**{server!r})) as shop:
        print((await shop.call_tool("get_order", {{"order_id": {order_id!r}}})).structured_content["status"])
asyncio.run(main())
"""
            return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.strip()

    with shop.over_http() as url:
        assert asyncio.run(look("record", "A100")) == "paid"
    with pytest.raises(CassetteMiss, match="B200"):
        asyncio.run(look("replay", "B200"))


def test_a_configuration_also_serves_a_client_inside_the_trial(tape, shop):
    async def look(mode):
        async with Sandbox(tape, mode=mode) as box:
            server = mcp_config({"shop": url})["mcpServers"]["shop"]
            async with Client(StdioServerParameters(**server)) as client:
                found = await status(client)
        return found, [call.tool for call in box.outcome.calls]

    with shop.over_http() as url:
        recorded = asyncio.run(look("record"))
    assert recorded == asyncio.run(look("replay")) == ("paid", ["get_order"])


def test_a_configuration_needs_its_token_and_dies_with_its_trial(tape, shop):
    with shop.over_http() as url, Sandbox(tape, mode="record"):
        server = mcp_config({"shop": url})["mcpServers"]["shop"]
        hello = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO})
        stranger = server["env"] | {"REPLAYBOX_MCP_TOKEN": "0" * 64}
        command = [server["command"], *server["args"]]
        refused = subprocess.run(command, env=stranger, input=hello, capture_output=True, text=True)
    late = subprocess.run(command, env=server["env"], input=hello, capture_output=True, text=True)

    assert (refused.stdout, late.stdout, events(shop.log)) == ("", "", [])
    assert "has ended" in late.stderr


@pytest.mark.parametrize("servers", [{}, ["python"], {"shop": "python shop.py"}, {"shop": {"cmd": "python"}}])
def test_a_bad_definition_is_an_error(tape, servers):
    with pytest.raises(SandboxError, match=r"by name|MCP server 'shop'"), Sandbox(tape, mode="record"):
        mcp_config(servers)


def test_a_configuration_needs_a_trial():
    with pytest.raises(SandboxError, match="belongs to a trial"):
        mcp_config({"shop": ["python", "shop.py"]})


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_a_fresh_recording_is_kept_when_the_client_ends_it_with_a_signal(tape, shop):
    with shop.over_http() as url:
        command = [SANDBOX, "mcp", "--cassette", str(tape), "--fresh", "--", url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
            print(json.dumps(hello), file=server.stdin, flush=True)
            server.stdout.readline()
            server.terminate()
            assert server.wait(30) == 0
    assert '"tool":"initialize"' in tape.read_text()
