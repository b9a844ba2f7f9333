"""What graders see of a trial's PostgreSQL database, at the time and in a stored run."""

import datetime as dt
import json
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.rows import dict_row
from support.postgres import NOON, SHOP, SUITE, run_sql, sandbox

from replaybox import SandboxError, Suite, Task, graders, postgres, tool

DATABASE = postgres(SHOP)


def outcome_of(*statements):
    with sandbox(DATABASE) as box:
        for statement in statements:
            run_sql(statement)
    return box.outcome


def test_tables_have_typed_values_and_the_names_of_their_schemas():
    outcome = outcome_of()
    assert list(outcome) == ["crm.Odd % name", "events", "filler", "lines", "notes", "orders"]
    assert outcome["orders"][1] == {"id": 20, "status": "paid", "total": Decimal("7.5"), "placed": dt.date(2024, 4, 20)}
    assert outcome["crm.Odd % name"] == [
        {
            "id": UUID(int=1),
            "at": dt.datetime.fromisoformat(NOON),
            "ends": "infinity",
            "data": {"a": [1]},
            "tags": ["x", "y"],
            "blob": b"\0\xff",
            "score": 0.1,
            "span": "[1,5)",
        }
    ]
    assert outcome.changes == {}


def test_rows_are_matched_by_primary_key_and_not_by_position():
    outcome = outcome_of("DELETE FROM orders WHERE id = 10", "UPDATE orders SET status = 'refunded' WHERE id = 30")
    assert list(outcome.changes) == ["lines.10,mug", "orders.10", "orders.30.status"]
    assert outcome.changes["orders.30.status"] == ("paid", "refunded")
    assert [row["id"] for row in outcome.initial["orders"]] == [10, 20, 30]
    assert [row["id"] for row in outcome["orders"]] == [20, 30]
    assert graders.equals("orders.30.status", "refunded")(outcome)[0]
    assert graders.equals("lines.20,mug.amount", 2)(outcome)[0]
    assert graders.equals(["crm.Odd % name", UUID(int=1), "score"], 0.1)(outcome)[0]
    for absent in ("orders.10.status", "orders.0.status", "orders.x.status", "lines.20.amount"):
        assert "found nothing" in graders.equals(absent, "paid")(outcome)[1]
    assert graders.only_changed("orders.10", "orders.*.status", "lines")(outcome)[0]
    assert "orders.30.status" in graders.only_changed("orders.10", "lines")(outcome)[1]


@pytest.mark.parametrize(
    ("statement", "paths"),
    [
        ("UPDATE orders SET total = total", []),
        ("BEGIN; DELETE FROM orders; ROLLBACK", []),
        ("INSERT INTO notes VALUES ('same')", ["notes.added.0"]),
        ("DELETE FROM notes WHERE text = 'same'", ["notes.removed.0", "notes.removed.1"]),
        ("TRUNCATE lines", ["lines.10,mug", "lines.20,mug"]),
        ("DROP TABLE notes", ["notes"]),
        ("CREATE TABLE crm.fresh ()", ["crm.fresh"]),
        ("ALTER TABLE events ADD note text", ["events.1,2023.note"]),
        ("ALTER TABLE lines DISABLE TRIGGER USER; DELETE FROM lines WHERE amount = 1", ["lines.10,mug"]),
        ("ALTER TYPE status RENAME VALUE 'paid' TO 'due'", [f"orders.{id}.status" for id in (10, 20, 30)]),
        ("UPDATE events SET year = 2024", ["events.1,2023", "events.1,2024"]),
        ("DROP TABLE events_2023", ["events.1,2023"]),
        (
            "SET datestyle = 'SQL, DMY'; SET extra_float_digits = -15; UPDATE \"Odd % name\" SET data = '{\"a\": [2]}'",
            [f"crm.Odd % name.{UUID(int=1)}.data.a.0"],
        ),
    ],
)
def test_every_way_of_changing_a_table_is_seen_and_is_gone_in_the_next_trial(statement, paths):
    assert list(outcome_of(statement).changes) == paths
    assert outcome_of("SELECT nextval('orders_id_seq')").changes == {}


