"""Trials on PostgreSQL disturb no other, run under their own clock, and reach no other address."""

import asyncio
import datetime as dt
import socket
import threading

import asyncpg
import httpx
import psycopg
import psycopg2
import pytest
from psycopg_pool import NullConnectionPool
from scripted_model import ScriptedModel
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine
from support.postgres import NOON, SHOP, execute, run_sql, sandbox
from support.spread_suites import wait_until

from replaybox import CassetteMiss, SandboxError, Suite, Task, current_trial, graders, postgres, tool

DATABASE = postgres(SHOP)


def run(agent, *tasks, trials=1, jobs=8, **options):
    result = Suite("on-postgres", agent, tasks, **{"database": DATABASE, "clock": NOON} | options).run(
        trials=trials, jobs=jobs
    )
    return {task.id: task.passed for task in result.tasks}


def test_64_trials_at_once_see_only_their_own_rows(project):
    all_have_written = threading.Barrier(64, timeout=120)

    def agent(trial):
        run_sql(f"INSERT INTO orders (status, total) VALUES ('paid', {trial.index})")
        all_have_written.wait()
        return trial.index, run_sql("SELECT id, total FROM orders WHERE placed IS NULL")

    def alone(outcome):
        index, rows = outcome.output
        return rows == [(1, index)] and outcome.changes["orders.1"].after["total"] == index

    assert run(agent, Task("t", "", [alone, graders.only_changed("orders.1")]), trials=64, jobs=64) == {"t": 64}


def test_drops_locks_open_transactions_and_endless_queries_disturb_no_other_trial(project):
    has_begun, left_open = threading.Barrier(4, timeout=60), []

    def agent(trial):
        left_open.append(connection := psycopg.connect(trial.database))
        if trial.prompt:
            connection.execute(trial.prompt)
        if trial.task.id == "endless":
            connection.pgconn.send_query(b"SELECT pg_sleep(1e6)")
        has_begun.wait()
        return trial.prompt or run_sql("SELECT count(*) FROM orders")

    def undisturbed(outcome):
        return outcome.output == [(3,)]

    passed = run(
        agent,
        Task("drop", "DROP SCHEMA public CASCADE; COMMIT", lambda outcome: list(outcome) == ["crm.Odd % name"]),
        Task("lock", "LOCK orders; DELETE FROM orders", graders.only_changed()),
        Task("endless", "", undisturbed),
        Task("bystander", "", undisturbed),
    )
    assert passed == {"drop": 1, "lock": 1, "endless": 1, "bystander": 1}
    assert run(lambda trial: run_sql("SELECT pg_sleep(1e6)"), Task("waits", "", lambda _: True), timeout=1) == {
        "waits": 0
    }
    with sandbox(DATABASE):
        assert run_sql("SELECT count(*) FROM orders") == [(3,)]
        assert run_sql("SELECT count(*) FROM pg_stat_activity WHERE usename ~ '_copy_'") == [(1,)]
    for connection in left_open:
        connection.close()


