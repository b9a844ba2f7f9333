"""Recording in the middle of a trial: setup, catching up, generated values, polling and outages."""

import asyncio
import itertools
import random
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, real_time, tool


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
    with shop.sandbox(cassette, "record"):
        shop.get_order("A100")
    before = cassette.read_bytes()

    def other_start():
        shop.reset()
        shop.orders["A200"]["status"] = "lost"

    with pytest.raises(CassetteMiss, match="orders.A200.status  recorded 'paid', live 'lost'") as stop:  # noqa: RUF043
        with shop.sandbox(cassette, "record", setup=other_start):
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


class Desk:
    """A backend that generates ids."""

    def __init__(self, ids):
        self.tickets = {}

        @tool(volatile=["id", "created_at"])
        def create_ticket(title):
            with real_time():
                ticket = {"id": next(ids), "title": title, "created_at": time.time(), "quantity": 0}
            self.tickets[str(ticket["id"])] = ticket
            return {**ticket, "url": f"/tickets/{ticket['id']}"}

        @tool
        def set_quantity(ticket_id, quantity):
            self.tickets[str(ticket_id)]["quantity"] = quantity
            return self.tickets[str(ticket_id)]

        self.create_ticket, self.set_quantity = create_ticket, set_quantity
        self.fetch = tool(lambda url: self.tickets[url.rpartition("/")[2]], name="fetch", read_only=True)
        self.link = tool(lambda target: str(target) in self.tickets, name="link")
        self.options = {"setup": lambda *_: self.tickets.clear(), "snapshot": lambda *_: {"tickets": self.tickets}}


@pytest.mark.parametrize("ids", [lambda: itertools.count(1), lambda: iter(lambda: str(uuid.uuid4()), None)])
def test_trials_keep_the_recorded_id_while_live_calls_get_todays(cassette, project, ids):
    desk = Desk(ids())
    with Sandbox(cassette, mode="record", **desk.options):
        ticket = desk.create_ticket("printer")

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, **desk.options) as box:
            assert desk.create_ticket("printer") == ticket
            assert desk.fetch(ticket["url"])["id"] == ticket["id"]
            updated = desk.set_quantity(ticket["id"], quantity=1)
        assert updated == {"id": ticket["id"], "title": "printer", "created_at": ticket["created_at"], "quantity": 1}
        assert box.outcome["tickets"] == {str(ticket["id"]): updated}
    assert str(ticket["id"]) not in desk.tickets


def test_a_number_that_may_or_may_not_be_an_id_is_drift(cassette, project):
    desk = Desk(itertools.count(1))
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    with pytest.raises(CassetteMiss, match="may or may not") as stop, Sandbox(cassette, mode="record", **desk.options):
        desk.link(desk.create_ticket("printer")["id"])
    assert stop.value.cause == "drift"


@pytest.mark.parametrize("name", ["approve", "list_comments", "comments"])
def test_a_plain_id_in_an_answer_is_the_tickets_only_if_the_tool_names_nothing_else(cassette, project, name):
    desk = Desk(itertools.count(1))
    ask = tool(lambda ticket_id: {"id": 2}, name=name)
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    refusal = nullcontext() if name == "approve" else pytest.raises(CassetteMiss, match="may or may not be")
    with refusal, Sandbox(cassette, mode="record", **desk.options):
        assert ask(desk.create_ticket("printer")["id"]) == {"id": 1}


def after_catching_up(cassette, write, then, **options):
    """What `then` makes of a write's recorded answer, once the backend has made that write again."""
    options = {"setup": lambda: None} | options
    with Sandbox(cassette, mode="record", **options):
        write()
    with Sandbox(cassette, mode="record", **options):
        return then(write())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("order #{}", "order #1002"),
        ("order_{}.pdf", "order_1002.pdf"),
        ("costs ${}", "costs $1001"),
        ("{} units", "1001 units"),
        ("where id in ({})", "where id in (1002)"),
        ("what about {}?", None),
    ],
)
def test_a_number_in_text_is_translated_left_alone_or_drift(cassette, project, text, expected):
    ids, sent = itertools.count(1001), []
    create = tool(lambda: {"id": next(ids)}, name="create_order", volatile="id")
    search = tool(lambda text: sent.append(text), name="search", read_only=True)
    with nullcontext() if expected else pytest.raises(CassetteMiss, match="may or may not"):
        after_catching_up(cassette, create, lambda order: search(text.format(order["id"])))
    assert sent == ([expected] if expected else [])