STATEMENTS = [
    "INSERT INTO orders (status, total) VALUES ('paid', 1)",
    "INSERT INTO orders VALUES (10, 'paid')",
    "UPDATE orders SET id = id + 1 WHERE id <> 10",
    "UPDATE orders SET total = total * 2",
    "UPDATE orders SET total = total / 2",
    "DELETE FROM orders WHERE id = 10",
    "INSERT INTO notes SELECT * FROM notes",
    "DELETE FROM notes WHERE ctid = (SELECT min(ctid) FROM notes)",
    "UPDATE notes SET text = NULL WHERE text = 'other'",
    "TRUNCATE notes",
    "ALTER TABLE lines RENAME amount TO quantity",
    "INSERT INTO lines VALUES (30, 'a,\"b\"', 1) ON CONFLICT (order_id, sku) DO UPDATE SET sku = 'c'",
]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(STATEMENTS), min_size=3, max_size=10))
def test_the_outcome_holds_the_rows_that_the_database_does(statements):
    with sandbox(DATABASE) as box, psycopg.connect(box.trial.database, autocommit=True, row_factory=dict_row) as own:
        for statement in statements:
            try:
                own.execute(statement)
            except psycopg.Error:
                pass
        tables = {name: own.execute(f"TABLE {name}").fetchall() for name in ("orders", "lines", "notes")}
        so_far = box.outcome.changes
    assert box.outcome.changes == so_far
    for name, rows in tables.items():
        assert sorted(box.outcome[name], key=repr) == sorted(rows, key=repr)


def test_same_state_as_compares_with_reference_sql_on_a_copy_of_its_own(project):
    def agent(trial):
        run_sql(f"UPDATE orders SET total = 0 WHERE {('id = 20', 'total = 7.5', 'id >= 20')[trial.index]}")

    reference = graders.same_state_as([("run_sql", {"query": "UPDATE orders SET total = 0 WHERE id IN (20)"})])
    Suite("on-postgres", agent, [Task("t", "", reference)], database=DATABASE, clock=NOON).run(trials=3, out="run")
    trials = sorted(
        map(json.loads, (project.root / "run/trials.jsonl").open("rb").readlines()), key=lambda t: t["index"]
    )
    assert [trial["verdict"] for trial in trials] == ["passed", "passed", "failed"]
    assert "orders.30.total" in trials[2]["reason"]


def test_a_recorded_tool_may_not_use_the_database(cassette):
    from replaybox import Sandbox, current_trial

    @tool
    def forgot_always_run():
        return current_trial().database

    with pytest.raises(SandboxError, match=r"uses trial\.database.*always_run"):
        with Sandbox(cassette, mode="record", database=DATABASE, clock=NOON):
            forgot_always_run()


def test_a_stored_run_holds_changes_and_what_was_read_and_is_enough_to_go_on_from(project):
    seed = project.write("seed.sql", SHOP.read_text())
    suite = f"""
        def agent(trial):
            which = "id >= 20" if trial.index % 2 else "id = 20"
            sql(f"UPDATE orders o{{trial.index}} SET status = 'refunded' WHERE {{which}}")

        def right(outcome):
            return len(outcome[os.environ.get("TABLE", "orders")]) > 2

        guard = graders.only_changed(os.environ.get("FREE", "orders.20"))
        task = Task("refund", "", [right, graders.equals("filler.7.n", 7), guard])
        suite = Suite("s", agent, [task], database=postgres("seed.sql"), clock="{NOON}")
    """
    project.write("suite.py", SUITE, suite)
    summary = project.sandbox("eval", "suite.py", "--out", "run", code=1).stdout
    assert "4 of 4 failures left orders.30.status='refunded'; 0 of 4 passes did" in summary
    stored = (project.root / "run/trials.jsonl").read_text()
    assert "2024-04-20" in stored and "filler text 7" in stored and "filler text 8" not in stored

    no_server = {"REPLAYBOX_POSTGRES_BIN": "/nowhere"}
    assert "orders.30.status: 'paid' -> 'refunded'" in project.sandbox("show", "run", "refund", 1, env=no_server).stdout
    assert "8/8" in project.sandbox("regrade", "run", env=no_server | {"FREE": "orders"}, code=0).stdout
    assert "orders.30.status" in project.sandbox("repro", "run", "refund", 1, code=1).stdout

    unread = {"FREE": "orders", "TABLE": "filler"}
    assert "8/8" in project.sandbox("regrade", "run", env=unread, code=0).stdout
    seed.write_text(f"{seed.read_text()} DELETE FROM filler;")
    assert "lacks the table 'filler'" in project.sandbox("regrade", "run", env=unread, code=3).stdout
