"""A local world may be any object that can be deep-copied, or the folder of an MCP server."""

import random
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from mcp import Client
from pydantic import BaseModel
from support.mcp_shop import python_server

from replaybox import Sandbox, SandboxError, Suite, Task, current_trial, tool
from replaybox.graders import equals, only_changed

pytestmark = pytest.mark.usefixtures("project")


class Account:
    __slots__ = ("balance", "bank")

    def __init__(self, bank):
        self.bank, self.balance = bank, 10


class Bank:
    def __init__(self):
        self.accounts = {"ann": Account(self), "bob": Account(self)}

    def pay(self, name):
        self.accounts[name].balance += 1
        return self.accounts[name].balance


@dataclass
class Cart:
    items: list = field(default_factory=list)


class Model(BaseModel):
    items: list = []


def test_each_trial_changes_its_own_copy_of_an_object():
    bank = Bank()
    pay = tool(lambda name: current_trial().state.pay(name), name="pay", always_run=True)
    graders = [
        lambda outcome: outcome.output == outcome["accounts"]["ann"].balance == 11,
        lambda outcome: outcome.state.pay("ann") == 12,
        lambda outcome: outcome.changes == {"accounts.ann.balance": (10, 11)},
        only_changed("accounts.ann"),
    ]
    suite = Suite("s", lambda trial: pay("ann"), [Task("t", "", graders, state=bank)], cassettes=Path.cwd())

    assert suite.run(trials=3).tasks[0].passed == 3
    assert bank.accounts["ann"].balance == 10


@pytest.mark.parametrize(
    ("state", "items", "key"),
    [
        (Cart(), lambda cart: cart.items, "items"),
        (Model(), lambda model: model.items, "items"),
        (defaultdict(list), lambda lists: lists["items"], "items"),
        ([], lambda items: items, "state"),
    ],
)
def test_graders_find_the_parts_of_any_state(cassette, state, items, key):
    with Sandbox(cassette, state=state) as box:
        items(box.trial.state).append("pen")
    assert type(box.outcome.state) is type(state)
    assert (items(box.outcome.state), box.outcome[key], items(state)) == (["pen"], ["pen"], [])


def test_a_stored_run_of_an_object_is_graded_again_alike(project):
    project.write(
        "suite.py",
        """
        from replaybox import Suite, Task
        from replaybox.graders import only_changed

        class Lamp:
            def __init__(self, room):
                self.room, self.is_on = room, False

        class Room:
            def __init__(self):
                self.lamps = [Lamp(self), Lamp(self)]

            def is_lit(self):
                return any(lamp.is_on for lamp in self.lamps)

        def agent(trial):
            trial.state.lamps[trial.index].is_on = True

        graders = [lambda outcome: outcome.state.is_lit(), only_changed("lamps.0")]
        suite = Suite("s", agent, [Task("t", "", graders, state=Room())])
        """,
    )
    assert "1/2" in project.sandbox("eval", "suite.py", "-n", "2", code=1).stdout
    assert "1/2" in project.sandbox("regrade", "last", code=1).stdout


def test_a_state_with_no_named_parts_shows_its_changes(cassette):
    with Sandbox(cassette, state=deque()) as box:
        box.trial.state.append("pen")
    assert box.outcome.changes == {"state": (deque(), deque(["pen"]))}


def test_an_object_that_cannot_be_copied_fails_no_agent():
    task = Task("t", "", bool, state=Cart([threading.Lock()]))
    with pytest.raises(SandboxError, match="cannot be copied"):
        Suite("s", lambda trial: trial.state, [task], cassettes=Path.cwd()).run()


@pytest.mark.parametrize("state", ["seed.json", Bank, 7])
def test_what_a_copy_would_share_is_no_state(state):
    with pytest.raises(SandboxError, match="deep-copied"):
        Task("t", "", bool, state=state)


SERVER = """
import sys
from pathlib import Path
from mcp.server.mcpserver import MCPServer

server, notes = MCPServer("notes"), Path(sys.argv[1], "notes.txt")
Path(sys.argv[1], "started").touch()

@server.tool()
def add(text: str) -> str:
    notes.write_text(notes.read_text() + text)
    return notes.read_text()

server.run()
"""


def notes_suite(project, folder_of, key):
    script = project.write("notes_server.py", SERVER)

    async def agent(trial):
        server = python_server(script, folder_of(trial))
        async with Client(server) as client:
            await client.call_tool("add", {"text": str(trial.index)})
        return trial.index

    def grader(outcome):
        return outcome.files["notes.txt"] == f"a{outcome.output}" and len(outcome.writes) == 1

    task = Task("t", "", grader, files={"notes.txt": "a"})
    return Suite("s", agent, [task], cassettes=project.root, mcp={key: {"always_run": True}})


@pytest.mark.parametrize(("key", "mode"), [("*", "replay"), ("add", "replay"), ("*", "record")])
def test_an_mcp_server_runs_for_each_trial_on_its_folder(project, key, mode):
    assert notes_suite(project, lambda trial: trial.dir, key).run(mode, trials=2).tasks[0].passed == 2


def test_a_server_elsewhere_is_not_started_in_replay(project):
    with pytest.raises(SandboxError, match="no cassette"):
        notes_suite(project, lambda trial: project.root, "*").run(trials=1)
    assert not Path("started").exists()


class Till:
    def __init__(self):
        self.dice, self.commands = random.Random(1), {"sell": self.sell}
        self.drawers, self._sales = (Account(None), object()), []

    def sell(self):
        self._sales.append(2)

    @property
    def takings(self):
        return sum(self._sales)


def test_a_part_that_is_not_equal_to_its_copy_has_changed_only_if_it_was_used():
    with Sandbox("unused.jsonl", mode="replay", state=Till()) as box:
        box.trial.state.commands["sell"]()
    assert list(box.outcome.changes) == ["_sales.0"]

    with Sandbox("unused.jsonl", mode="replay", state=Till()) as box:
        box.trial.state.dice.random()
    assert list(box.outcome.changes) == ["dice"]


@pytest.mark.parametrize(("path", "state"), [("takings", Till()), ("till.takings", {"till": Till()})])
def test_graders_find_a_property(path, state):
    def agent(trial):
        for _ in range(trial.index):
            (trial.state["till"] if isinstance(trial.state, dict) else trial.state).sell()

    result = Suite("till", agent, [Task("sell", "Sell one.", equals(path, 2), state=state)]).run(trials=3)
    assert (result.passed, result.failed) == (1, 2)
