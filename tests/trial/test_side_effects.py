"""What a call does besides answering is repeated in replay or refused, and right programs are left alone."""

import asyncio
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.suites import one_task

from replaybox import CassetteMiss, Sandbox, SandboxError, graders, tool

pytestmark = pytest.mark.usefixtures("project")


def suite_over(state, agent, grader, **options):
    """A suite whose backend is one flat dictionary, which begins as it is now."""
    start = dict(state)
    hooks = {"setup": lambda task: state.update(start), "snapshot": lambda task: dict(state)}
    return one_task(agent, grader, **hooks | options)


def passes(suite):
    return suite.run("record", trials=2).passed, suite.run(trials=2).passed


@pytest.mark.parametrize("writes_first", [False, True])
def test_a_read_that_changes_the_state_is_named_in_every_recording_and_never_passes(writes_first):
    state = {"seen": 0, "name": ""}
    rename = tool(lambda name: state.update(name=name), name="rename")
    harmless = tool(lambda: 1, name="harmless", read_only=True)
    peek = tool(lambda number: state.update(seen=1), name="peek", read_only=True)
    suite = suite_over(
        state, lambda trial: (writes_first and rename("a"), harmless(), peek(7), harmless()), graders.equals("seen", 0)
    )
    for _ in range(2):
        with pytest.raises(SandboxError, match=r"\(seen\) across peek\(number=7\)"):
            suite.run("record", trials=1)
    with pytest.raises(SandboxError, match="across the read peek"):
        suite.run(trials=1)


def test_a_read_may_change_a_volatile_field():
    state, ticks = {"read_at": 0, "n": 1}, itertools.count(1)
    peek = tool(lambda: state.update(read_at=next(ticks)), name="peek", read_only=True)
    assert passes(suite_over(state, lambda trial: peek(), graders.equals("n", 1), volatile=["read_at"])) == (2, 2)


@pytest.mark.parametrize("order", ["x", "rx", "xr", "xw", "wx", "wxr"])
def test_a_change_that_goes_through_no_tool_is_refused(order):
    state = {"deleted": False, "n": 0}
    steps = {
        "x": lambda: state.update(deleted=True),
        "r": tool(lambda: "fine", name="read", read_only=True),
        "w": tool(lambda: state.update(n=1), name="write"),
    }
    suite = suite_over(state, lambda trial: [steps[each]() for each in order], graders.equals("deleted", False))
    with pytest.raises(SandboxError, match=r"snapshot changed \(deleted\)"):
        suite.run("record", trials=1)


def test_a_job_that_each_poll_moves_on_is_no_error():
    state = {"polls": 0, "status": "running"}

    @tool(read_only=True)
    def get_status():
        state["polls"] += 1
        state["status"] = "done" if state["polls"] > 2 else "running"
        return state["status"]

    suite = suite_over(state, lambda trial: list(iter(get_status, "done")), graders.equals("status", "done"))
    assert passes(suite) == (2, 2)


@pytest.mark.parametrize("thinking", [0, 0.3], ids=["polled", "done at the first look"])
def test_a_job_that_ends_by_itself_is_graded_as_ended(thinking):
    state = {"status": "none"}

    @tool
    def start():
        state["status"] = "running"
        pool.submit(lambda: (time.sleep(0.15), state.update(status="done")))

    get_status = tool(lambda: state["status"], name="get_status", read_only=True)

    def agent(trial):
        start()
        time.sleep(thinking)
        while get_status() != "done":
            time.sleep(0.02)
        return tool(lambda index: index, name="fetch", read_only=True)(trial.index)

    with ThreadPoolExecutor(1) as pool:
        assert passes(suite_over(state, agent, graders.equals("status", "done"))) == (2, 2)


