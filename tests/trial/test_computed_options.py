"""`read_only`, `scope` and `match` as functions of the arguments, and paths under the project's root."""

import json
import re
import shutil
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, tool

pytestmark = pytest.mark.usefixtures("project")


def sql_tool(**options):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.executescript("CREATE TABLE a (n); CREATE TABLE b (n); INSERT INTO b VALUES (7)")

    @tool(read_only=lambda query: query.lower().startswith("select"), **options)
    def run_sql(query, table=None):
        return database.execute(query).fetchall()

    return run_sql, database


def test_one_tool_both_reads_and_writes(cassette):
    run_sql, database = sql_tool()
    with Sandbox(cassette, mode="record"):
        run_sql("SELECT * FROM a"), run_sql("SELECT * FROM b"), run_sql("INSERT INTO a VALUES (1)")
        run_sql("SELECT * FROM a")
    database.close()

    with Sandbox(cassette, mode="replay") as box:
        assert [run_sql("SELECT * FROM b"), run_sql("SELECT * FROM a")] == [[(7,)], []]
        run_sql("INSERT INTO a VALUES (1)")
        assert run_sql("SELECT * FROM a") == [(1,)]
    assert [call.args["query"] for call in box.outcome.writes] == ["INSERT INTO a VALUES (1)"]


@pytest.mark.parametrize(("scope", "is_apart"), [("{b}", True), ("a/1", False), (None, False), ("*", False)])
def test_a_computed_scope_says_which_writes_a_call_sees(cassette, scope, is_apart):
    run_sql, database = sql_tool(scope=lambda table: table)
    with Sandbox(cassette, mode="record"):
        run_sql("SELECT * FROM b", scope), run_sql("INSERT INTO a VALUES (1)", "a")
    database.close()

    def replay():
        with Sandbox(cassette, mode="replay"):
            run_sql("INSERT INTO a VALUES (1)", "a")
            return run_sql("SELECT * FROM b", scope)

    if is_apart:
        assert replay() == [(7,)]
    else:
        with pytest.raises(CassetteMiss, match="after this trial's writes"):
            replay()


def test_a_tool_that_only_the_agent_defines_replays_in_a_new_process(project):
    project.write(
        "suite.py",
        """
        from replaybox import Suite, Task, tool

        def agent(trial):
            @tool(read_only=lambda verb: verb == "get", match={"verb": str.lower})
            def act(verb):
                return verb
            return [act("get"), act("put"), act("get")]

        suite = Suite("s", agent, [Task("t", "", lambda outcome: len(outcome.writes) == 1)])
        """,
    )
    project.sandbox("record", "suite.py", code=0)
    project.sandbox("eval", "suite.py", code=0)


def search_tool(answer, **options):
    @tool(read_only=True, **options)
    def search(query=None):
        return answer(query)

    return search


def test_the_only_argument_need_not_be_named(cassette):
    run = tool(lambda query: 1, name="run", read_only=re.compile("select").match)
    with Sandbox(cassette, mode="record") as box:
        run("select"), run("drop")
    assert [call.write for call in box.outcome.calls] == [False, True]


def test_match_compares_converted_values_and_the_tool_gets_the_original(cassette):
    given = []
    search = search_tool(lambda query: given.append(query) or 3, match={"query": str.lower})
    with Sandbox(cassette, mode="record"):
        search("Red Shoes"), search()

    with pytest.raises(CassetteMiss, match="blue"), Sandbox(cassette, mode="replay") as box:
        assert (search("RED shoes"), search()) == (3, 3)
        search("blue shoes")
    assert given == ["Red Shoes", None]
    assert box.outcome.calls[0].args == {"query": "RED shoes"}


