"""Recording in the middle of a trial: setup, catching up, generated values, polling and outages."""

import asyncio
import itertools
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, tool


def test_the_first_unknown_call_resets_the_backend_and_catches_up(cassette, shop):
    with shop.sandbox(cassette, "record"):
        shop.refund("A100"), shop.refund("A200")
    shop.log.clear()

    with shop.sandbox(cassette, "record"):
        shop.refund("A100")
        assert shop.log == []
        assert shop.get_order("A200").status == "paid"
        shop.refund("A200")
        assert shop.get_order("A200").status == "refunded"

    assert shop.log == ["setup", "refund A100", "get A200", "refund A200", "get A200"]


def test_a_changed_starting_state_is_drift_and_nothing_is_stored(cassette, shop):
    seed = {"status": "paid"}

    def start():
        shop.reset()
        shop.orders["A200"] |= seed

    with shop.sandbox(cassette, "record", setup=start):
        shop.get_order("A100")
    before = cassette.read_bytes()
    seed["status"] = "lost"

    with pytest.raises(CassetteMiss, match="orders.A200.status  recorded 'paid', live 'lost'") as stop:  # noqa: RUF043
        with shop.sandbox(cassette, "record", setup=start):
            shop.get_order("A200")
    assert stop.value.cause == "drift"
    assert cassette.read_bytes() == before


def test_a_write_that_answers_differently_is_drift(cassette, shop):
    with Sandbox(cassette, mode="record"):
        shop.refund("A100")
    with pytest.raises(CassetteMiss, match="drifted: refund"), Sandbox(cassette, mode="record", setup=lambda: None):
        shop.refund("A100"), shop.get_order("A100")


def test_with_no_setup_only_the_trial_that_wrote_may_go_live_near_its_write(cassette, shop):
    tools = shop.tools(
        get_order={"read_only": True, "scope": "orders/{order_id}"}, refund={"scope": "orders/{order_id}"}
    )
    with Sandbox(cassette, mode="record"):
        tools.refund("A100"), tools.refund("A1000")
    shop.log.clear()

    with pytest.raises(CassetteMiss, match="without `setup`"), Sandbox(cassette, mode="record"):
        tools.refund("A100")
        assert tools.get_order("A200").status == "paid"
        tools.get_order("A100")
    assert shop.log == ["get A200"]


def test_with_no_setup_no_other_task_repeats_a_write(shop):
    tasks = [Task(id, "", lambda outcome: True) for id in ("first", "second")]
    result = Suite("s", lambda trial: shop.refund("A100"), tasks, cassettes=shop.cassettes).run(
        "record", trials=2, jobs=1
    )
    assert shop.log == ["refund A100"]
    assert [(task.passed, task.unresolved) for task in result.tasks] == [(2, 0), (0, 2)]


def test_a_write_cut_off_by_an_outage_is_neither_retried_nor_repeated(cassette):
    sent = []

    @tool
    def pay():
        sent.append(1)
        raise ConnectionResetError

    for cause in ("outage", "miss"):
        with pytest.raises(CassetteMiss) as stop, Sandbox(cassette, mode="record"):
            pay()
        assert (stop.value.cause, sent) == (cause, [1])


def test_a_read_is_retried_and_its_outage_is_not_stored(cassette):
    class Refused(Exception):
        status_code = 503

    failures = [Refused(), TimeoutError()]

    @tool(read_only=True)
    def status():
        if failures:
            raise RuntimeError("the request failed") from failures.pop()
        return "up"

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert status() == "up"


def test_a_missing_snapshot_is_a_miss_only_when_read_and_record_takes_it(cassette, shop):
    with Sandbox(cassette, mode="record"):
        shop.refund("A100")

    with shop.sandbox(cassette, "replay", state={"local": 1}) as box:
        shop.refund("A100")
    assert (len(box.outcome.writes), box.outcome["local"]) == (1, 1)
    with pytest.raises(CassetteMiss, match="no snapshot"):
        box.outcome.get("orders")

    for mode in ("record", "replay"):
        with shop.sandbox(cassette, mode) as box:
            shop.refund("A100")
        assert box.outcome.changes["orders.A100.status"] == ("paid", "refunded")


