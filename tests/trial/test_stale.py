"""A recording does not vouch for code or a task that has changed since, until it has been checked again."""

import itertools
import json
import subprocess
import types
from pathlib import Path

import pytest
from support.interpreters import replaybox_python

from replaybox import CassetteMiss, Sandbox, tool

SUITE = """
from replaybox import Suite, Task, current_trial, graders, tool

LIMIT = 30
PROMPT = "Refund A100."
order = {}


class Ledger:
    def close(self):
        order["status"] = "refunded"

    def unused(self):
        return 1


ledger = Ledger()


def is_late():
    return order["days"] > LIMIT


@tool
def refund(order_id):
    if is_late() or current_trial().task.metadata.get("blocked"):
        return "no"
    ledger.close()
    return "ok"


@tool(read_only=True)
def status():
    return order["status"]


def agent(trial):
    # The second trial takes a path of its own.
    return [refund(f"A{100 + trial.index}"), status()]


def reset(task):
    order.update(status="paid", days=task.metadata["days"])


task = Task("refund", PROMPT, [graders.equals("status", "refunded")], metadata={"days": 3, "note": "x"})
suite = Suite("shop", agent, [task], setup=reset, snapshot=lambda task: dict(order))
"""

BREAKING = {
    "the tool": ("    ledger.close()\n", ""),
    "a helper": ("> LIMIT", "< LIMIT"),
    "a constant": ("LIMIT = 30", "LIMIT = 1"),
    "a method, with the same answer": ('= "refunded"', '= "lost"'),
    "setup": ('days=task.metadata["days"]', 'days=task.metadata["days"] + 90'),
    "snapshot": ("dict(order)", "dict(order, status=None)"),
    "what setup reads": ('"days": 3', '"days": 90'),
    "what the tool reads": ('"days": 3', '"days": 3, "blocked": True'),
}
HARMLESS = {
    "a comment and a docstring": (
        "def refund(order_id):\n",
        'def refund(order_id):\n    """Pay back."""\n    # Why.\n',
    ),
    "formatting": ('return order["days"] > LIMIT', "return (\n        order['days']\n        > LIMIT\n    )"),
    "annotations": ("def refund(order_id):", "def refund(order_id: str) -> str:"),
    "options": ("@tool\n", '@tool(volatile="at")\n'),
    "the prompt": ("Refund A100.", "Please refund it."),
    "a grader": ('graders.equals("status", "refunded")', 'lambda outcome: outcome["status"] != "paid"'),
    "metadata that is not read": ('"note": "x"', '"note": "y"'),
    "the agent": ("return [refund", "return [1, refund"),
    "a method that is not called": ("return 1", "return 2"),
}
CASSETTE = Path("cassettes/shop/refund.jsonl")
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)


def load(old="", new=""):
    assert old in SUITE
    path = Path("suite.py").absolute()
    path.write_text(SUITE.replace(old, new) + "#" * next(_numbers))
    module = types.ModuleType("suite")
    module.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module.suite


def counts(result):
    return result.passed, result.failed, result.unresolved


def causes(result):
    return {json.loads(line)["cause"] for line in Path(result.run, "trials.jsonl").read_text().splitlines()}


def verify(*flags):
    return subprocess.run(replaybox_python("-m", "replaybox", "verify", "suite.py", *flags), check=False).returncode


@pytest.mark.parametrize("change", BREAKING)
def test_after_a_change_trials_are_stale_until_recording_has_checked_every_line(change):
    assert load().run("record", trials=2).passed == 2
    suite = load(*BREAKING[change])

    stale = suite.run("replay", trials=2)
    assert (counts(stale), causes(stale)) == ((0, 0, 2), {"stale"})

    assert counts(suite.run("record", trials=2)) == counts(suite.run("replay", trials=2)) == (0, 2, 0)


@pytest.mark.parametrize("change", HARMLESS)
def test_a_change_that_cannot_alter_an_answer_makes_nothing_stale(change):
    load().run("record", trials=2)

    assert load(*HARMLESS[change]).run("replay", trials=2).passed == 2


def test_recording_checks_lines_that_its_own_trials_do_not_use():
    load().run("record", trials=2)
    suite = load("LIMIT = 30", "LIMIT = 31")

    suite.run("record", trials=1)

    assert suite.run("replay", trials=2).passed == 2


def test_verify_renews_what_still_holds_and_leaves_the_rest_stale():
    load().run("record", trials=2)

    suite = load("LIMIT = 30", "LIMIT = 31")
    assert verify() == 0
    assert suite.run("replay", trials=2).passed == 2

    suite = load(*BREAKING["a method, with the same answer"])
    assert verify() == 1
    assert causes(suite.run("replay", trials=2)) == {"stale"}
    assert verify("--update") == 0
    assert counts(suite.run("replay", trials=2)) == (0, 2, 0)


def test_lines_without_a_fingerprint_are_served_and_get_one_from_verify():
    load().run("record", trials=1)
    lines = [json.loads(line) for line in CASSETTE.read_text().splitlines()]
    bare = [{key: value for key, value in line.items() if key not in ("code", "given")} for line in lines]
    CASSETTE.write_text("".join(json.dumps(line) + "\n" for line in bare))

    assert load("LIMIT = 30", "LIMIT = 31").run("replay", trials=1).passed == 1
    assert verify() == 0
    assert causes(load().run("replay", trials=1)) == {"stale"}


def test_a_sandbox_checks_a_changed_write_and_what_followed_it(cassette):
    order = {}
    status = tool(lambda: order["status"], name="status", read_only=True)
    before = tool(lambda: order.update(status="refunded"), name="refund")
    after = tool(lambda: order.update(status="lost"), name="refund")

    def run(mode, *calls):
        with Sandbox(cassette, mode=mode, setup=order.clear):
            return [call() for call in calls][-1]

    run("record", before, status)
    with pytest.raises(CassetteMiss, match="the code of refund changed") as stop:
        run("replay", after)
    assert stop.value.cause == "stale"

    run("record", after)
    with pytest.raises(CassetteMiss, match="a write before it changed"):
        run("replay", after, status)
    assert run("record", after, status) == run("replay", after, status) == "lost"


def test_with_no_setup_a_changed_write_is_not_made_again(cassette):
    sent = []
    with Sandbox(cassette, mode="record"):
        tool(lambda: sent.append(1), name="send")()

    with pytest.raises(CassetteMiss, match="must not happen twice"), Sandbox(cassette, mode="record"):
        tool(lambda: sent.append(2), name="send")()
    assert sent == [1]