def test_a_slow_snapshot_is_not_taken_after_every_read_and_a_change_is_still_found():
    state, taken = {"n": 0}, []
    peek = tool(lambda number: state.update(n=number // 39), name="peek", read_only=True)

    def snapshot(task):
        taken.append(time.sleep(0.2))
        return dict(state)

    suite = suite_over(state, lambda trial: list(map(peek, range(40))), bool, snapshot=snapshot)
    with pytest.raises(SandboxError, match=r"\(n\) across peek"):
        suite.run("record", trials=1)
    assert len(taken) < 10


@dataclass
class Basket:
    items: list = field(default_factory=list)

    @tool
    def add(self, item):
        self.items.append(item)


class Order(BaseModel):
    status: str = "new"


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [3, 1, 2], lambda value: value.sort()),
        (lambda: [{"a": 1}, {"a": 2}], lambda value: value.reverse()),
        (lambda: [{"a": 1}, {"a": 2}], lambda value: value.pop(0)),
        (lambda: {"a": 1, "b": {"c": [1]}}, lambda value: (value.pop("a"), value["b"]["c"].append(2))),
        (lambda: {1, 2}, lambda value: value.add(3)),
        (lambda: ([1], 2), lambda value: value[0].clear()),
        (lambda: bytearray(b"ab"), lambda value: value.reverse()),
        (Order, lambda value: setattr(value, "status", "paid")),
    ],
)
def test_replay_repeats_a_change_to_an_argument(cassette, make, change):
    change(expected := make())
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            tool(change, name="change")(value := make())
        assert value == expected != make()


def test_an_object_that_replay_has_changed_can_go_on_live_and_keeps_its_parts(cassette):
    for items in ("a", "abc", "abc"):
        with Sandbox(cassette, mode="record", setup=lambda: None):
            basket = Basket(own := [])
            for item in items:
                basket.add(item)
        assert own == list(items)


def test_a_changed_argument_keeps_its_secret(cassette):
    sign = tool(lambda request: request.update(signed=True), name="sign")
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            sign(request := {"password": "correct-horse-9"})
        assert request == {"password": "correct-horse-9", "signed": True}
    assert "correct-horse-9" not in cassette.read_text()


def by_rename(path):
    Path("part").write_text("new")
    Path("part").replace("out.txt")