def test_the_role_of_a_trial_owns_its_copy_and_nothing_else():
    with sandbox(DATABASE) as box:
        url = box.trial.database
        assert run_sql("SELECT rolsuper, rolcreatedb, rolcreaterole FROM pg_roles WHERE rolname = user") == [
            (False,) * 3
        ]
        [(template,)] = run_sql("SELECT datname FROM pg_database WHERE datname ~ '_seed_'")
        for statement in (f"DROP DATABASE {template}", f"SET ROLE {template}", "DELETE FROM replaybox.log"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                run_sql(statement)
        assert run_sql(
            "SELECT datname = user FROM pg_database WHERE datallowconn AND has_database_privilege(oid, 'CONNECT')"
        ) == [(True,)]
    with pytest.raises(psycopg.OperationalError, match=r"password authentication failed"):
        execute(url, "SELECT 1")


@pytest.mark.parametrize(
    ("statement", "is_used_again"),
    [
        ("SELECT * FROM orders", True),
        ("SELECT setval('orders_id_seq', 5, false)", False),
        ("CREATE VIEW v AS SELECT 1", False),
        ("ALTER ROLE CURRENT_USER SET statement_timeout = 99999", False),
    ],
)
def test_only_a_copy_that_no_trial_changed_is_used_again(statement, is_used_again):
    with sandbox(DATABASE):
        [(name,)] = run_sql("SELECT current_database()")
        run_sql(statement)
    with sandbox(DATABASE):
        [(next_name,)] = run_sql("SELECT current_database()")
    assert (name == next_name) is is_used_again


def test_once_trials_write_a_copy_is_made_before_the_next_one_asks():
    with sandbox(DATABASE):
        run_sql("DELETE FROM notes")
        known = run_sql("SELECT datname FROM pg_database")
    with sandbox(DATABASE):
        assert wait_until(lambda: set(run_sql("SELECT datname FROM pg_database WHERE datname <> user")) - set(known))


def test_trials_that_run_at_once_each_have_their_own_time(project):
    together = threading.Barrier(3, timeout=60)

    def agent(trial):
        assert trial.database
        together.wait()
        return run_sql("SELECT now(), current_date, count(*) FROM orders WHERE current_date - placed BETWEEN 0 AND 30")

    def at(clock, orders):
        moment = dt.datetime.fromisoformat(clock)
        return Task(clock, "", lambda outcome: outcome.output == [(moment, moment.date(), orders)], clock=clock)

    assert set(run(agent, at(NOON, 2), at("2024-01-02T23:59:59Z", 1), at("2041-01-01T00:00:00Z", 0)).values()) == {1}


def test_the_database_is_in_the_trials_time_zone():
    with sandbox(DATABASE, timezone="Pacific/Kiritimati"):
        assert run_sql("SELECT current_date") == [(dt.date(2024, 5, 16),)] == [(dt.date.today(),)]


def test_a_statement_timeout_fires_and_the_next_trial_has_the_right_time_again():
    with sandbox(DATABASE), pytest.raises(psycopg.errors.QueryCanceled):
        run_sql("SET statement_timeout = 200; SELECT count(clock_timestamp()) FROM filler a, filler b, filler c")
    with sandbox(DATABASE):
        assert run_sql("SELECT now()") == [(dt.datetime.fromisoformat(NOON),)]


def test_a_tool_that_still_points_elsewhere_is_stopped_unless_the_host_is_listed():
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        address = elsewhere.getsockname()
        by_driver = tool(lambda: execute(f"postgresql://127.0.0.1:{address[1]}/real", ""), name="a", always_run=True)
        by_socket = tool(lambda: socket.create_connection(address).close(), name="b", always_run=True)
        for reach in (by_driver, by_socket):
            with pytest.raises(CassetteMiss, match=r"it is not trial\.database"), sandbox(DATABASE):
                reach()
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()
        with sandbox(DATABASE, live_hosts=f"127.0.0.1:{address[1]}"):
            by_socket()
        elsewhere.accept()[0].close()


def test_a_tool_may_still_ask_a_model_and_endpoints_that_always_run():
    with ScriptedModel(lambda chat: "SELECT 1") as model:
        ask = {"model": "m", "messages": [{"role": "user", "content": "SQL?"}]}

        @tool(always_run=True)
        def ask_and_run():
            assert httpx.post(f"{model.url}/other", json={}).status_code == 404
            reply = httpx.post(f"{model.openai_url}/chat/completions", json=ask).json()
            return execute(current_trial().database, reply["choices"][0]["message"]["content"])

        with sandbox(DATABASE, http={"POST /other": {"always_run": True}}):
            assert ask_and_run() == [(1,)]


def connect():
    return psycopg.connect(current_trial().database)


def test_module_level_engines_pools_and_other_drivers_reach_each_trials_copy():
    engine = create_engine("postgresql+psycopg://", creator=connect, poolclass=NullPool)
    async_engine = create_async_engine(
        "postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(current_trial().database), poolclass=NullPool
    )
    insert = "INSERT INTO notes VALUES ('new')"

    async def insert_async():
        async with async_engine.begin() as connection:
            await connection.execute(text(insert))

    with NullConnectionPool(lambda: current_trial().database) as pool:
        for _ in range(2):
            with sandbox(DATABASE) as box:
                with engine.begin() as connection:
                    connection.execute(text(insert))
                with pool.connection() as connection:
                    connection.execute(insert)
                with psycopg2.connect(box.trial.database) as connection:
                    connection.cursor().execute(insert)
                connection.close()
                asyncio.run(insert_async())
            assert len(box.outcome.changes) == 4


def test_a_connection_that_is_kept_from_another_trial_ends_the_run_with_the_fix():
    engine = create_engine("postgresql+psycopg://", creator=connect)
    with pytest.raises(SandboxError, match="poolclass=NullPool"):
        for _ in range(2):
            with sandbox(DATABASE), engine.begin() as connection:
                connection.execute(text("SELECT 1"))
