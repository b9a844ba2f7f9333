"""Measure private PostgreSQL copies beside pytest-postgresql, and the cost of a trial as the seed grows.

    python benchmarks/postgres_copies.py [peer] [size]

Needs PostgreSQL, libfaketime, and the `test` and `benchmark` dependency groups. Times are wall time.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from replaybox import Sandbox, graders, postgres

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.postgres import execute, service

TRIALS = 200
ROWS_A_MEGABYTE = 3400
SEED = """
CREATE TABLE orders (id int PRIMARY KEY, status text, note text);
INSERT INTO orders SELECT n, 'paid', repeat(md5(n::text), 7) FROM generate_series(1, {rows}) n;
"""
# Both sides run these statements, and check the row. One trial in WRITE_EVERY writes.
WORK = """
def work(connection, n):
    connection.execute("SELECT * FROM orders WHERE id BETWEEN %s AND %s + 20", [n, n]).fetchall()
    if n % {write_every} == 0:
        connection.execute("UPDATE orders SET status = 'refunded' WHERE id = %s", [n + 1])
    connection.commit()
    return "paid" if n % {write_every} else "refunded"
"""
OURS = """
import psycopg
from replaybox import Suite, Task, postgres

def agent(trial):
    with psycopg.connect(trial.database) as connection:
        return trial.index, work(connection, trial.index)

def right(outcome):
    n, status = outcome.output
    return outcome.changes == ({} if status == "paid" else {f"orders.{n + 1}.status": ("paid", status)})

suite = Suite("bench", agent, [Task("t", "", right)], database=postgres("seed.sql"))
"""
THEIRS = """
from pathlib import Path
import pytest
from pytest_postgresql import factories

seed = [Path("seed.sql")]
server = factories.postgresql_noproc("127.0.0.1", {port}, "admin", load=seed, create_strategy={strategy!r})
database = factories.postgresql("server")

@pytest.mark.parametrize("n", range({trials}))
def test_trial(database, n):
    status = work(database, n)
    assert database.execute("SELECT status FROM orders WHERE id = %s", [n + 1]).fetchone() == (status,)
"""


def write_seed(folder, megabytes):
    """The comment makes the seed new, so that its loading is part of the time."""
    path = folder / "seed.sql"
    path.write_text(f"{SEED.format(rows=megabytes * ROWS_A_MEGABYTE)} -- {time.time_ns()}")
    return path


def seconds(folder, *arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def peer(folder):
    print(f"| {TRIALS} trials, 50 MB | replaybox | pytest-postgresql | With `file_copy` |\n|---|--:|--:|--:|")
    with service() as url:  # Starting this server is not counted against pytest-postgresql.
        # Its faster way of copying takes PostgreSQL 18.
        has_file_copy = execute(url, "SELECT 1 FROM pg_settings WHERE name = 'file_copy_method'")
        for name, write_every in (("Every trial writes", 1), ("One in four writes", 4)):
            write_seed(folder, 50)
            work = WORK.format(write_every=write_every)
            (folder / "suite.py").write_text(work + OURS)
            ours, cells = seconds(folder, "replaybox", "eval", "suite.py", "-n", TRIALS), []
            for strategy in (None, "file_copy") if has_file_copy else [None]:
                tests = THEIRS.format(port=urlsplit(url).port, strategy=strategy, trials=TRIALS)
                (folder / "test_peer.py").write_text(work + tests)
                theirs = seconds(folder, "pytest", "-p", "no:asyncio", "test_peer.py")
                cells.append(f"{theirs:.1f} s, {theirs / ours:.1f}×")  # noqa: RUF001
            print(f"| {name} | {ours:.1f} s | {' | '.join(cells)} |", flush=True)


def size(folder):
    print("| Seed | A trial that changes one row, graded | Waiting for a copy, with none ready |\n|---|--:|--:|")
    for megabytes in (5, 50, 500):
        database, waits, trials = postgres(write_seed(folder, megabytes)), [], []
        for n in range(1, 8):
            with Sandbox(folder / "none.jsonl", mode="replay", database=database, clock="2024-05-15") as box:
                start = time.perf_counter()
                url = box.trial.database
                waits.append(time.perf_counter() - start)
                start = time.perf_counter()
                with psycopg.connect(url) as connection:
                    connection.execute("UPDATE orders SET status = 'refunded' WHERE id = %s", [n])
            assert graders.equals(f"orders.{n}.status", "refunded")(box.outcome)[0]
            assert graders.only_changed(f"orders.{n}")(box.outcome)[0]
            trials.append(time.perf_counter() - start)
        print(
            f"| {megabytes} MB | {statistics.median(trials) * 1e3:.0f} ms | {statistics.median(waits) * 1e3:.0f} ms |"
        )


if __name__ == "__main__":
    parts = {"peer": peer, "size": size}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
