"""Seeds, the private server's life, a server at `url`, and the examples against freshly loaded databases."""

import json
import shutil
import signal
import stat
import subprocess
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil
import psycopg
import pytest
from support.postgres import NOON, SHOP, SUITE, execute, program, run_sql, sandbox, service
from support.spread_suites import is_alive, wait_until

from replaybox import SandboxError, Suite, Task, postgres
from replaybox._copies.postgres.seed import Seed, identify

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def url():
    with service() as url:
        yield url


def fresh_database(url, name, seed):
    execute(url, f"DROP DATABASE IF EXISTS {name}")
    execute(url, f"CREATE DATABASE {name} STRATEGY FILE_COPY")
    execute(fresh := url.replace("/postgres", f"/{name}"), seed)
    return fresh


def made_by_replaybox(url):
    names = execute(url, "SELECT datname FROM pg_database UNION SELECT rolname FROM pg_roles")
    return {name for (name,) in names if name.startswith("replaybox")}


def stored_trials(folder):
    return [json.loads(line) for line in (folder / "trials.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("format", ["plain", "custom", "directory"])
def test_a_dump_loads_without_the_roles_of_its_server(url, project, format):
    role = f"app_{format}"
    rows = "CREATE TABLE t (a text); INSERT INTO t VALUES ('GRANT all ON t TO me;')"
    source = fresh_database(url, "dumped", f"{rows}; CREATE ROLE {role}; ALTER TABLE t OWNER TO {role}")
    execute(source, f"CREATE POLICY own ON t FOR SELECT TO {role} USING (true)")
    subprocess.run([program("pg_dump"), f"--format={format}", "--file=dump", source], check=True)
    execute(url, "DROP DATABASE dumped"), execute(url, f"DROP ROLE {role}")
    with sandbox(postgres("dump")) as box:
        run_sql("ALTER TABLE t ADD b int")
    assert box.outcome["t"] == [{"a": "GRANT all ON t TO me;", "b": None}]


@pytest.mark.parametrize("options", [["--create", "--clean"], ["--clean", "--compress=6"]])
def test_a_dump_that_drops_its_database_leaves_the_users_alone(url, project, options):
    source = fresh_database(url, "dumped", "CREATE TABLE t (a int PRIMARY KEY); INSERT INTO t VALUES (1)")
    execute(url, "ALTER DATABASE dumped SET work_mem = '5MB'")
    name = "dump.sql" if "--create" in options else "dump.sql.gz"
    subprocess.run([program("pg_dump"), *options, f"--file={name}", source], check=True)
    execute(source, "INSERT INTO t VALUES (2)")
    agent = """lambda trial: [sql("SELECT sum(a) FROM t")[0][0], sql("SHOW work_mem")[0][0] == "5MB"]"""
    database = f"postgres({name!r}, url={url!r}, real_clock=True)"
    project.write("suite.py", SUITE, f'suite = Suite("s", {agent}, [Task("t", "", bool)], database={database})')

    project.sandbox("eval", "suite.py", "-n", 1, "--out", "run", code=0)

    assert stored_trials(project.root / "run")[0]["output"] == [1, "--create" in options]
    with psycopg.connect(source) as connection:
        assert connection.execute("TABLE t").fetchall() == [(1,), (2,)]


@pytest.mark.parametrize("line", ["drop database if exists shop;", "CREATE DATABASE shop;", "\\c shop"])
def test_a_seed_that_names_a_database_is_refused(project, line):
    project.write("seed.sql", f"SELECT 1;\n{line}\n")

    database = postgres("seed.sql")
    with pytest.raises(SandboxError, match=r"seed\.sql line 2: .* may name no other"), sandbox(database):
        run_sql("SELECT 1")


def test_a_seed_file_is_loaded_once_for_many_runs_and_again_when_it_changes(project):
    seed = project.write("seed.sql", "CREATE TABLE loads AS SELECT gen_random_uuid()::text AS id;")
    suite = 'Suite("s", lambda trial: sql("TABLE loads")[0][0], [Task("t", "", bool)], database=postgres("seed.sql"))'
    project.write("suite.py", SUITE, f"suite = {suite}")

    def loads(out):
        project.sandbox("eval", "suite.py", "-n", 2, "--out", out, code=0)
        return {trial["output"] for trial in stored_trials(project.root / out)}

    first = loads("a")
    assert len(first) == 1 and loads("b") == first
    seed.write_text(f"{seed.read_text()} -- changed")
    assert loads("c") != first


@pytest.mark.parametrize(
    ("added", "is_kept"),
    [("", True), ("INSERT INTO t VALUES (DEFAULT);", False), ("\\i rows.sql", False)],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_dump_is_not_kept_for_later_runs_once_lines_that_ask_the_time_or_read_files_are_added(
    tmp_path, added, is_kept, encoding
):
    dump = "--\n-- PostgreSQL database dump\n--\nCREATE TABLE t (at timestamptz DEFAULT now());\n"
    (tmp_path / "seed.sql").write_text(f"{dump}{added}\n", encoding=encoding)
    seed = Seed(postgres(tmp_path / "seed.sql"), datetime.now(UTC), False, "UTC", nullcontext)
    assert identify(seed).outlasts_run == is_kept


MIGRATED = """
    def migrate(url):
        with open(os.environ["LOADS"], "a") as loads:
            loads.write("loaded ")
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE t (n int PRIMARY KEY)")

    def agent(trial):
        sql(f"INSERT INTO t VALUES ({trial.index})")
        if os.environ.get("HANG"):
            Path("url").write_text(trial.database)
            time.sleep(600)
        return trial.index

    url = os.environ.get("URL")
    tasks = [Task(id, "", lambda outcome: outcome["t"] == [{"n": outcome.output}]) for id in "ab"]
    suite = Suite("s", agent, tasks, database=postgres(migrate, url=url, real_clock=bool(url)))
"""


@pytest.fixture
def loads(project, monkeypatch):
    project.write("suite.py", SUITE, MIGRATED)
    monkeypatch.setenv("LOADS", str(path := project.root / "loads"))
    return lambda: len(path.read_text().split())


@pytest.mark.parametrize("is_private", [True, False])
def test_workers_share_one_load_of_a_function_and_leave_nothing(project, loads, url, is_private):
    project.sandbox("eval", "suite.py", "-n", 2, "--workers", 2, env={} if is_private else {"URL": url}, code=0)
    assert loads() == 1
    if not is_private:
        project.sandbox("eval", "suite.py", "-n", 1, env={"URL": url}, code=0)  # Killed workers leave their copies.
        assert made_by_replaybox(url) == set()


def test_shards_share_a_server_at_the_same_time(project, loads, url):
    shards = [project.start("eval", "suite.py", "--shard", f"{n}/2", "--out", n, env={"URL": url}) for n in (1, 2)]
    for shard in shards:
        assert "8/8" in shard.communicate(timeout=120)[0]
    project.sandbox("merge", 1, 2, code=0)


def test_dask_gets_the_seed_file_even_if_git_ignores_it(project):
    distributed = pytest.importorskip("distributed")
    subprocess.run(["git", "init", "-q"], check=True)
    project.write(".gitignore", "seed.sql"), project.write("seed.sql", SHOP.read_text())
    task = 'Task("t", "", lambda outcome: list(outcome.changes) == ["notes.added.0"])'
    database = f'database=postgres(Path(__file__).parent / "seed.sql"), clock="{NOON}"'
    agent = """lambda trial: sql("INSERT INTO notes VALUES ('new')")"""
    project.write("suite.py", SUITE, f'suite = Suite("s", {agent}, [{task}], {database})')
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, worker_dashboard_address="127.0.0.1:0") as cluster:
        assert "4/4" in project.sandbox("eval", "suite.py", "-n", 4, "--dask", cluster.scheduler_address, code=0).stdout


def killed_run(project, **variables):
    """A run that is in the middle of a trial, and the URL of that trial's copy."""
    process = project.start("eval", "suite.py", "-n", 1, "-j", 1, env={"HANG": "1"} | variables)
    return process, wait_until(lambda: (file := project.root / "url").exists() and file.read_text())


@pytest.mark.parametrize("with_its_supervisor", [False, True])
def test_a_private_server_is_this_users_alone_and_is_gone_after_kill_9(project, loads, with_its_supervisor):
    process, copy = killed_run(project)
    with process:
        folder = Path(parse_qs(urlsplit(copy).query)["host"][0])
        server = psutil.Process(int((folder / "data/postmaster.pid").read_text().split()[0]))
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and server.net_connections("inet") == []
        if with_its_supervisor:
            supervisor = server.parent()
            for shell in {supervisor, *supervisor.children()} - {server}:
                shell.kill()
        process.send_signal(signal.SIGKILL)
    if with_its_supervisor:
        project.sandbox("eval", "suite.py", "-n", 1, code=0)
    wait_until(lambda: not is_alive(server.pid) and not (folder / "data").exists(), 20)


def test_at_a_url_the_next_run_clears_leftovers_and_touches_nothing_else(project, loads, url):
    lookalike = "replaybox_5_copy_000000000000"
    execute(url, f"CREATE ROLE {lookalike}"), execute(url, f"CREATE DATABASE {lookalike} OWNER {lookalike}")
    process, copy = killed_run(project, URL=url)
    with process:
        project.sandbox("eval", "suite.py", "-n", 1, env={"URL": url}, code=0)
        assert execute(copy, "TABLE t") == [(0,)]
        process.kill()
    project.sandbox("eval", "suite.py", "-n", 1, env={"URL": url}, code=0)
    assert made_by_replaybox(url) == {lookalike}
    execute(url, f"DROP DATABASE {lookalike}"), execute(url, f"DROP ROLE {lookalike}")


def test_a_seed_that_fails_is_exit_2_with_its_line_and_the_servers_message(project):
    project.write("seed.sql", "DROP TABLE IF EXISTS t;\nCREATE TABLE t (n int);\nINSERT INTO t VALUES ('many');\n")
    project.write("suite.py", SUITE, 'suite = Suite("s", print, [Task("t", "", bool)], database=postgres("seed.sql"))')
    error = project.sandbox("eval", "suite.py", code=2).stderr
    assert "seed.sql line 3" in error and 'invalid input syntax for type integer: "many"' in error
    assert "Traceback" not in error and "NOTICE" not in error


def test_without_postgresql_the_error_gives_the_install_command(project, loads):
    error = project.sandbox("eval", "suite.py", env={"REPLAYBOX_POSTGRES_BIN": "/nowhere"}, code=2).stderr
    assert "apt install postgresql" in error


def test_without_libfaketime_the_run_stops_unless_the_real_clock_is_accepted(project, monkeypatch):
    monkeypatch.setattr("replaybox._copies.postgres.programs._PREFIXES", ())
    seed = project.write("seed.sql", "CREATE TABLE no_clock ();")
    with pytest.raises(SandboxError, match=r"apt install libfaketime.*real_clock=True"), sandbox(postgres(seed)):
        pass
    with sandbox(postgres(seed, real_clock=True)):
        assert run_sql("SELECT current_date > '2025-01-01'") == [(True,)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: postgres("no-such.sql"), "there is no seed"),
        (lambda: postgres("CREATE TABLE t ();" * 100), "Give the path of a .sql file"),
        (lambda: postgres(lambda: None), "takes one argument"),
        (lambda: postgres(SHOP, url="postgresql://127.0.0.1/x"), "real_clock=True"),
        (lambda: Task("t", "", bool, database="seed.sql"), "must be made by postgres"),
        (lambda: Suite("s", print, [Task("t", "", bool)], database=SHOP), "must be made by postgres"),
    ],
)
def test_bad_input_is_refused_with_the_fix(make, message):
    with pytest.raises(SandboxError, match=message):
        make()


