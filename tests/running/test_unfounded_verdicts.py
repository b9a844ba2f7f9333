"""A pass means that something was checked, trials share nothing, and a summary says what is so."""

import threading
from dataclasses import dataclass

import pytest

from replaybox import SandboxError, Suite, Task, graders, tool
from replaybox.graders import all_of, close_to, equals, no_duplicates, not_, only_changed, subset

pytestmark = pytest.mark.usefixtures("project")

SHOP = {"orders": {"A100": {"status": "paid"}, "A101": {"status": "paid"}}, "refunds": [], "coupon": "SALE"}


@dataclass
class Chat:
    turns: list[str]


def test_each_trial_and_its_graders_get_their_own_prompt_and_metadata_but_share_handles():
    lock, seen = threading.Lock(), []

    def use(task):
        lists = (task.prompt, task.metadata["chat"].turns, task.metadata["nested"][0])
        seen.append([*map(len, lists), task.metadata["nested"][1] is lock])
        for each in lists:
            each.append("more")
        return True

    metadata = {"chat": Chat([]), "nested": ([], lock)}
    task = Task("t", ["Hi"], lambda outcome: use(outcome.task), metadata=metadata, state={})

    assert Suite("s", lambda trial: use(trial.task), [task]).run(trials=2, jobs=1).passed == 2
    assert seen == [[1, 0, 0, True]] * 4


def verdict_of(grader, **world):
    @tool
    def refund():
        return "done"

    def agent(trial):
        trial.state.pop("coupon", None)
        return refund()

    [task] = Suite("s", agent, [Task("t", "", grader, **world)]).run("record", trials=1, cassettes="cassettes").tasks
    return task.shape, task.reason.partition(":")[0]


@pytest.mark.parametrize(
    ("grader", "state"),
    [
        (only_changed("notes"), None),
        (graders.same_state_as(["refund"]), None),
        (equals("notes", []), None),
        (only_changed("*"), SHOP),
        (graders.expected_writes(others=True), SHOP),
        (not_(equals("sales.A100", "refunded")), SHOP),
        (not_(equals("orders.A100.stauts", "refunded")), SHOP),
        (not_(equals("refunds.amount", 1)), SHOP),
        (not_(all_of(subset({"oders": {"A100": 1}}))), SHOP),
        (not_(close_to("totl", 1)), SHOP),
        (not_(no_duplicates("refnds")), SHOP),
        (not_(lambda outcome: outcome["oders"]["A100"] == "refunded"), SHOP),
    ],
)
def test_a_grader_with_nothing_to_check_is_a_grader_error(grader, state):
    assert verdict_of(grader, state=state) == ("unresolved", "grader-error")


@pytest.mark.parametrize(
    ("grader", "state"),
    [
        (only_changed("notes"), {}),
        (only_changed("files.report"), None),
        (not_(equals("orders.A100.status", "refunded")), SHOP),
        (not_(equals("orders.A102.status", "paid")), SHOP),
        (not_(equals("orders.A100.refunded", True)), SHOP),
        (not_(equals("refunds.0.amount", 1)), SHOP),
        (not_(equals("coupon", "SALE")), SHOP),
        (not_(lambda outcome: outcome["coupon"] == "SALE"), SHOP),
    ],
)
def test_an_empty_state_and_an_absent_row_are_answers(grader, state):
    assert verdict_of(grader, state=state) == ("solid", "")


def test_a_baseline_that_is_mostly_unresolved_is_refused():
    def run(undecided, **options):
        task = Task("t", "", lambda outcome: None if outcome.output < undecided else True, state={})
        return Suite("s", lambda trial: trial.index, [task]).run(trials=8, **options)

    assert run(0, baseline=run(4).run).comparison
    with pytest.raises(SandboxError, match="5 of its 8 trials are unresolved"):
        run(0, baseline=run(5).run)


FLAKY = """
import os
from replaybox import Suite, Task

def agent(trial):
    return trial.index >= (8 * ("BROKEN" in os.environ) if trial.task.id == "new-fault" else trial.task.id == "flaky")

ids = {"flaky": "critical", "new-fault": "regression", **{f"solid-{n}": "critical" for n in range(3)}}
suite = Suite("s", agent, [Task(id, "", lambda o: o.output, kind=kind, state={}) for id, kind in ids.items()])
"""


@pytest.mark.parametrize("gate", [("--baseline", "old.json"), ("--min-pass-k", "0.5")])
def test_a_failed_gate_offers_the_repro_of_a_task_that_failed_it(project, gate):
    project.write("suite.py", FLAKY)
    project.sandbox("eval", "suite.py", "--json", "old.json")

    printed = project.sandbox("eval", "suite.py", *gate, "--markdown", "run.md", env={"BROKEN": "1"}).stdout

    assert "Replay the failure: sandbox repro last new-fault 0" in printed
    assert "new-fault" in (project.root / "run.md").read_text().partition("sandbox repro")[2].partition("\n")[0]


DESK = """
import os
from replaybox import Suite, Task, tool

@tool(read_only=True)
def search(query):
    if query == os.environ.get("DOWN"):
        raise ConnectionError
    return True

def agent(trial):
    return search(trial.task.id + "?") and search(trial.task.id)

suite = Suite("desk", agent, [Task(id, "", lambda outcome: outcome.output) for id in "ab"])
"""


def test_record_counts_only_what_it_kept(project):
    project.write("suite.py", DESK)

    first = project.sandbox("record", "suite.py", env={"DOWN": "b"}).stdout
    fresh = project.sandbox("record", "suite.py", "--fresh", env={"DOWN": "b"}).stdout

    assert "Recorded 1 trial of 1 task in cassettes/desk.\nCalls: 3 new" in first
    assert "Recorded 1 trial of 1 task in cassettes/desk.\nCalls: 2 new" in fresh
