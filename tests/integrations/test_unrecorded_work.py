"""In replay, a child process, a write to a shared SQLite file and a hosted tool are misses unless the user says so."""

import asyncio
import inspect
import multiprocessing
import os
import platform
import shlex
import sqlite3
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import pytest
import requests
import uvloop
from support.http_backend import Backend
from support.interpreters import PYTEST, pytest_python

from replaybox import CassetteMiss, Sandbox, SandboxError, mcp_config, tool, wrap

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def replay(tmp_path):
    with Sandbox(tmp_path / "c.jsonl", mode="record"):
        pass
    return lambda **options: Sandbox(tmp_path / "c.jsonl", mode="replay", **options)


async def make_folder(folder):
    await (await asyncio.create_subprocess_exec("mkdir", folder)).wait()


def in_process(folder):
    (process := multiprocessing.Process(target=os.mkdir, args=(folder,))).start()
    process.join()


def in_pool(folder):
    with ProcessPoolExecutor(1) as pool:
        pool.submit(os.mkdir, folder).result()


CHILDREN = {
    "run": ("mkdir", lambda folder: subprocess.run(["mkdir", folder])),
    "shell": ("mkdir", lambda folder: subprocess.run(f"A=1 mkdir {shlex.quote(folder)} 2>&1", shell=True)),
    "system": ("mkdir", lambda folder: os.system(shlex.join(["mkdir", folder]))),
    "spawn": ("mkdir", lambda folder: os.spawnlp(os.P_WAIT, "mkdir", "mkdir", folder)),
    "posix_spawn": ("mkdir", lambda folder: os.waitpid(os.posix_spawnp("mkdir", ["mkdir", folder], os.environ), 0)),
    "asyncio": ("mkdir", lambda folder: asyncio.run(make_folder(folder))),
    "uvloop": ("mkdir", lambda folder: uvloop.run(make_folder(folder))),
    "process": ("python", in_process),
    "pool": ("python", in_pool),
}


@pytest.mark.parametrize(("program", "start"), CHILDREN.values(), ids=CHILDREN)
def test_a_child_process_starts_only_if_it_is_allowed_or_an_always_run_tool_starts_it(replay, tmp_path, program, start):
    with pytest.raises(CassetteMiss, match=rf"allow=\['{program}'\]"), replay(allow="git"):
        start(str(tmp_path / "stopped"))
    with replay(allow=[program]):
        start(str(tmp_path / "allowed"))
    with replay():
        tool(start, name="start", always_run=True)(str(tmp_path / "always"))

    assert {each.name for each in tmp_path.iterdir()} >= {"allowed", "always"}
    assert not (tmp_path / "stopped").exists()


@pytest.mark.parametrize(
    "line", ["true; mkdir x", "true&&mkdir x", "true | mkdir x", "true $(mkdir x)", "true\nmkdir x"]
)
def test_allowing_one_command_of_a_shell_line_does_not_allow_the_others(replay, tmp_path, line):
    with pytest.raises(CassetteMiss), replay(allow="true"):
        subprocess.run(line, shell=True, cwd=tmp_path)


def test_libraries_may_run_programs_for_themselves_but_not_for_the_agent(replay, tmp_path):
    from botocore.credentials import ProcessProvider

    command = """echo '{"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"}'"""
    provider = ProcessProvider("p", lambda: {"profiles": {"p": {"credential_process": command}}})
    with replay():
        assert platform.architecture()[0]
        assert provider.load().access_key == "dummy"
        import git
    with pytest.raises(CassetteMiss, match="child process git"), replay():
        git.Repo.init(tmp_path / "repo")


def test_mcp_config_lets_its_agent_start_and_no_other_program(replay):
    with pytest.raises(CassetteMiss, match="child process true"), replay():
        mcp_config({"shop": [sys.executable, "shop.py"]})
        assert [subprocess.call([sys.executable, "-c", ""]) for _ in range(2)] == [0, 0]
        subprocess.call(["true"])