class Job:
    def __init__(self):
        self.reset()

        @tool(read_only=True)
        def status():
            self.polls += 1
            return "done" if self.polls >= 3 else "pending"

        self.status = status
        self.report = tool(lambda kind: f"{kind}, {min(self.polls, 3)} polls", name="report", read_only=True)

    def reset(self):
        self.polls = 0


def test_polling_replays_in_order_and_then_the_last_answer_holds(cassette, project):
    job = Job()
    with Sandbox(cassette, mode="record"):
        assert [job.status() for _ in range(3)] == ["pending", "pending", "done"]
        job.report("full")

    with Sandbox(cassette, mode="replay"):
        assert [job.status() for _ in range(5)] == ["pending", "pending", "done", "done", "done"]
        assert job.report("full") == "full, 3 polls"
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        job.status(), job.report("full")
    with Sandbox(cassette, mode="record", setup=job.reset):
        while job.status() != "done":
            pass
        assert job.report("short") == "short, 3 polls"


def test_polling_recorded_as_writes_is_polling_once_declared_read_only(cassette, project):
    job = Job()
    as_write = tool(job.status)
    with Sandbox(cassette, mode="record"):
        [as_write() for _ in range(3)], job.report("full")

    as_read = tool(job.status, read_only=True)
    with Sandbox(cassette, mode="replay"):
        assert [as_read() for _ in range(4)] == ["pending", "pending", "done", "done"]
        assert job.report("full") == "full, 3 polls"


def test_running_out_of_calls_on_a_held_answer_is_a_miss(cassette):
    job = Job()
    with Sandbox(cassette, mode="record"):
        job.status()
    with pytest.raises(CassetteMiss, match="past its last recorded answer"):
        with Sandbox(cassette, mode="replay", max_calls=20):
            while job.status() != "done":
                pass


def test_record_mode_polls_on_where_the_first_trial_gave_up(cassette, project):
    job = Job()
    with Sandbox(cassette, mode="record"):
        job.status()
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, setup=job.reset, max_calls=20):
            while job.status() != "done":
                pass
        assert job.polls == 3


def test_live_reads_run_side_by_side_and_writes_one_at_a_time_as_they_arrived(cassette):
    events = []

    async def work(name):
        events.append(f"+{name}")
        await asyncio.sleep(0.02 if name in "ac" else 0)
        events.append(f"-{name}")
        return name

    read, write = tool(work, name="read", read_only=True), tool(work, name="write")

    async def agent(mode):
        async with Sandbox(cassette, mode=mode):
            return await asyncio.gather(read("a"), read("b"), write("c"), write("d"), read("e"))

    assert asyncio.run(agent("record")) == asyncio.run(agent("replay")) == list("abcde")
    assert " ".join(events) == "+a +b -b -a +c -c +d -d +e -e"


def test_reads_from_a_thread_pool_run_side_by_side(cassette):
    everyone = threading.Barrier(4, timeout=10)
    read = tool(lambda n: everyone.wait() >= 0 and n, name="read", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode), ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read, range(4))) == [0, 1, 2, 3]


def test_a_sync_call_catches_up_an_async_write_after_an_async_setup(cassette, project):
    state = []

    async def reset():
        await asyncio.sleep(0)
        state.clear()

    @tool
    async def push():
        await asyncio.sleep(0)
        state.append(1)

    size = tool(lambda: len(state), name="size", read_only=True)

    async def agent(then):
        async with Sandbox(cassette, mode="record", setup=reset):
            await push()
            return then()

    asyncio.run(agent(lambda: None))
    assert asyncio.run(agent(size)) == 1


@pytest.mark.parametrize("kind", ["sync", "async", "async agent with sync tools"])
def test_trials_take_turns_on_the_backend_and_waiting_is_not_timed(shop, kind):
    stack = []

    def push(n):
        stack.append(n)
        time.sleep(0.1)
        return list(stack)

    async def push_async(n):
        await asyncio.sleep(0)
        return push(n)

    pushing = tool(push_async if kind == "async" else push, name="push")

    async def async_agent(trial):
        first = pushing(trial.index)
        await (first if kind == "async" else asyncio.sleep(0.01))
        second = pushing("end")
        return (await second if kind == "async" else second) == [trial.index, "end"]

    def sync_agent(trial):
        return pushing(trial.index) and pushing("end") == [trial.index, "end"]

    agent = sync_agent if kind == "sync" else async_agent
    task = Task("t", "", lambda outcome: outcome.output)
    suite = Suite("s", agent, [task], cassettes=shop.cassettes, setup=lambda task: stack.clear(), timeout=1.2)
    assert suite.run("record").passed == 8


