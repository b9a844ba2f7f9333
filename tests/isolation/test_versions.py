"""An untested release is refused with the tested range, and an error in a hook is no verdict on the agent."""

import asyncio
import re
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import aiohttp
import httpx
import pytest

from replaybox import Sandbox, SandboxError, Suite, Task, tool
from replaybox._isolation import patches
from replaybox._isolation.versions import TESTED, range_of

STUBBED = {"http": {"GET */orders": {"stub": {"state": "paid"}}}}


@pytest.fixture
def url():
    """Nothing answers here: the endpoint is a stub."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/orders"


def run_with(project, distribution, version, files, program):
    """Run a program beside a small package that stands for another release of a library."""
    project.write(f"{distribution}-{version}.dist-info/METADATA", f"Name: {distribution}\nVersion: {version}\n")
    for name, text in files.items():
        project.write(name, text)
    project.write("program.py", "from replaybox import Sandbox, SandboxError, tool, wrap", program)
    done = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "version", "client"), [("httpx", "1.0.dev3", "Client"), ("mcp", "1.25.0", "ClientSession")]
)
def test_a_release_that_cannot_be_patched_is_refused_only_when_the_agent_uses_it(project, name, version, client):
    program = f"""
        from {name} import {client}
        client = {client}()
        look = tool(read_only=True, name="look")(lambda: client.get())

        with Sandbox("c.jsonl", mode="record"):
            assert look() == "sent"
        try:
            with Sandbox("c.jsonl", mode="record"):
                try:
                    print(client.get())
                except BaseException:
                    pass
        except SandboxError as error:
            print(error)
        assert client.get() == "sent"
    """
    library = {f"{name}/__init__.py": f"class {client}:\n    def get(self): return 'sent'"}

    output = run_with(project, name, version, library, program)

    assert output.startswith(f"This release of {name} cannot be sandboxed")
    assert f"{name} {version}" in output and TESTED[name].requirement in output


def test_wrap_refuses_an_old_framework_with_the_range(project):
    program = """
        import agents
        try:
            wrap(agents.Agent())
        except SandboxError as error:
            print(error)
    """

    output = run_with(project, "openai_agents", "0.6.5", {"agents/__init__.py": "class Agent: pass"}, program)

    assert "openai-agents 0.6.5" in output and TESTED["agents"].requirement in output


def ask_with_httpx(url):
    httpx.get(url, trust_env=False)


def ask_with_aiohttp(url):
    async def ask():
        async with aiohttp.ClientSession() as session:
            await session.get(url)

    asyncio.run(ask())


@pytest.mark.parametrize(
    ("ask", "owner", "name"),
    [
        (ask_with_httpx, "replaybox._integrations.http.clients.httpx", "origin_of"),
        (ask_with_aiohttp, "replaybox._integrations.http.messages", "origin_of"),
        (ask_with_aiohttp, "aiohttp.ClientResponse", "__init__"),
    ],
)
def test_an_error_in_a_hook_ends_the_run_even_if_the_agent_catches_it(project, monkeypatch, url, ask, owner, name):
    def agent(trial):
        with suppress(Exception):
            ask(url)

    with Sandbox("c.jsonl", mode="record", **STUBBED):
        ask(url)
    monkeypatch.setattr(f"{owner}.{name}", lambda: None)
    suite = Suite("shop", agent, [Task(id="order", prompt="", graders=[lambda outcome: False])], **STUBBED)

    with pytest.raises(SandboxError, match="no verdict on the agent: TypeError"):
        suite.run("record", cassettes="cassettes", trials=1)


def test_the_agents_own_mistakes_and_a_tools_errors_stay_theirs(cassette, url):
    @tool(read_only=True)
    def find(order):
        return {}[order]

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode), httpx.Client(trust_env=False) as client:
            for mistake in (client.send, find, lambda: client.get(url, json=object()), lambda: open(None)):  # noqa: PTH123, SIM115
                with pytest.raises(TypeError):
                    mistake()
            with pytest.raises(KeyError):
                find("A100")


def test_every_patched_library_has_a_range_which_the_docs_give(cassette):
    with Sandbox(cassette, mode="record"):
        patched = {library.module for library in patches.registry.values()}
    page = (Path(__file__).parents[2] / "docs/versions.md").read_text()

    assert {
        name for name in patched if not range_of(name) and name.split(".")[0] not in sys.stdlib_module_names
    } == set()
    rows = set(re.findall(r"^\| (\S+) \| (\S+) \| (\S+) \|", page, re.MULTILINE))
    assert set(TESTED.values()) <= rows


def test_each_range_begins_at_the_floor_that_is_tested():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    groups = project["dependency-groups"]
    requirements = project["project"]["dependencies"] + groups["clients"] + groups["frameworks"]
    floors = {re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", each).groups() for each in requirements}

    assert {(tested.distribution, tested.oldest) for tested in TESTED.values()} <= floors