def test_allow_takes_only_names(replay):
    with pytest.raises(SandboxError, match="`allow`: give the names of programs"):
        replay(allow=True)


@pytest.fixture
def shop(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as connection:
        connection.executescript("CREATE TABLE refunds (id); INSERT INTO refunds VALUES (x'00')")
        connection.execute("CREATE VIRTUAL TABLE notes USING fts5(text)")
        yield connection


def through_another(shop, use):
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as other:
        use(other, shop.execute("PRAGMA database_list").fetchone()[2])


def write_blob(shop):
    with shop.blobopen("refunds", "id", 1) as blob:
        blob.write(b"1")


WRITES = {
    "insert": lambda shop: shop.execute("/* a */ WITH a AS (SELECT ?) INSERT INTO refunds SELECT * FROM a", [1]),
    "many": lambda shop: shop.executemany("INSERT INTO refunds VALUES (?)", ([n] for n in range(2))),
    "script": lambda shop: shop.executescript("CREATE TEMP TABLE t AS SELECT ';'; INSERT INTO refunds SELECT * FROM t"),
    "schema": lambda shop: shop.cursor().execute("DROP TABLE refunds"),
    "blob": write_blob,
    "backup": lambda shop: through_another(shop, lambda other, _: other.backup(shop)),
    "attached": lambda shop: through_another(
        shop, lambda other, file: other.execute("ATTACH ? AS s", [file]).execute("DELETE FROM s.refunds")
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_shared_sqlite_file_is_made_only_if_it_is_allowed(replay, shop, tmp_path, write):
    before = (tmp_path / "shop.db").read_bytes()
    with pytest.raises(CassetteMiss, match=r"allow=\['shop.db'\]"), replay():
        write(shop)
    assert (tmp_path / "shop.db").read_bytes() == before

    with replay(allow=tmp_path / "shop.db"):
        write(shop)
    assert (tmp_path / "shop.db").read_bytes() != before


def test_sqlite_work_that_changes_no_shared_file_goes_ahead(replay, shop):
    shop.row_factory, shop.text_factory = (lambda cursor, row: row[0]), bytes
    with replay() as box:
        shop.executescript("PRAGMA foreign_keys=ON; CREATE TABLE IF NOT EXISTS refunds (id); -- Done.")
        shop.execute("BEGIN IMMEDIATE").execute("CREATE TEMP TABLE t AS SELECT * FROM refunds").execute("COMMIT")
        assert shop.execute("SELECT text FROM notes WHERE notes MATCH 'a'").fetchall() == []
        tool(lambda: shop.execute("DELETE FROM refunds").rowcount, name="clear", always_run=True)()
        for file in (":memory:", box.trial.dir / "own.db"):
            with closing(sqlite3.connect(file)) as own:
                own.executescript("CREATE TABLE mine (id); INSERT INTO mine VALUES (1)")

    assert box.outcome["mine"] == [{"id": 1}]
    assert shop.execute("SELECT count(*) FROM refunds").fetchone() == 0


@pytest.fixture
def provider():
    with Backend() as server:
        server.post = lambda path, body: requests.post(server.url + path, json=body)
        yield server


CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
RESPONSES = {"model": "m", "input": "Hi"}
HOSTED = [
    ("shop", "/v1/responses", RESPONSES | {"tools": [{"type": "mcp", "server_label": "shop"}]}),
    ("shell", "/v1/responses", RESPONSES | {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
    ("web_search", "/v1/chat/completions", CHAT | {"web_search_options": {}}),
    ("web_fetch", "/v1/messages", CHAT | {"tools": [{"type": "web_fetch_20260318", "name": "web_fetch"}]}),
    ("mcp", "/v1/messages", CHAT | {"max_tokens": 9, "mcp_servers": [{"type": "url", "name": "shop"}]}),
    ("google_search", "/v1/models/m:generateContent", {"contents": [], "tools": [{"googleSearch": {}}]}),
]


@pytest.mark.parametrize(("name", "path", "body"), HOSTED, ids=[each[0] for each in HOSTED])
def test_a_request_with_a_hosted_tool_is_sent_only_if_the_tool_is_allowed(replay, provider, name, path, body):
    with pytest.raises(CassetteMiss, match="provider-hosted tool"), replay():
        provider.post(path, body)
    assert provider.seen == []

    with replay(allow=name):
        provider.post(path, body)
    assert [each.target for each in provider.seen] == [path]


def test_a_stored_prompt_is_sent_only_if_allowed_and_a_hosted_tool_in_its_reply_is_a_miss(replay, provider):
    ran = {"type": "mcp_call", "server_label": "shop", "name": "refund"}
    provider.routes["*"] = lambda handler: handler.reply({"object": "response", "output": [ran]})
    body = {"prompt": {"id": "pmpt_7"}}

    with pytest.raises(CassetteMiss, match=r"allow=\['pmpt_7'\]"), replay():
        provider.post("/v1/responses", body)
    assert provider.seen == []

    with pytest.raises(CassetteMiss, match="ran its hosted tool shop"), replay(allow="pmpt_7"):
        provider.post("/v1/responses", body)
    with replay(allow=["pmpt_*", "shop"]):
        provider.post("/v1/responses", body)


@pytest.mark.parametrize(("marker", "code"), [("", 1), (", allow='true'", 0)])
def test_the_pytest_marker_takes_allow(project, marker, code):
    test = f"""
        import subprocess, pytest

        @pytest.mark.sandbox(mode="replay", state={{}}{marker})
        def test_child():
            subprocess.run(["true"])
    """
    project.write("test_child.py", test)

    command = pytest_python(*PYTEST, "--disable-plugin-autoload", "-preplaybox", "test_child.py")
    assert subprocess.run(command, capture_output=True).returncode == code


def test_tools_that_the_agent_runs_or_that_wrap_accepted_are_no_miss(replay, provider):
    own = [{"type": "function"}, {"name": "refund"}, {"type": "bash_20250124"}, {"functionDeclarations": []}]
    accepted = wrap([{"type": "x_search"}], tools={"x_search": {"always_run": True}})

    with replay():
        provider.post("/v1/responses", RESPONSES | {"tools": own + accepted})

    assert [each.target for each in provider.seen] == ["/v1/responses"]


@pytest.mark.parametrize(
    ("path", "more"), [("/threads/t1/messages", {}), ("/api/chat", {"customer": 7}), ("/c/7/chat", {"temperature": 0})]
)
def test_saving_a_chat_is_not_taken_for_a_model_request(replay, provider, path, more):
    with pytest.raises(CassetteMiss), replay():
        provider.post(path, CHAT | more)

    assert provider.seen == []


async def drain(items):
    return [item async for item in items]


@pytest.mark.parametrize("options", [{}, {"always_run": True}], ids=["recorded", "always_run"])
def test_a_coroutine_or_generator_that_outlives_its_sandbox_does_not_run(replay, options):
    ran = []

    @tool(**options)
    def export():
        yield ran.append("export")

    @tool(**options)
    async def refund():
        ran.append("refund")

    @tool(**options)
    async def stream():
        yield ran.append("stream")

    with replay():
        pending = {list: export(), asyncio.run: refund(), lambda items: asyncio.run(drain(items)): stream()}
    for consume, each in pending.items():
        with pytest.raises(SandboxError, match="has since closed"):
            consume(each)

    assert ran == []
    assert inspect.isgeneratorfunction(export)
    assert inspect.iscoroutinefunction(refund)
    assert inspect.isasyncgenfunction(stream)


def test_a_coroutine_is_answered_by_the_sandbox_that_made_it(replay, tmp_path):
    @tool(always_run=True)
    async def ping():
        return "pong"

    with replay() as outer:
        pending = ping()
        with replay() as inner:
            assert asyncio.run(pending) == "pong"

    assert (len(outer.outcome.calls), len(inner.outcome.calls)) == (1, 0)
