"""Trials hold the backend for their calls and not while they think, and get the answers that they would get alone."""

import asyncio
import itertools
import random
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from scripted_model import ScriptedModel
from support.suites import one_task

from replaybox import SandboxError, Suite, Task, tool


def said_true(outcome):
    return outcome.output is True


class Notes:
    """A backend that refuses ids which it has not handed out since its last reset."""

    def __init__(self, ids="from one", setup_seconds=0.0, **options):
        self.rows, self.log, self.strangers = {}, [], []
        self.setup_seconds, self.kind, self.counter = setup_seconds, ids, itertools.count(1)

        @tool(**options)
        def add(text):
            self.log.append(f"add {text}")
            self.rows[id := self.new_id()] = text
            return {"id": id, "text": text}

        @tool(ids={"id": "id"}, **options)
        def remove(id):
            if id not in self.rows:
                self.strangers.append(id)
            return {"text": self.rows.pop(id)}

        @tool(read_only=True, **options)
        def rows(page):
            return [{"id": id, "text": text} for id, text in self.rows.items()]

        self.add, self.remove, self.read = add, remove, rows

    def new_id(self):
        return str(uuid.uuid4()) if self.kind == "random" else next(self.counter)

    def reset(self, task):
        self.log.append("setup")
        self.rows.clear()
        time.sleep(self.setup_seconds)
        if self.kind == "from one":
            self.counter = itertools.count(1)
        self.rows[self.new_id()] = task.id

    def texts(self, task):
        return {"texts": list(self.rows.values())}


def random_agent(notes, seed):
    """Yields its pauses, and returns whether every answer was what a backend of its own would have given."""

    def steps(trial):
        chance = random.Random(f"{seed} {trial.task.id} {trial.index}")
        expected, ids = [trial.task.id], {}
        for turn in range(6):
            yield chance.uniform(0.01, 0.04)
            if (action := chance.choice(["add", "read", "read", "remove"])) == "add":
                expected.append(text := f"{turn}{chance.choice('ab')}")
                ids[text] = notes.add(text)["id"]
            elif action == "remove" and ids:
                text = chance.choice(sorted(ids))
                assert notes.remove(ids.pop(text))["text"] == text
                expected.remove(text)
            else:
                rows = notes.read(f"{turn}{chance.choice('ab')}")
                assert [row["text"] for row in rows] == expected
                assert all(ids.setdefault(row["text"], row["id"]) == row["id"] for row in rows)
        trial.state["expected"] = expected

    def agent(trial):
        for seconds in steps(trial):
            time.sleep(seconds)

    async def async_agent(trial):
        for seconds in steps(trial):
            await asyncio.sleep(seconds)

    return async_agent if seed % 2 else agent


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("ids", ["from one", "counting on", "random"])
def test_random_trials_that_overlap_each_see_a_backend_of_their_own(project, ids, seed):
    notes = Notes(ids, **({} if ids == "from one" else {"volatile": ["id"]}))
    tasks = [Task(id, "", lambda outcome: outcome["texts"] == outcome["expected"], state={}) for id in "xy"]
    hooks = {"setup": notes.reset, "snapshot": notes.texts}
    suite = Suite("s", random_agent(notes, seed), tasks, cassettes=Path("cassettes").absolute(), **hooks)

    for mode in ("record", "replay", "live"):
        result = suite.run(mode, trials=6)
        assert (result.passed, notes.strangers) == (12, []), (mode, [task.reason for task in result.tasks])


def meeting(count):
    """A function that returns only when that many trials are in it at once."""
    everyone = threading.Barrier(count, timeout=20)
    return lambda: everyone.wait() >= 0


def test_trials_think_side_by_side_after_new_writes_and_when_they_only_replay(project):
    notes, think = Notes(), meeting(4)

    def agent(trial):
        time.sleep(0.1)
        notes.add(str(trial.index))
        return think() and [row["text"] for row in notes.read(0)] == ["t", str(trial.index)]

    suite = one_task(agent, said_true, setup=notes.reset, snapshot=notes.texts)
    assert suite.run("record", trials=4).passed == 4
    notes.log.clear()
    assert (suite.run("record", trials=4).passed, notes.log) == (4, [])


