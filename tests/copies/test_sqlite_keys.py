"""A path names a SQLite row by its primary key, as it does a PostgreSQL row."""

import sqlite3
from contextlib import closing

import pytest

from replaybox import Sandbox, Suite, Task, graders

SEED = """
    CREATE TABLE orders (id INTEGER PRIMARY KEY, status);
    INSERT INTO orders VALUES (1, 'paid'), (2, 'paid'), (3, 'paid');
    CREATE TABLE lines (item, orders, count, PRIMARY KEY (orders, item));
    INSERT INTO lines VALUES ('mug', 1, 1);
    CREATE TABLE codes (code TEXT PRIMARY KEY, uses);
    INSERT INTO codes VALUES (NULL, 1), (NULL, 2);
"""


def run(database, script):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)


@pytest.fixture
def files(tmp_path):
    run(tmp_path / "seed.db", SEED)
    return {"shop.db": tmp_path / "seed.db"}


@pytest.mark.parametrize(
    ("script", "changed"),
    [
        ("DELETE FROM orders WHERE id = 1", ["orders.1"]),
        ("UPDATE orders SET status = 'sent' WHERE id = 3", ["orders.3.status"]),
        ("UPDATE lines SET count = 2", ["lines.1,mug.count"]),
        ("UPDATE codes SET uses = 5 WHERE uses = 1", ["codes.0.uses"]),
    ],
)
def test_a_change_names_only_the_row_that_changed(tmp_path, files, script, changed):
    with Sandbox(tmp_path / "cassette.jsonl", files=files) as box:
        run(box.trial.dir / "shop.db", script)

    assert list(box.outcome.changes) == changed


@pytest.mark.parametrize(
    ("grader", "passes"),
    [
        (graders.equals("orders.2.status", "sent"), True),
        (graders.equals("orders.1.status", "paid"), False),
        (graders.subset({"orders": {2: {"status": "sent"}}}), True),
        (graders.subset({"3": {"status": "sent"}}, "orders"), False),
        (graders.subset({"orders": [{"id": 2}, {"id": 3}]}), True),
        (graders.only_changed("orders.1", "orders.2.status", "notes.9"), True),
        (graders.only_changed("orders.2", "notes"), False),
    ],
)
def test_graders_find_a_row_by_its_key(project, files, grader, passes):
    def agent(trial):
        run(
            trial.dir / "shop.db",
            """DELETE FROM orders WHERE id = 1; UPDATE orders SET status = 'sent' WHERE id = 2;
               CREATE TABLE notes (id INTEGER PRIMARY KEY); INSERT INTO notes VALUES (9);""",
        )

    result = Suite("s", agent, [Task("t", "", grader, files=files)]).run(trials=1)

    assert (result.passed, result.failed) == (passes, not passes)


def test_a_stored_trial_keeps_the_keys(project, files):
    project.write(
        "suite.py",
        """
        import sqlite3
        from pathlib import Path
        from replaybox import Suite, Task, graders

        def agent(trial):
            sqlite3.connect(trial.dir / "shop.db").executescript("DELETE FROM orders WHERE id = 1").connection.close()

        checks = [graders.only_changed("orders.1"), graders.equals("orders.3.id", 3)]
        suite = Suite("s", agent, [Task("t", "", checks, files={"shop.db": Path("seed.db")})])
        """,
    )
    project.sandbox("eval", "suite.py", "-n", "1", code=0)

    assert "1/1" in project.sandbox("regrade", "last", code=0).stdout
    assert "orders.2" not in project.sandbox("show", "last", "t", "0", code=0).stdout
