"""A generated id reaches the backend as today's id for the same thing, or the call is not sent."""

import ast
import hashlib
import itertools
import json
import random
import re
import time
import uuid
from contextlib import nullcontext, suppress
from functools import partial
from urllib.parse import quote, unquote

import pytest

from replaybox import CassetteMiss, Sandbox, Suite, Task, real_time, tool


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

        @tool(ids={"ticket_id": "id", "quantity": None})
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


@pytest.mark.parametrize("is_the_ticket", [True, False])
def test_a_second_setup_shows_whether_a_number_in_an_answer_is_the_id(cassette, project, is_the_ticket):
    desk = Desk(itertools.count(1))

    @tool
    def approve():
        number = int(*desk.tickets) if is_the_ticket else 2
        return {"id": number, "text": f"Approved {number}, 2 left"}

    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    with Sandbox(cassette, mode="record", **desk.options):
        number = desk.create_ticket("printer")["id"] if is_the_ticket else desk.create_ticket("printer") and 2
        assert approve() == {"id": number, "text": f"Approved {number}, 2 left"}


def after_catching_up(cassette, write, then, **options):
    """What `then` makes of a write's recorded answer, once the backend has made that write again."""
    options = {"setup": lambda: None} | options
    with Sandbox(cassette, mode="record", **options):
        write()
    with Sandbox(cassette, mode="record", **options):
        return then(write())


@pytest.mark.parametrize("text", ["order #{}", "order_{}.pdf", "costs ${}", "{} units", "where id in ({})", "{}"])
@pytest.mark.parametrize("choice", [0, 1], ids=["it is the id", "it is not"])
def test_a_number_in_text_is_not_sent_until_the_declaration_in_the_message_is_made(cassette, project, text, choice):
    ids, sent = itertools.count(1001), []
    create = tool(lambda: {"id": next(ids)}, name="create_order", volatile="id")

    def search(order, **options):
        tool(lambda text: sent.append(text), name="search", read_only=True, **options)(text.format(order["id"]))

    with pytest.raises(CassetteMiss, match="may or may not") as stop:
        after_catching_up(cassette, create, search)
    assert sent == []
    declarations = re.findall(r"(?m)^    ids=(.*})  if", str(stop.value))
    after_catching_up(cassette, create, partial(search, ids=ast.literal_eval(declarations[choice])))
    assert sent == [text.format(1001 if choice else 1003)]


@pytest.mark.parametrize("text", ["127.0.0.1", "1.5 kg", "at 10:1", "2024-05-01", "v1", "10"])
def test_digits_inside_another_number_or_word_are_no_id(cassette, project, text):
    ids = itertools.count(1)
    create, say = tool(lambda: {"id": next(ids)}, name="create", volatile="id"), tool(lambda text: text, name="say")
    assert after_catching_up(cassette, create, lambda _: say(text)) == text


@pytest.mark.parametrize(("table", "expected"), [("orders", [2]), ("customers", [])])
def test_a_generic_tool_gets_todays_id_only_for_the_same_table(cassette, project, table, expected):
    ids, sent = itertools.count(1), []
    insert = tool(lambda table: {"row_id": next(ids)}, name="insert", volatile="row_id")
    get = tool(lambda table, row_id: sent.append(row_id), name="get", read_only=True)
    with suppress(CassetteMiss):
        after_catching_up(cassette, lambda: insert("orders"), lambda _: get(table, 1))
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
    ("field", "argument", "declared"),
    [("order_id", "order_id", {}), ("orderId", "order_id", {}), ("id", "oid", {"oid": "create_order.id"})],
)
def test_a_small_id_is_translated_under_its_own_name_or_where_declared(cassette, project, field, argument, declared):
    ids, seen = itertools.count(1), []
    create_order = tool(lambda: {field: next(ids)}, name="create_order", volatile=field)
    use = tool(lambda **arguments: seen.append(arguments), name="use", ids={"quantity": None})
    after_catching_up(
        cassette, create_order, lambda order: use(**{argument: order[field], "quantity": 1}), ids=declared
    )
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
        (lambda id, n: {"orders": [(id, "pen", n)]}, {"orders": [(1, "pen", 2)]}),
        (lambda id, n: {"orders": {id: n}}, {"orders": {1: 2}}),
    ],
)
def test_a_count_or_a_cell_that_equals_a_small_id_is_never_taken_for_it(cassette, project, shape, expected):
    ids, order = itertools.count(1), {}
    create_order = tool(lambda: order.update(id=next(ids), n=9) or order, name="create_order", volatile=["id"])
    shrink = tool(lambda: order.update(n=2), name="shrink")
    hooks = {"setup": order.clear, "snapshot": lambda: shape(**order) if order else {}}
    with Sandbox(cassette, mode="record", **hooks):
        create_order()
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
    with Sandbox(cassette, mode="record", **hooks):
        assert (create(), stock()) == (1, 2)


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
    desk = Desk(itertools.chain([2], itertools.cycle([1, 2])))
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