@pytest.mark.parametrize("mode", ["record", "live"])
def test_reads_of_one_state_run_side_by_side_across_trials(project, mode):
    running, most = set(), []

    @tool(read_only=True)
    def search(words):
        running.add(words)
        time.sleep(0.15)
        most.append(len(running))
        running.remove(words)
        return words

    def agent(trial):
        time.sleep(0.03)
        return search(trial.index) == trial.index

    suite = one_task(agent, said_true, setup=lambda task: None)
    suite.run("record", trials=1)
    assert suite.run(mode, trials=6).passed == 6
    assert max(most) > 2


def test_a_known_write_is_sent_only_for_a_later_live_call_and_once_for_all_who_read_after_it(project):
    notes, page = Notes(), {"before": 0, "after": 0}

    def agent(trial):
        time.sleep(0.03)
        notes.read(page["before"] * trial.index)
        notes.add("known")
        return len(notes.read(page["after"] * trial.index)) == 2

    suite = one_task(agent, said_true, setup=notes.reset)
    suite.run("record", trials=1)
    notes.log.clear()
    page["before"] = 1
    assert suite.run("record", trials=8).passed == 8
    assert "add known" not in notes.log

    page.update(before=0, after=1)
    assert suite.run("record", trials=8).passed == 8
    assert notes.log.count("add known") == 2  # The second shows that the read can be repeated.


@pytest.mark.parametrize("mode", ["record", "live"])
def test_a_slow_setup_runs_once_a_trial(project, mode):
    notes = Notes(setup_seconds=0.25)

    def agent(trial):
        for turn in range(3):
            time.sleep(0.01)
            notes.add(f"{trial.index} {turn}")
        return True

    suite = one_task(agent, said_true, setup=notes.reset, snapshot=notes.texts)
    if mode == "live":
        suite.run("record", trials=1)
        notes.log.clear()
    assert (suite.run(mode, trials=3).passed, notes.log.count("setup")) == (3, 3)