@pytest.mark.parametrize("in_text", [False, True])
@pytest.mark.parametrize(("table", "expected"), [("orders", [2]), ("customers", [])])
def test_a_generic_tool_gets_todays_id_only_for_the_same_table(cassette, project, table, expected, in_text):
    ids, sent = itertools.count(1), []
    create = tool(lambda: {"id": next(ids)}, name="create_order", volatile="id")
    get = tool(lambda table, id: sent.append(id), name="get", read_only=True)
    run = tool(lambda sql: sent.append(int(sql[-1])), name="run", read_only=True)
    with suppress(CassetteMiss):
        after_catching_up(cassette, create, lambda _: run(f"from {table} where id = 1") if in_text else get(table, 1))
    assert sent == expected


@pytest.mark.parametrize("volatile", ["id", "result"])
@pytest.mark.parametrize("answer", ["{}", "Created ticket {}"])
def test_an_id_that_a_write_returns_bare_is_translated(cassette, project, volatile, answer):
    rows = []
    create = tool(
        lambda: rows.append({"id": uuid.uuid4().hex}) or answer.format(rows[-1]["id"]), name="create", volatile=volatile
    )
    exists = tool(lambda id: {"id": id} in rows, name="exists", read_only=True)
    options = {"setup": rows.clear, "snapshot": lambda: {"rows": rows}}
    assert after_catching_up(cassette, create, lambda text: exists(text.split()[-1]), **options)


@pytest.mark.parametrize(
    ("maker", "name", "argument"),
    [("create_order", "cancel_order", "id"), ("create_order", "get_order", "oid"), ("create", "set_quantity", "id")],
)
def test_a_small_id_is_translated_for_a_tool_that_names_the_same_thing(cassette, project, maker, name, argument):
    ids, seen = itertools.count(1), []
    create_order = tool(lambda: {"id": next(ids)}, name=maker, volatile=["id"])
    use = tool(lambda **arguments: seen.append(arguments), name=name)
    with Sandbox(cassette, mode="record", setup=seen.clear):
        create_order()
    with Sandbox(cassette, mode="record", setup=seen.clear):
        use(**{argument: create_order()["id"], "quantity": 1})
    assert seen == [{argument: 2, "quantity": 1}]


@pytest.mark.parametrize("name", ["get", "lookup", "get_status", "get_user"])
@pytest.mark.parametrize("field", ["id", "order_id"])
@pytest.mark.parametrize("has_snapshot", [False, True])
def test_a_plain_id_that_may_be_another_things_is_drift(cassette, project, name, field, has_snapshot):
    ids, row = itertools.count(1), {}
    create = tool(lambda: row.update(id=next(ids)) or {field: row["id"]}, name="create_order", volatile=[field])
    user = tool(lambda id: {1: "first user", 2: "second user"}[id], name=name, read_only=True)
    hooks = {"setup": row.clear, "snapshot": (lambda: {"rows": [row]}) if has_snapshot else None}
    with Sandbox(cassette, mode="record", **hooks):
        create()
    with pytest.raises(CassetteMiss, match="may or may not be"), Sandbox(cassette, mode="record", **hooks):
        create(), user(1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (lambda id, n: {"orders": n, "num_orders": n - 1}, {"orders": 2, "num_orders": 1}),
        (lambda id, n: {"orders": [id]}, {"orders": [1]}),
        (lambda id, n: {"orders": [(id, "pen", n + 5)]}, {"orders": [(1, "pen", 7)]}),
        (lambda id, n: {"rows": {id: {"id": id, "n": n}}}, {"rows": {1: {"id": 1, "n": 2}}}),
        (lambda id, n: {"rows": {str(id): {"id": id, "n": n}}}, {"rows": {"1": {"id": 1, "n": 2}}}),
        (lambda id, n: {"orders": [(id, "pen", n)]}, None),
        (lambda id, n: {"orders": {id: n}}, None),
    ],
)
def test_a_count_or_a_cell_that_equals_a_small_id_is_never_taken_for_it(cassette, project, shape, expected):
    ids, order = itertools.count(1), {}
    create_order = tool(lambda: order.update(id=next(ids), n=9) or order, name="create_order", volatile=["id"])
    shrink = tool(lambda: order.update(n=2), name="shrink")
    hooks = {"setup": order.clear, "snapshot": lambda: shape(**order) if order else {}}
    with Sandbox(cassette, mode="record", **hooks):
        create_order()
    with nullcontext() if expected else pytest.raises(CassetteMiss, match="may or may not be the generated id"):
        with Sandbox(cassette, mode="record", **hooks) as box:
            create_order(), shrink()
        assert dict(box.outcome) == expected