def test_a_counter_that_runs_into_a_known_id_gives_the_new_thing_another(cassette, project):
    desk = Desk(itertools.chain([2], itertools.count(1)))
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, **desk.options) as box:
            tickets = desk.create_ticket("printer"), desk.create_ticket("screen")
        assert {id: row["title"] for id, row in box.outcome["tickets"].items()} == {
            str(each["id"]): each["title"] for each in tickets
        }
        assert len(box.outcome["tickets"]) == 2


class Tracker:
    """Its `setup` gives the labels new ids, and lists them in another order."""

    def __init__(self, ids, as_text=False, **options):
        self.ids, self.names, self.received = ids, ["bug", "docs", "help"], []
        shown = json.dumps if as_text else lambda value: value
        self.labels = tool(lambda: shown(self.rows), name="labels", read_only=True, **options)
        self.label = tool(
            lambda name: shown({**self.find("name", name), "colour": "red"}), name="label", read_only=True
        )
        self.touch = tool(lambda: None, name="touch")
        self.add = tool(lambda label_id: self.received.append(self.find("label_id", label_id)["name"]), name="add")

    def find(self, field, value):
        return next((row for row in self.rows if row[field] == value), {"name": f"stale {value}"})

    def setup(self):
        self.names.append(self.names.pop(0))
        self.rows = [{"label_id": next(self.ids), "name": name} for name in self.names]

    def id_of(self, name):
        rows = self.labels()
        return next(row["label_id"] for row in (json.loads(rows) if type(rows) is str else rows) if row["name"] == name)


KINDS_OF_ID = {
    "counter": lambda: itertools.count(1),
    "counter that setup resets": lambda: itertools.cycle([1, 2, 3]),
    "UUID": lambda: iter(lambda: str(uuid.uuid4()), None),
}
every_kind_of_id = pytest.mark.parametrize("ids", KINDS_OF_ID.values(), ids=KINDS_OF_ID)


@every_kind_of_id
@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("after_a_live_write", [False, True])
def test_an_id_that_setup_generates_anew_is_sent_as_todays_or_not_at_all(
    cassette, project, ids, as_text, after_a_live_write
):
    def add_docs(tracker):
        with Sandbox(cassette, mode="record", setup=tracker.setup):
            label = tracker.id_of("docs")
            after_a_live_write and tracker.touch()
            tracker.add(label)

    tracker = Tracker(ids(), as_text)
    with Sandbox(cassette, mode="record", setup=tracker.setup):
        tracker.labels()
    with pytest.raises(CassetteMiss, match=r'add volatile=\["label_id"\]'):
        add_docs(tracker)
    assert tracker.received == [] and '"add"' not in cassette.read_text()

    add_docs(declared := Tracker(tracker.ids, as_text, volatile="label_id"))
    assert declared.received == ["docs"]


def test_a_read_that_has_changed_stops_no_call_that_takes_nothing_from_it(cassette, project):
    draws = itertools.count(100)
    weather, pay = tool(lambda: {"wind": next(draws)}, name="weather", read_only=True), tool(lambda to: to, name="pay")
    assert after_catching_up(cassette, weather, lambda _: pay("the landlord")) == "the landlord"


@every_kind_of_id
@pytest.mark.parametrize("is_touched", [False, True], ids=["in one state", "in two states"])
def test_one_thing_has_one_id_in_reads_that_were_recorded_apart(cassette, project, ids, is_touched):
    tracker = Tracker(ids(), volatile="label_id")
    with Sandbox(cassette, mode="record", setup=tracker.setup):
        is_touched and tracker.touch(), tracker.labels()
    with Sandbox(cassette, mode="record", setup=tracker.setup):
        tracker.label("docs")
    with Sandbox(cassette, mode="replay"):
        label = tracker.label("docs")
        is_touched and tracker.touch()
        assert tracker.id_of("docs") == label["label_id"]