@pytest.mark.parametrize("mode", ["record", "live"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_trial_whose_ids_would_not_come_again_keeps_the_backend(project, mode, snapshot):
    notes = Notes("random")

    def agent(trial):
        time.sleep(0.04)
        first = notes.read(0)[0]["id"]
        time.sleep(0.02)
        second = notes.add("new")["id"]
        time.sleep(0.02)
        return [notes.remove(id)["text"] for id in (first, second)] == [trial.task.id, "new"]

    hooks = {"setup": notes.reset, "snapshot": (lambda task: {"ids": list(notes.rows)}) if snapshot else None}
    suite = Suite("s", agent, [Task(id, "", said_true) for id in "wxyz"], cassettes=Path("c").absolute(), **hooks)
    assert suite.run("record", trials=1).passed == 4
    assert (suite.run(mode, trials=1).passed, notes.strangers) == (4, [])


def test_a_poll_is_not_started_over_by_other_trials(project):
    jobs = {}
    start = tool(lambda name: jobs.update({name: time.monotonic() + 0.1}), name="start")
    status = tool(lambda name: "done" if time.monotonic() > jobs[name] else "pending", name="status", read_only=True)

    def agent(trial):
        time.sleep(0.03)
        start(name := trial.index // 2)
        for _ in range(9):
            time.sleep(0.03)
            if status(name) == "done":
                return True

    suite = one_task(agent, said_true, setup=lambda task: jobs.clear())
    assert [suite.run(mode, trials=6).passed for mode in ("record", "replay")] == [6, 6]


def test_a_change_that_goes_through_no_tool_is_seen_though_another_trial_resets_it(project):
    notes, changed, finished = Notes(), threading.Event(), threading.Event()

    def agent(trial):
        if trial.index == 0:
            time.sleep(0.05)
            notes.read(0)
            notes.rows["x"] = "direct"
            changed.set(), finished.wait(10)
        else:
            changed.wait(10), notes.add("other"), finished.set()

    with pytest.raises(SandboxError, match="with no recorded write"):
        one_task(agent, bool, setup=notes.reset, snapshot=notes.texts).run("record", trials=2)


@pytest.mark.parametrize("setup", [None, lambda task: time.sleep(0.15)], ids=["no setup", "slow setup"])
@pytest.mark.parametrize("hazard", ["lock", "future", "timeout", "sync call"])
def test_a_trial_that_cannot_wait_for_one_that_keeps_the_backend_is_played_again(project, setup, hazard):
    lock, save = threading.Lock(), tool(lambda *key: key, name="save")

    @tool
    async def save_async(*key):
        return key

    def agent(trial):
        for turn in range(2):
            if hazard == "lock":
                with lock:
                    save(trial.task.id, turn)
            else:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(save, trial.task.id, turn).result(timeout=0.7)
            time.sleep(0.4)
        return True

    async def async_agent(trial):
        for turn in range(2):
            async with asyncio.timeout(0.7):
                await save_async(trial.task.id, turn) if hazard == "timeout" else save(trial.task.id, turn)
            await asyncio.sleep(0.4)
        return True

    tasks = [Task(id, "", said_true) for id in "xy"]
    agents = {"lock": agent, "future": agent}
    suite = Suite("s", agents.get(hazard, async_agent), tasks, cassettes=Path("c").absolute(), setup=setup, timeout=3)
    assert [suite.run(mode, trials=1).passed for mode in ("record", "replay")] == [2, 2]


def test_live_trials_overlap_only_once_a_recording_shows_that_the_agent_uses_its_tools(project):
    notes = Notes()

    def agent(trial):
        notes.rows[trial.index + 10] = "direct"
        time.sleep(0.03)
        return len(notes.rows) == 2

    assert one_task(agent, said_true, setup=notes.reset).run("live", trials=4).passed == 4


def test_a_live_trial_does_not_see_anothers_write_through_an_object_that_it_was_given(project):
    texts = []
    read = tool(lambda: texts, name="read", read_only=True)
    add = tool(lambda number: texts.append(number), name="add")

    def agent(trial):
        time.sleep(0.03)
        given = read()
        time.sleep(0.02 + 0.05 * trial.index)
        is_empty = not given
        add(trial.index), time.sleep(0.06)
        return is_empty

    suite = one_task(agent, said_true, setup=lambda task: texts.clear())
    assert [suite.run(mode, trials=4).passed for mode in ("record", "live")] == [4, 4]


WORKERS_SUITE = """
import time
from pathlib import Path
from replaybox import Suite, Task, tool

FILE = Path(__file__).with_name("backend.txt")

@tool
def add(text):
    with FILE.open("a") as file:
        file.write(text)
    return FILE.read_text()

def agent(trial):
    sent = ""
    for turn in range(4):
        time.sleep(0.05)
        sent += (text := f"{trial.index}{turn} ")
        assert add(text) == sent
    return True

suite = Suite("s", agent, [Task("t", "", lambda outcome: outcome.output)], setup=lambda task: FILE.write_text(""))
once = Suite("o", lambda trial: add("same"), [Task(id, "", lambda outcome: True) for id in "abcdef"])
"""


def test_processes_find_out_what_the_others_did_to_the_backend(project):
    Path("evals.py").write_text(WORKERS_SUITE)

    def record(name, trials):
        command = ["eval", f"evals.py:{name}", "--record", "--workers", "2", "-n", trials]
        return subprocess.run([sys.executable, "-m", "replaybox", *command], capture_output=True, text=True)

    assert "6/6" in (done := record("suite", "6")).stdout, done
    Path("backend.txt").write_text("")
    record("once", "1")
    assert Path("backend.txt").read_text() == "same"


def test_a_trial_that_is_played_again_does_not_ask_the_model_again(project):
    notes, lock = Notes("random"), threading.Lock()

    def agent(trial):
        turns = []
        for turn in range(2):
            body = {"model": "m", "messages": [{"role": "user", "content": f"{trial.index} {turn}"}]}
            httpx.post(f"{model.openai_url}/chat/completions", json=body).raise_for_status()
            with lock:
                turns.append(notes.add(f"{trial.index} {turn}")["text"])
            time.sleep(0.5)
        return len(turns) == 2

    with ScriptedModel(lambda chat: "go on") as model:
        result = one_task(agent, said_true, setup=notes.reset, timeout=9).run("record", trials=2)

    assert (result.passed, len(model.requests)) == (2, 4)


def test_a_tool_that_repeats_for_one_job_is_not_trusted_for_another(project):
    tickets = []

    @tool
    def run(command, id=None):
        if command == "open":
            tickets.append(str(uuid.uuid4()))
            return {"ticket": tickets[-1]}
        return {"ok": command == "ping" or id in tickets}

    def agent(trial):
        for _ in range(2):
            time.sleep(0.05), run("ping")
        ticket = run("open")["ticket"]
        time.sleep(0.1)
        return run("close", ticket)["ok"]

    tasks = [Task(id, "", said_true) for id in "xyz"]
    suite = Suite("s", agent, tasks, cassettes=Path("c").absolute(), setup=lambda task: tickets.clear())
    assert suite.run("record", trials=1).passed == 3