def test_isolated_trials_record_at_once_and_the_first_answer_wins(shop):
    everyone, answers = threading.Barrier(4, timeout=10), itertools.count()
    draw = tool(lambda: (everyone.wait(), next(answers))[1], name="draw", read_only=True)
    seen = []
    task = Task("t", "", lambda outcome: seen.append(outcome.output) is None)
    suite = Suite("s", lambda trial: draw(), [task], cassettes=shop.cassettes, setup=lambda task: None, isolated=True)
    assert suite.run("record", trials=4).passed == 4
    assert len(set(seen)) == 1


def test_a_recorded_tool_may_not_touch_the_local_world(cassette):
    with (
        pytest.raises(SandboxError, match=r"peek uses trial\.state.*always_run"),
        Sandbox(cassette, mode="record") as box,
    ):
        tool(lambda: box.trial.state, name="peek", read_only=True)()
    with pytest.raises(SandboxError, match=r"save changed trial\.dir"), Sandbox(cassette, mode="record") as box:
        tool(lambda: (box.trial.dir / "a").write_text("x"), name="save")()


def test_a_path_under_the_trial_folder_is_matched_by_name_and_content(cassette):
    upload = tool(lambda path: {"path": str(path), "size": path.stat().st_size}, name="upload")
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, files={"a.txt": "four"}) as box:
            path = box.trial.dir / "a.txt"
            assert upload(path) == {"path": str(path), "size": 4}
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay", files={"a.txt": "other"}) as box:
        upload(box.trial.dir / "a.txt")


def test_an_error_raised_while_the_agent_handles_a_timeout_of_its_own_is_an_answer(cassette):
    look = tool(lambda: {}["A100"], name="look")
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            try:
                raise TimeoutError
            except TimeoutError:
                with pytest.raises(KeyError):
                    look()


def test_trials_that_wait_for_the_backend_leave_a_shared_pool_to_its_holder(shop):
    def agent(trial):
        pool.submit(shop.refund, "A100", reason=str(trial.index)).result()
        time.sleep(0.03)
        return pool.submit(shop.get_order, "A100").result()

    task = Task("t", "", lambda outcome: outcome.output.status == "refunded")
    with ThreadPoolExecutor(2) as pool:
        suite = Suite("s", agent, [task], cassettes=shop.cassettes, setup=shop.reset, timeout=5)
        assert suite.run("record").passed == 8


def test_a_pool_that_runs_whole_sandboxes_keeps_its_size(project):
    threads = set()
    work = tool(lambda: time.sleep(0.02), name="work")

    def record(number):
        with Sandbox(f"{number}.jsonl", mode="record", setup=lambda: None):
            threads.add(threading.get_ident()), work()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(record, (time.sleep(0.005) or number for number in range(12))))
    assert len(threads) == 2


def test_a_backend_that_uses_up_the_trials_time_is_an_outage(shop, monkeypatch):
    slow = tool(lambda: time.sleep(0.8), name="slow", read_only=True)
    suite = Suite("s", lambda trial: slow(), [Task("t", "", bool)], cassettes=shop.cassettes, timeout=0.3)
    assert suite.run("record", trials=1).tasks[0].reason.startswith("outage: timed out")

    monkeypatch.chdir(shop.cassettes)
    time.sleep(0.8)
    assert Path.cwd() == shop.cassettes  # The call has ended by now, and its thread has left the folder alone.


def test_in_live_mode_too_writes_run_one_at_a_time(cassette):
    events = []
    write = tool(lambda number: (events.append("in"), time.sleep(0.02), events.append("out")), name="write")
    with Sandbox(cassette, mode="live"), ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert events == ["in", "out"] * 4


def test_a_connection_from_another_thread_is_a_mistake_in_the_suite_and_no_answer(shop):
    with closing(sqlite3.connect(":memory:")) as connection:
        count = tool(lambda: connection.execute("SELECT 1").fetchone(), name="count", read_only=True)
        with pytest.raises(SandboxError, match="check_same_thread"):
            Suite("s", lambda trial: count(), [Task("t", "", bool)], cassettes=shop.cassettes).run("record")
    assert "ProgrammingError" not in (shop.cassettes / "s" / "t.jsonl").read_text()