@pytest.mark.parametrize("options", [{"volatile": "table_name"}, {"unordered": "result"}, {}])
def test_a_reordered_list_teaches_no_translation(cassette, project, options):
    tables, received = ["customers", "order_items"], []

    def run_sql(query):
        return [{"table_name": name} for name in tables] if query == "SHOW TABLES" else received.append(query)

    sql = tool(run_sql, **options)
    with nullcontext() if options else pytest.raises(CassetteMiss, match=r'order, add unordered=\["result"\]$'):
        after_catching_up(
            cassette, lambda: sql("SHOW TABLES"), lambda _: sql("DELETE FROM customers"), setup=tables.reverse
        )
    assert received == (["DELETE FROM customers"] if options else [])


@pytest.mark.parametrize(
    "listing", [list, lambda ids: [{"job_id": id} for id in ids], lambda ids: f"Jobs: {', '.join(ids)}"]
)
def test_ids_with_nothing_to_tell_them_apart_are_never_paired_by_position(cassette, project, listing):
    jobs, sent = [], []
    ls = tool(lambda: listing(jobs), name="ls", read_only=True, volatile="result")
    cancel = tool(lambda job_id: sent.append(job_id), name="cancel")

    def setup():
        jobs[:] = uuid.uuid4().hex, uuid.uuid4().hex

    with pytest.raises(CassetteMiss, match="nothing shows what that is today"):
        after_catching_up(cassette, ls, lambda found: cancel(re.search("[0-9a-f]{32}", str(found))[0]), setup=setup)
    assert sent == []


@pytest.mark.parametrize(
    ("shorten", "is_sent"), [(str, True), (lambda sha: sha[:7], True), (lambda sha: sha[:5], False), (str.upper, False)]
)
def test_a_hash_in_a_log_is_translated_whole_or_shortened_and_never_sent_stale(cassette, project, shorten, is_sent):
    builds, commits, sent = itertools.count(), {}, []

    def setup():
        commits.update({text: hashlib.sha1(b"%d" % next(builds)).hexdigest() for text in ("First", "Second")})

    def git_log():
        return "\n\n".join(f"Commit: {sha}\nAuthor: Shop\nMessage: {text}" for text, sha in commits.items())

    log, show = (
        tool(git_log, read_only=True, volatile="result"),
        tool(lambda revision: sent.append(revision), name="show"),
    )
    with nullcontext() if is_sent else pytest.raises(CassetteMiss, match="may or may not"):
        after_catching_up(cassette, log, lambda text: show(shorten(text.split()[-5])), setup=setup)
    assert sent == ([shorten(commits["Second"])] if is_sent else [])


@pytest.mark.parametrize("answers", [("Saved note 1", "Sent mail 2"), ("saved", "sent"), ("17", "4")])
def test_a_volatile_text_is_never_taken_for_another_calls_answer(cassette, project, answers):
    calls = [tool(lambda text=text: {"type": "text", "text": text}, name=f"call_{text}") for text in answers]
    look = tool(lambda: {"type": "text", "text": answers[1]}, name="look", read_only=True)
    for call in (calls[0], look):
        with Sandbox(cassette, mode="record", setup=list, volatile=["text"]):
            answer = call()
    assert answer["text"] == answers[1]


def test_the_suggested_declaration_leaves_a_quantity_in_the_same_statement_alone(cassette, project):
    ids, sent = itertools.count(1), []
    insert = tool(lambda: {"id": next(ids)}, name="insert", volatile="id")
    run = tool(lambda sql: sent.append(sql), name="run")
    with pytest.raises(CassetteMiss) as stop:
        after_catching_up(cassette, insert, lambda row: run(f"DELETE FROM orders WHERE id = {row['id']}"))
    declared = ast.literal_eval(re.findall(r"(?m)^    ids=(.*})  if", str(stop.value))[0])
    assert declared == {"id = {}": "insert.id"}
    with pytest.raises(CassetteMiss, match=r'"quantity = {}": None'):
        after_catching_up(cassette, insert, lambda row: run("UPDATE orders SET quantity = 1"), ids=declared)
    assert sent == []


@pytest.mark.parametrize(
    ("field", "source", "expected"),
    [("id", "list_orders.id", []), ("id", "misspelt", []), ("id", "id", [2]), ("note_id", "order_id", [1])],
)
def test_an_id_from_another_tool_than_the_declared_one_is_not_sent_stale(cassette, project, field, source, expected):
    ids, sent = itertools.count(1), []
    create = tool(lambda: {field: next(ids)}, name="create", volatile=field)
    ship = tool(lambda order: sent.append(order), name="ship", ids={"order": source})
    with nullcontext() if expected else pytest.raises(CassetteMiss, match=f"declared to hold {source}"):
        after_catching_up(cassette, create, lambda row: ship(row[field]))
    assert sent == expected