def test_recordings_that_contradict_match_are_refused():
    def suite(search, queries):
        task = Task("t", "", lambda outcome: True)
        return Suite("s", lambda trial: list(map(search, queries)), [task], cassettes=Path.cwd())

    suite(search_tool(str.isupper), ["us", "US", "uk"]).run("record", trials=1)
    with pytest.raises(SandboxError, match=r"lines \d and \d: `match` takes these calls of search for one"):
        suite(search_tool(str.isupper, match={"query": str.lower}), ["UK"]).run(trials=1)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"scope": lambda qurey, other: ""}, "`scope` takes 'qurey'.*Did you mean 'query'"),
        ({"match": {"qurey": str.lower}}, "`match` names 'qurey'"),
        ({"match": {"query": "lower"}}, "callable"),
        ({"match": {"query": lambda: 1}}, "one argument"),
        ({"match": {"query": str.lower}, "ignore": "query"}, "both"),
        ({"scope": lambda query: query, "ignore": "query"}, "cannot be ignored"),
        ({"scope": 7}, "or a function of the arguments"),
    ],
)
def test_a_wrong_function_is_refused_when_the_tool_is_defined(options, problem):
    with pytest.raises(SandboxError, match=problem):
        search_tool(str, **options)


@pytest.mark.parametrize("options", [{"scope": lambda text: text.split()[0]}, {"match": {"query": int}}])
def test_a_function_that_raises_is_no_error_for_the_agent_to_catch(cassette, options):
    search = search_tool(str, **options)
    with pytest.raises(SandboxError, match=r"Tool search: `\w+`.* raised"), Sandbox(cassette, mode="record"):
        try:
            search("")
        except Exception:
            pytest.fail("the agent saw it")


def test_paths_under_the_root_follow_the_project(project, monkeypatch):
    old, new = project.root / "old", project.root / "new"
    project.write("old/pyproject.toml")
    lookalikes = [f"{old}-2/a", f"/mnt{old}/a", f"https://example.com{old}/a", "<project.root>/a"]

    @tool(ignore="why")
    def note(why):
        return why

    @tool(read_only=True)
    def find(folder):
        return {"paths": [folder / "a.txt", f"Found:\n{folder}/b.txt."], "others": lookalikes}

    monkeypatch.chdir(old)
    with Sandbox("c.jsonl", mode="record", setup=lambda: None):
        note("first"), find(old / "data")
    assert json.dumps(f"{old}/data")[:-1] not in (old / "c.jsonl").read_text()

    shutil.move(old, new)
    monkeypatch.chdir(new)
    with Sandbox("c.jsonl", mode="replay"):
        note("second")
        found = find(new / "data")
    assert found == {"paths": [new / "data/a.txt", f"Found:\n{new}/data/b.txt."], "others": lookalikes}


class SqlHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["sql"]
        self.server.rows += query.startswith("insert")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % self.server.rows)

    def log_message(self, *args):
        pass


def test_an_endpoint_names_the_fields_of_its_body(cassette):
    options = {"read_only": lambda sql: sql.lower().startswith("select"), "match": {"sql": str.lower}}

    def play(mode, *queries):
        url = f"http://127.0.0.1:{server.server_port}/sql"
        with Sandbox(cassette, mode=mode, http={"POST /sql": options}) as box:
            answers = [httpx.post(url, json={"sql": query}).text for query in queries]
        return answers, len(box.outcome.writes)

    with HTTPServer(("127.0.0.1", 0), SqlHandler) as server:
        server.rows = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        play("record", "select", "insert", "select")
        server.shutdown()
    assert play("replay", "SELECT", "select", "Insert", "Select") == (["0", "0", "1", "1"], 1)


def test_an_mcp_tool_takes_the_same_functions(project):
    project.write(
        "suite.py",
        """
        import os
        from mcp import Client
        from mcp.server.mcpserver import MCPServer
        from replaybox import Suite, Task

        server, rows = MCPServer("sql"), []

        @server.tool()
        def run_sql(sql: str) -> int:
            rows.extend([1] * sql.startswith("insert"))
            return len(rows)

        async def agent(trial):
            async with Client(server) as client:
                results = [await client.call_tool("run_sql", {"sql": sql}) for sql in os.environ["SQL"].split()]
            return "".join(result.content[0].text for result in results)

        options = {"read_only": lambda sql: sql.lower() == "select", "match": {"sql": str.lower}}
        task = Task("t", "", lambda outcome: (outcome.output, len(outcome.writes)) == ("0011", 1))
        suite = Suite("s", agent, [task], mcp={"run_sql": options})
        """,
    )
    project.sandbox("record", "suite.py", env={"SQL": "select insert select"}, code=0)
    project.sandbox("eval", "suite.py", "-n", "2", env={"SQL": "SELECT select INSERT Select"}, code=0)
