"""Tasks of one world share a cassette."""

import json
from pathlib import Path

import pytest

from replaybox import SandboxError, Suite, Task, load_tasks, tool

pytestmark = pytest.mark.usefixtures("project")

CASSETTE = Path("cassettes/s/bank.jsonl")
SUITE = """
from replaybox import Suite, Task, tool

BANK = {}

@tool(read_only=True)
def balance(name):
    return BANK[name]

@tool
def pay(name):
    BANK[name] += 1

def agent(trial):
    pay(trial.prompt)
    return balance(trial.prompt)

def setup(task):
    BANK.update(ann=1, bob=1, eve=1)

tasks = [Task(name, name, lambda outcome: outcome.output == 2) for name in ("ann", "bob", "eve")]
suite = Suite("s", agent, tasks, world="bank", setup=setup, snapshot=lambda task: BANK)
"""


@pytest.fixture
def sandbox(project):
    project.write("bank_suite.py", SUITE)
    return lambda command, *words, code=0: project.sandbox(command, "bank_suite.py", *words, code=code)


def bank(starts, **options):
    """A task for each starting balance."""
    state, log = {}, []

    @tool(read_only=True)
    def balance():
        log.append("balance")
        return state["balance"]

    def setup(task):
        log.append(task.id)
        state["balance"] = int(task.metadata["start"])

    tasks = [Task(id, "", lambda outcome: True, world="bank", metadata={"start": n}) for id, n in starts.items()]
    options |= {"cassettes": Path("cassettes").absolute(), "setup": setup, "snapshot": lambda task: state}
    return Suite("s", lambda trial: balance(), tasks, **options), log


def test_one_task_is_given_what_another_recorded():
    suite, log = bank({"a": 5, "b": 5})
    suite.run("record", trials=2, jobs=1)  # Trials that overlap may each make the read.

    assert (set(log), log.count("balance")) == ({"a", "b", "balance"}, 1)
    log.clear()
    assert list(CASSETTE.parent.iterdir()) == [CASSETTE]
    assert suite.run(trials=2).exit_code == suite.run("record", trials=2).exit_code == 0
    assert log == []


def test_a_task_that_starts_elsewhere_is_refused_even_if_all_its_calls_are_known():
    bank({"a": 5})[0].run("record", trials=1)
    with pytest.raises(SandboxError, match=r"(?s)'a' and 'b' share the world 'bank'.*balance.*5.*6"):
        bank({"a": 5, "b": 6})[0].run("record", trials=1)


def test_what_setup_reads_must_be_as_it_was_for_a_checked_task():
    assert bank({"a": 5, "b": "5"})[0].run("record", trials=1, jobs=1).passed == 2

    result = bank({"a": 5, "b": "5", "new": 5, "other": 6})[0].run(trials=1, jobs=1)
    assert {task.id: task.passed for task in result.tasks} == {"a": 1, "b": 1, "new": 1, "other": 0}
    with pytest.raises(SandboxError, match="first snapshots differ"):
        bank({"a": 5, "b": 6})[0].run("record", trials=1)


def test_first_snapshots_may_differ_in_what_is_volatile():
    assert bank({"a": 5, "b": 6}, volatile="balance")[0].run("record", trials=1).exit_code == 0


@pytest.mark.parametrize(
    ("other", "problem"),
    [({"id": "bank"}, "both a task and a world"), ({"id": "b", "world": "bank", "clock": "2026-01-01"}, "`clock`")],
)
def test_tasks_that_cannot_share_a_cassette_are_refused(other, problem):
    tasks = [Task("a", "", bool, world="bank"), Task(prompt="", graders=bool, **other)]
    with pytest.raises(SandboxError, match=problem):
        Suite("s", print, tasks)


def test_a_world_is_no_path():
    with pytest.raises(SandboxError, match="looks like a path"):
        Task("a", "", bool, world="../bank")
    with pytest.raises(SandboxError, match="looks like a path"):
        Suite("s", print, [Task("a", "", bool)], world="../bank")


def test_a_task_file_names_worlds():
    Path("tasks.yaml").write_text("defaults: {world: bank}\ntasks: [{id: a, prompt: x}, {id: b, prompt: x, world: 7}]")
    assert [task.world for task in load_tasks("tasks.yaml", graders=[bool])] == ["bank", "7"]


def test_workers_record_one_finished_cassette_that_shards_replay(sandbox):
    sandbox("record", "--workers", "2")
    assert json.loads(CASSETTE.read_text().splitlines()[0]).get("finished", True)
    sandbox("eval", "--shard", "3/3")
    assert "one shard records all the tasks of a world" in sandbox("record", "--shard", "1/2", code=2).stderr


def test_fresh_replaces_a_world_only_as_a_whole(sandbox):
    sandbox("record")
    before = CASSETTE.read_text()
    assert "lose what bob, eve recorded" in sandbox("record", "--fresh", "--task", "ann", code=2).stderr
    assert CASSETTE.read_text() == before

    sandbox("record", "--fresh")
    sandbox("eval")
    assert CASSETTE.read_text() != before


def test_prune_keeps_what_any_task_of_the_world_needs(sandbox):
    sandbox("record")
    before = CASSETTE.read_text()
    for chosen in (["--task", "ann"], []):
        sandbox("eval", *chosen)
        sandbox("prune", "last", "--write")
        assert CASSETTE.read_text() == before

    Path("bank_suite.py").write_text(SUITE.replace('"bob", "eve")', '"bob")'))
    sandbox("eval")
    sandbox("prune", "last", "--write")
    assert '"name":"eve"' not in CASSETTE.read_text()
    sandbox("eval")


def test_a_new_first_snapshot_is_not_given_to_tasks_that_were_checked_against_the_old(sandbox):
    sandbox("record")
    Path("bank_suite.py").write_text(SUITE.replace("eve=1", "eve=1, ian=task.id == 'ann'"))
    sandbox("verify", "--update", code=None)
    sandbox("eval", "--task", "bob", code=3)
    assert "first snapshots differ" in sandbox("record", "-j", "1", code=2).stderr


def test_verify_checks_a_world_once(sandbox):
    sandbox("record")
    assert sandbox("verify").stdout.count("bank.jsonl") == 1