@pytest.mark.parametrize("source", ["result", "labels.result"])
def test_a_declaration_may_name_a_volatile_field_around_the_id(cassette, project, source):
    tracker = Tracker(itertools.count(1), volatile="result")
    with Sandbox(cassette, mode="record", setup=tracker.setup):
        tracker.labels()
    with Sandbox(cassette, mode="record", setup=tracker.setup, ids={"label_id": source}):
        tracker.add(tracker.id_of("docs"))
    assert tracker.received == ["docs"]


LISTINGS = {
    "tuples": list,
    "keys": dict,
    "keys of rows": lambda rows: {id: {"name": name} for id, name in rows},
    "links": lambda rows: [{"url": f"/labels/{id}", "name": name} for id, name in rows],
    "columns": lambda rows: {"ids": [id for id, _ in rows], "names": [name for _, name in rows]},
}


@pytest.mark.parametrize("show", LISTINGS.values(), ids=LISTINGS)
def test_an_id_that_now_names_another_row_is_not_sent(cassette, project, show):
    names, sent = ["bug", "docs"], []
    labels = tool(lambda: show(list(enumerate(names, 1))), name="labels", read_only=True)
    add = tool(lambda label: sent.append(label), name="add")
    with pytest.raises(CassetteMiss, match="has not given again"):
        after_catching_up(cassette, labels, lambda _: add(2), setup=names.reverse)
    assert sent == []


@pytest.mark.parametrize(
    ("pack", "turned", "expected"),
    [
        (dict, ["ids"], []),
        (dict, ["names"], []),
        (dict, ["ids", "names"], [2]),
        (lambda table: list(table.values()), ["names"], []),
    ],
)
def test_an_id_in_a_volatile_table_of_columns_is_sent_only_if_its_row_is_the_same(
    cassette, project, pack, turned, expected
):
    table, sent = {"ids": [1, 2], "names": ["bug", "docs"]}, []
    labels = tool(lambda: pack(table), name="labels", read_only=True, volatile="result")
    add = tool(lambda label: sent.append(label), name="add")
    with suppress(CassetteMiss):
        after_catching_up(cassette, labels, lambda _: add(2), setup=lambda: [table[each].reverse() for each in turned])
    assert sent == expected


@pytest.mark.parametrize("pack", [str, lambda key: {key: True}], ids=["as a value", "as a key"])
def test_a_key_without_digits_that_is_gone_is_not_sent(cassette, project, pack):
    keys, sent = ["qwzk", "pfvx"], []
    labels = tool(lambda: {keys[0]: "bug"}, name="labels", read_only=True)
    add = tool(lambda label: sent.append(label), name="add")
    with pytest.raises(CassetteMiss, match="has not given again"):
        after_catching_up(cassette, labels, lambda rows: add(pack(*rows)), setup=keys.reverse)
    assert sent == []


def test_an_id_that_the_agent_takes_out_of_a_volatile_link_is_translated(cassette, project):
    made, sent = [], []
    create = tool(lambda: made.append(str(uuid.uuid4())) or {"url": f"/a/{made[-1]}"}, name="create", volatile="url")
    close = tool(lambda id: sent.append(id), name="close")
    after_catching_up(cassette, create, lambda ticket: close(ticket["url"].rpartition("/")[2]))
    assert sent == [made[1]]


def test_no_declaration_is_offered_for_a_number_that_is_the_id_in_two_tables(cassette, project):
    counters, sent = {"orders": itertools.count(1), "notes": itertools.count(1, 5)}, []
    insert = tool(lambda table: {"id": next(counters[table])}, name="insert", volatile="id")
    delete = tool(lambda row: sent.append(row), name="delete", ids={"row": "insert.id"})
    with pytest.raises(CassetteMiss, match="of several things") as stop:
        after_catching_up(cassette, lambda: [insert("orders"), insert("notes")], lambda rows: delete(rows[0]["id"]))
    assert sent == [] and "ids=" not in str(stop.value)


@pytest.mark.parametrize("is_listed_first", [False, True])
def test_a_new_thing_is_not_taken_for_an_old_one_that_has_its_status(cassette, project, is_listed_first):
    rows = []

    def add(title):
        rows.append({"id": uuid.uuid4().hex, "title": title, "status": "open"})
        return {"id": rows[-1]["id"], "status": "open"}

    create, tickets = tool(add, name="create"), tool(lambda: rows, name="tickets", read_only=True)
    options = {"setup": lambda: rows.clear() or add("old"), "volatile": ["id"]}
    for call in (tickets, partial(create, "new"))[:: 1 if is_listed_first else -1]:
        with Sandbox(cassette, mode="record", **options):
            call()
    with Sandbox(cassette, mode="replay", **options):
        assert tickets()[0]["id"] != create("new")["id"]


