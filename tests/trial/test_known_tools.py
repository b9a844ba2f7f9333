"""Two suites in one process, or a function and a server's tool with one name, do not mix."""

import pytest
from mcp import Client
from support.mcp_shop import Shop, status

from replaybox import Sandbox, SandboxError, Suite, Task, tool
from replaybox.graders import never, same_state_as

pytestmark = pytest.mark.usefixtures("project")


class Counter:
    """A backend, and a suite that plays `script` with its tools."""

    def __init__(self, name, step=1, simulated_step=None, grader=lambda outcome: True, **options):
        self.state, self.step, self.script = {}, step, lambda own: own.add(1)
        rate = simulated_step or step

        def simulate(state, amount, note):
            state.update(total=state["total"] + amount * rate, note=note)
            return state["total"]

        self.add = tool(self.add, **{"simulate": simulate} | options)
        self.total = tool(self.total, read_only=True)
        tasks, hooks = [Task("t", "Go.", grader)], {"setup": self.reset, "snapshot": lambda task: dict(self.state)}
        self.suite = Suite(name, lambda trial: self.script(self), tasks, **hooks)

    def reset(self, task):
        self.state.update(total=0, note="")

    def add(self, amount, note=""):
        self.state.update(total=self.state["total"] + amount * self.step, note=note)
        return self.state["total"]

    def total(self):
        return self.state["total"]

    def play(self, mode, script, **options):
        self.script = script
        return self.suite.run(mode, trials=1, jobs=1, **options)


@pytest.fixture(autouse=True)
def in_own_folder(project, monkeypatch):
    monkeypatch.setattr("replaybox._running.suite_definition._origin", lambda: ("", project.root))


def test_each_suite_checks_and_uses_its_own_simulator():
    ones, tens = Counter("ones", grader=lambda o: o["total"] in (1, 2)), Counter("tens", 10)
    for each in (ones, tens):
        each.play("record", lambda own: own.add(1))

    result = ones.play("replay", lambda own: own.add(2))

    assert (result.passed, result.simulated) == (1, 1)


def test_a_wrong_simulator_is_not_believed_because_another_suite_has_a_right_one():
    wrong, _ = Counter("wrong", simulated_step=5), Counter("right")
    wrong.play("record", lambda own: own.add(1))

    with pytest.raises(SandboxError, match="recorded 1, simulated 5"):
        wrong.play("replay", lambda own: own.add(2))


def test_a_cassette_is_not_read_under_the_options_of_another_suite():
    own = Counter("own")
    own.play("record", lambda own: (own.add(1), own.total()))
    Counter("other", scope=(), simulate=None)

    assert own.play("replay", lambda own: own.total()).unresolved == 1


def test_a_grader_does_not_ignore_what_only_another_suite_ignores():
    own = Counter("own", grader=same_state_as([("add", {"amount": 1, "note": "right"})]))
    Counter("other", ignore="note")

    assert own.play("record", lambda own: own.add(1, "wrong")).failed == 1


def test_a_tool_that_an_agent_makes_is_not_taken_for_one_that_another_agent_made():
    def making(factor):
        def script(own):
            def price(amount):
                return amount * own.step

            return tool(price, read_only=True, ignore="own", simulate=lambda state, amount: amount * factor)(1)

        return script

    ones, tens = Counter("ones"), Counter("tens", 10)
    ones.play("record", making(1))
    tens.play("record", making(10))

    assert ones.play("replay", making(1)).passed == 1


def test_the_tool_of_another_suite_neither_hides_nor_suggests_a_misspelling():
    tool(lambda: 1, name="wipe_all")
    own = Counter("own", grader=never("wipe_al"))

    assert own.play("record", lambda own: own.add(1)).passed == 1
    with pytest.raises(SandboxError, match="not a tool"):
        own.play("replay", lambda own: own.add(1), faults=["timeout:wipe_all"])


def test_a_function_lends_neither_its_simulator_nor_its_parameters_to_an_mcp_tool(tmp_path):
    tool(lambda id: 1, name="get_order", simulate=lambda state, id: "a function's")
    shop, wanted = Shop(tmp_path / "log"), ["A100"]

    async def agent(trial):
        async with Client(shop.server) as client:
            return await status(client, wanted[0])

    def get_order(state, order_id, verbose):
        return {"status": state["orders"][order_id], "region": "eu"}

    hooks = {"setup": shop.reset, "snapshot": lambda task: {"orders": shop.orders}}
    tasks = [Task("t", "Go.", never("get_order", detail=True))]
    suite = Suite("s", agent, tasks, mcp={"get_order": {"simulate": get_order}}, **hooks)
    suite.run("record", trials=1)
    wanted[0] = "B200"

    result = suite.run("replay", trials=1)

    assert (result.passed, result.simulated) == (1, 1)


def test_a_sandbox_checks_the_closure_that_it_is_about_to_use(cassette):
    def times(factor):
        return lambda state, amount: amount * factor

    def double(amount):
        return amount * 2

    wrong, right = (tool(double, read_only=True, simulate=times(factor)) for factor in (3, 2))
    with Sandbox(cassette, mode="record", snapshot=dict):
        right(1)
    with pytest.raises(SandboxError, match="simulated 3"), Sandbox(cassette, mode="replay", snapshot=dict):
        assert right(2) == 4
        wrong(3)