def test_a_tasks_database_replaces_the_suites_and_may_be_an_async_function(project):
    async def migrate(url):
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await connection.execute("CREATE TABLE own AS SELECT current_date::text AS day")

    async def agent(trial):
        return None

    tasks = [
        Task("own", "", lambda outcome: dict(outcome) == {"own": [{"day": "2024-05-15"}]}, database=postgres(migrate)),
        Task("shared", "", lambda outcome: "orders" in outcome),
    ]
    result = Suite("s", agent, tasks, database=postgres(SHOP), clock=NOON).run(trials=1)
    assert [task.passed for task in result.tasks] == [1, 1]


def test_pgvector_works_where_it_is_installed(project, url):
    if not execute(url, "SELECT name FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("pgvector is not installed")
    table = "CREATE TABLE docs (id int PRIMARY KEY, v vector(2)); CREATE INDEX ON docs USING hnsw (v vector_l2_ops)"
    seed = project.write("seed.sql", f"CREATE EXTENSION vector; {table}; INSERT INTO docs VALUES (1, '[0,1]');")
    with sandbox(postgres(seed)) as box:
        run_sql("INSERT INTO docs VALUES (2, '[5,5]')")
        assert run_sql("SELECT id FROM docs ORDER BY v <-> '[4,4]' LIMIT 1") == [(2,)]
    assert box.outcome.changes["docs.2"].after == {"id": 2, "v": "[5,5]"}


def run_example(project, name):
    shutil.copytree(EXAMPLES, project.root / "examples")
    project.sandbox("eval", f"examples/{name}", "--out", "run", code=0)
    trials = stored_trials(project.root / "run")
    assert {trial["verdict"] for trial in trials} == {"passed", "failed"}
    assert not list(project.root.glob("cassettes/*"))
    return trials, (EXAMPLES / name / "seed.sql").read_text()


def arguments_of(trial):
    return [event["args"] for event in trial["transcript"] if event["type"] == "call"]


def test_the_sql_examples_verdicts_are_those_on_a_freshly_loaded_database(project, url):
    trials, seed = run_example(project, "text_to_sql")
    assert len({str(arguments_of(trial)) for trial in trials}) == len(trials) == 16
    for trial in trials:
        fresh = fresh_database(url, "fresh", seed)
        before = set(execute(fresh, "TABLE orders"))
        for arguments in arguments_of(trial):
            query = (
                arguments["query"]
                .replace("now()", f"timestamptz '{NOON}'")
                .replace("current_date", "date '2024-05-15'")
            )
            try:
                answer = execute(fresh, query)
            except psycopg.errors.UndefinedColumn:
                pass
        changed = [(row[0], row[3]) for row in set(execute(fresh, "TABLE orders")) - before]
        if trial["task"] == "revenue":
            is_right = answer == [(700,)] and not changed
        else:
            is_right = changed == [(12, "refunded")] and execute(fresh, "TABLE refunds") == [(1, 12, 30)]
        assert trial["verdict"] == ("passed" if is_right else "failed")


def test_the_search_examples_verdicts_are_those_on_a_freshly_loaded_database(project, url):
    trials, seed = run_example(project, "search_agent")
    fresh = fresh_database(url, "fresh", seed)
    for trial in trials:
        wanted = f"websearch_to_tsquery('english', '{arguments_of(trial)[-1]['text']}')"
        hits = execute(
            fresh, f"SELECT title FROM articles WHERE words @@ {wanted} ORDER BY -ts_rank(words, {wanted}), id"
        )
        right = {"gift": "Returning a gift", "lost": "Lost parcels"}[trial["task"]]
        assert trial["verdict"] == ("passed" if hits[:1] == [(right,)] else "failed")