def test_two_things_that_only_the_arguments_tell_apart_keep_their_own_ids(cassette, project):
    ids = {}
    user = tool(lambda name: {"id": ids.setdefault(name, uuid.uuid4().hex), "role": "admin"}, name="u", read_only=True)
    touch = tool(lambda: None, name="touch")
    options = {"setup": ids.clear, "volatile": ["id"]}
    with Sandbox(cassette, mode="record", **options):
        touch(), user("ann")
    with Sandbox(cassette, mode="record", **options):
        user("bob")
    with Sandbox(cassette, mode="replay", **options):
        bob, _, ann = user("bob"), touch(), user("ann")
    assert bob["id"] != ann["id"]


@pytest.mark.parametrize(
    "stamp", ["2026-03-{:02}T09:00:{:02}Z".format, lambda day, second: day * 1e8 + 1e9 + second / 64]
)
def test_a_new_time_that_starts_like_an_earlier_one_of_today_is_stored_as_it_is(cassette, project, stamp):
    days, seconds, today = itertools.count(1), itertools.count(1), []
    create = tool(lambda name: {"created_at": stamp(today[-1], next(seconds))}, name="create", volatile="created_at")
    made = after_catching_up(
        cassette, lambda: create("a"), lambda _: create("b"), setup=lambda: today.append(next(days))
    )
    assert made == {"created_at": stamp(2, 3)}


def test_an_id_that_a_model_gives_as_a_float_is_translated(cassette, project):
    desk = Desk(itertools.count(1))
    close = tool(lambda ticket: desk.tickets[f"{ticket:.0f}"]["title"], name="close", ids={"ticket": "id"})
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    with Sandbox(cassette, mode="record", **desk.options):
        assert close(float(desk.create_ticket("printer")["id"])) == "printer"


def test_a_long_id_is_translated_at_the_end_of_a_longer_word(cassette, project):
    desk = Desk(iter(lambda: str(uuid.uuid4()), None))
    follow = tool(lambda link: desk.tickets[unquote(link).rpartition("/")[2]]["title"], name="follow")
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    with Sandbox(cassette, mode="record", **desk.options):
        assert follow(f"/go?to={quote(desk.create_ticket('printer')['url'], safe='')}") == "printer"


@pytest.mark.parametrize(
    ("first", "spell"),
    [(7, float), (uuid.UUID(int=2**128 // 7), str.upper), (uuid.UUID(int=2**128 // 7), lambda id: uuid.UUID(id).hex)],
)
def test_an_undeclared_id_is_not_sent_in_another_spelling(cassette, project, first, spell):
    ids, sent = [first if type(first) is int else str(first)], []
    find = tool(lambda: {"id": ids[0]}, name="find", read_only=True)
    close = tool(lambda ticket: sent.append(ticket), name="close")
    with Sandbox(cassette, mode="record", setup=sent.clear):
        find()
    ids[0] = 8 if type(first) is int else str(uuid.uuid4())
    with pytest.raises(CassetteMiss, match="was not sent"), Sandbox(cassette, mode="record", setup=sent.clear):
        close(spell(find()["id"]))
    assert not sent


def test_a_relative_link_is_translated_after_its_host(cassette, project):
    desk = Desk(itertools.count(1))
    with Sandbox(cassette, mode="record", **desk.options):
        desk.create_ticket("printer")
    with Sandbox(cassette, mode="record", **desk.options):
        ticket = desk.create_ticket("printer")
        assert desk.fetch("https://desk.example" + ticket["url"])["id"] == ticket["id"]


def test_a_listing_with_links_is_recorded_after_a_new_row_has_been(cassette, project):
    numbers, rows = itertools.count(1), []

    def add(title):
        rows.append({"id": (number := next(numbers)), "title": title, "url": f"/tickets/{number}"})
        return rows[-1]

    def reset():
        rows.clear()
        add("printer"), add("copier")

    options = {"setup": reset, "snapshot": lambda: {"rows": rows}, "volatile": ["id"]}
    create, listing = tool(add), tool(lambda: rows, name="listing", read_only=True)
    with Sandbox(cassette, mode="record", **options):
        seeded = listing()
    with Sandbox(cassette, mode="record", **options):
        scanner = create("scanner")
        assert listing() == [*seeded, scanner]