def test_one_bare_id_does_not_make_an_id_of_every_bare_number(cassette, project):
    ids, orders = itertools.count(1), []
    create = tool(lambda: orders.append({"id": next(ids)}) or orders[0]["id"], name="create_order", volatile=["id"])
    stock = tool(lambda: 2, name="stock", read_only=True)
    hooks = {"setup": orders.clear, "snapshot": lambda: {"orders": orders}}
    with Sandbox(cassette, mode="record", **hooks):
        create()
    with pytest.raises(CassetteMiss, match="resets the backend's counters"), Sandbox(cassette, mode="record", **hooks):
        create(), stock()


def test_a_volatile_result_hides_no_other_tools_drift(cassette, project):
    counts = itertools.count()
    create = tool(lambda: uuid.uuid4().hex, name="create", volatile="result")
    pay, look = tool(lambda: next(counts), name="pay"), tool(lambda: 1, name="look")
    with pytest.raises(CassetteMiss, match="drifted: pay"):
        after_catching_up(cassette, lambda: (create(), pay()), lambda _: look())


def test_reads_that_were_recorded_apart_agree_on_an_id_that_the_write_hides(cassette, project):
    rows = []
    add = tool(lambda: rows.append({"id": uuid.uuid4().hex}), name="add", volatile="id")
    listing, first = tool(lambda: rows, name="ls", read_only=True), tool(lambda: rows[0], name="first", read_only=True)
    for read in (listing, first):
        with Sandbox(cassette, mode="record", setup=rows.clear):
            add(), read()
    with Sandbox(cassette, mode="replay"):
        add()
        assert listing() == [first()]


@pytest.mark.parametrize(
    "arrange", [lambda rows: dict(sorted(rows.items())), lambda rows: sorted(rows.values(), key=str)]
)
def test_records_that_the_backend_sorts_by_a_random_id_are_paired_truly(cassette, project, arrange):
    rows, draw = {}, random.Random(1)

    @tool(volatile="id")
    def add(name):
        id = "".join(draw.choices("ABCDEFGH", k=6))
        rows[id] = {"id": id, "name": name}
        return id

    name_of = tool(lambda id: rows[id]["name"], name="name_of", read_only=True)
    options = {"setup": rows.clear, "snapshot": lambda: {"rows": arrange(rows)}}
    names = after_catching_up(cassette, lambda: [*map(add, "aabcd")], lambda ids: [*map(name_of, ids)], **options)
    assert names == [*"aabcd"]


def test_a_live_write_that_would_repeat_a_known_id_is_a_miss(cassette, project):
    desk = Desk(iter([2, 1, 2]))
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    with pytest.raises(CassetteMiss) as stop, Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer"), desk.create_ticket("screen")
    assert stop.value.cause == "miss"


@pytest.mark.parametrize("id", ["id", "invoice"])
def test_writes_recorded_apart_never_hand_one_trial_the_same_id(cassette, project, id):
    notes = []
    add = tool(lambda user: notes.append(user) or {id: len(notes)}, name="add", scope="{user}", volatile=id)
    for user in "ab":
        with Sandbox(cassette, mode="record", setup=notes.clear):
            assert add(user) == {id: 1}
    with pytest.raises(CassetteMiss, match=f"both got {id}"), Sandbox(cassette, mode="replay"):
        add("a"), add("b")


def test_eight_trials_that_stray_after_a_random_id_all_finish_and_replay(shop):
    desk = Desk(iter(lambda: uuid.uuid4().hex, None))

    def agent(trial):
        ticket = desk.create_ticket("printer")
        desk.set_quantity(ticket["id"], trial.index)
        return ticket["id"], desk.fetch(ticket["url"])["quantity"]

    def saved(outcome):
        id, quantity = outcome.output
        return outcome["tickets"][id]["quantity"] == quantity == outcome.writes[1].args["quantity"]

    suite = Suite("desk", agent, [Task("t", "", saved)], cassettes=shop.cassettes, **desk.options)
    assert suite.run("record").passed == 8
    desk.tickets = None
    assert suite.run("replay").passed == 8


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