WRITERS = {
    "a fixed name": lambda path: Path("out.txt").write_text("new"),
    "a rename": by_rename,
    "a child": lambda path: subprocess.call([sys.executable, "-c", f"open({path!r}, 'w').write('new')"]),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_an_agent_may_not_read_a_file_that_a_recorded_tool_wrote(cassette, writer):
    export = tool(WRITERS[writer], name="export")
    for mode in ("record", "replay"):
        with pytest.raises(SandboxError, match=r"out\.txt, which the tool export writes"), Sandbox(cassette, mode=mode):
            export("out.txt" if writer == "a child" else "")
            Path("out.txt").read_text()


def test_files_that_only_tools_read_or_that_the_agent_rewrites_are_fine(cassette):
    save = tool(lambda text: Path("db.txt").write_text(text), name="save")
    load = tool(lambda: Path("db.txt").read_text(), name="load", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            save("a")
            assert load() == "a"
            Path("db.txt").write_text("mine")
            assert Path("db.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("guard", "passed"),
    [
        (graders.never("refund"), 0),
        (graders.never("refund", order="B"), 1),
        (graders.never("mail"), 0),
        (graders.at_most(1, "refund"), 1),
        (graders.at_most(0, "refund"), 0),
        (graders.only_writes("cancel"), 0),
        (graders.only_writes("cancel", "refund", "mail"), 1),
        (graders.expected_writes("cancel"), 1),
    ],
)
def test_guards_see_the_writes_that_a_tool_calls_in_every_mode(guard, passed):
    mail = tool(lambda: None, name="mail", stub=None, scope=())
    refund = tool(lambda order: mail(), name="refund")
    cancel = tool(lambda order: refund(order), name="cancel")
    suite = one_task(lambda trial: cancel("A"), guard, setup=lambda task: None)
    results = [suite.run(mode, trials=1) for mode in ("live", "record", "replay")]
    assert [(each.passed, each.failed) for each in results] == [(passed, 1 - passed)] * 3


@pytest.mark.parametrize("kind", ["task", "pool"])
def test_guards_see_a_write_in_work_that_the_agent_left_running(kind):
    refund, tasks = tool(lambda: None, name="refund"), []

    async def later():
        await asyncio.sleep(0.05)
        refund()

    async def leaves_a_task(trial):
        tasks.append(asyncio.create_task(later()))

    with ThreadPoolExecutor(1) as pool:
        agent = leaves_a_task if kind == "task" else lambda trial: pool.submit(asyncio.run, later()) and None
        suite = one_task(agent, graders.never("refund"), setup=lambda task: None)
        assert [suite.run(mode, trials=2).failed for mode in ("record", "replay")] == [2, 2]


def test_guards_wait_for_a_job_that_is_still_in_the_queue_of_its_pool():
    refund = tool(lambda: None, name="refund")
    with ThreadPoolExecutor(1) as pool:
        suite = one_task(lambda trial: pool.submit(refund) and None, graders.never("refund"))
        pool.submit(time.sleep, 1.5)
        assert suite.run("record", trials=1).failed == 1


def test_a_write_that_a_tool_left_running_is_an_error_where_there_are_guards():
    refund = tool(lambda: None, name="refund")
    with ThreadPoolExecutor(1) as pool:
        cancel = tool(lambda: pool.submit(lambda: (time.sleep(0.2), refund())) and None, name="cancel")
        suite = one_task(lambda trial: cancel(), graders.never("refund"))
        with pytest.raises(SandboxError, match="cancel left something running that called the write refund"):
            suite.run("record", trials=1)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_tool_never_acts_on_an_object_that_setup_has_replaced(cassette, in_place):
    backend = {"counter": {"n": 5}}
    bump = tool(lambda counter, by: counter.update(n=counter["n"] + by), name="bump", ignore="counter")

    def setup():
        backend["counter"].update(n=0) if in_place else backend.update(counter={"n": 0})

    def record(*steps):
        with Sandbox(cassette, mode="record", setup=setup, snapshot=lambda: backend["counter"]) as box:
            counter = backend["counter"]
            for by in steps:
                bump(counter, by)
        return box.outcome["n"]

    if in_place:
        assert (record(1), record(1, 2)) == (1, 3)
    else:
        with pytest.raises(CassetteMiss, match="bump was handed a dict that `setup` then replaced"):
            record(1)


def busy_wait():
    started = datetime.now(UTC)
    while (datetime.now(UTC) - started).total_seconds() < 0.1:
        pass


async def async_wait():
    deadline = time.time() + 0.1
    while time.time() < deadline:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("wait", [busy_wait, lambda: asyncio.run(async_wait())])
def test_a_deadline_passes_in_a_live_tool_and_its_timestamps_stay_frozen(cassette, wait):
    stamp = tool(lambda: (wait(), time.time())[1], name="stamp")
    with Sandbox(cassette, mode="record", timeout=10, setup=wait):
        assert stamp() == time.time()


def test_a_slow_tool_that_only_stamps_rows_sees_one_instant(cassette):
    stamps = tool(lambda: [time.sleep(0.1) or time.time() for _ in range(8)], name="stamps")
    with Sandbox(cassette, mode="record"):
        assert set(stamps()) == {time.time()}


def test_timeout_ends_a_sandbox_whose_tool_keeps_sleeping(cassette):
    stuck, started = tool(lambda: [time.sleep(0.05) for _ in range(200)], name="stuck"), time.monotonic()
    with pytest.raises(CassetteMiss, match="timed out"), Sandbox(cassette, mode="record", timeout=0.2):
        stuck()
    assert time.monotonic() - started < 5
