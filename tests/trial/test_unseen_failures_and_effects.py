"""Failures that a tool gets past or leaves to a child process, and other things that recording must notice."""

import base64
import glob
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from urllib.parse import urljoin

import httpx
import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, Suite, Task, graders, tool

pytestmark = pytest.mark.usefixtures("project")


def record(cassette, function):
    with Sandbox(cassette, mode="record"):
        return tool(function, name="look_up")()


@pytest.fixture
def dead_port():
    """A port that this test holds, and does not listen on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def client():
    def answer(request):
        if request.url.path == "/stock":
            return httpx.Response(503, json={"error": "try again later"})
        return httpx.Response(200, json={"price": 5})

    return httpx.Client(transport=httpx.MockTransport(answer), base_url="http://127.0.0.1")


@pytest.mark.parametrize("read", [lambda got: got.json(), lambda got: got.text, lambda got: got.json()["error"]])
def test_an_early_failure_that_the_answer_quotes_is_not_stored(cassette, client, read):
    with pytest.raises(CassetteMiss, match="503"):
        record(cassette, lambda: [read(client.get("/stock")), client.get("/price").json()])

    assert "try again" not in cassette.read_text()


def test_a_fallback_that_gets_through_is_stored(cassette, client):
    def look_up():
        return (first if (first := client.get("/stock")).is_success else client.get("/price")).json()

    assert record(cassette, look_up) == {"price": 5}


@pytest.mark.parametrize(
    ("paths", "is_whole"),
    [
        (["/orders/A1?down", "/orders/A2"], False),
        (["/prices", "/stock?down", "/reviews"], False),
        (["//eu/stock", "//us/stock?down", "//asia/stock"], False),
        (["/v2/stock?down", "/v1/stock"], True),
        (["/orders/A1", "/orders/A2?down", "//mirror/orders/A2"], True),
        (["/stock?down", "/cached-stock", "/orders/A1"], True),
    ],
)
def test_a_failed_part_is_told_from_a_fallback(cassette, paths, is_whole):
    statuses = iter([503 if path.endswith("?down") else 200 for path in paths])
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(next(statuses))))
    urls = [urljoin("http://shop", path.removesuffix("?down")) for path in paths]

    with nullcontext() if is_whole else pytest.raises(CassetteMiss, match="went on without"):
        assert record(cassette, lambda: sum(client.get(url).is_success for url in urls)) == len(paths) - 1


def test_a_tool_may_repeat_a_failure_that_the_agent_reports_to_it(cassette):
    escalate = tool(lambda problem: f"Escalated: {problem}", name="escalate")

    with Sandbox(cassette, mode="record"):
        try:
            raise TimeoutError("the planner took too long")
        except TimeoutError as error:
            assert escalate(str(error)) == "Escalated: the planner took too long"


def python(code):
    return subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True)


def test_a_child_that_could_not_connect_is_an_outage_until_another_succeeds(cassette, dead_port):
    code = f"import socket; socket.create_connection(('127.0.0.1', {dead_port}))"

    with pytest.raises(CassetteMiss, match="Connection refused"):
        record(cassette, lambda: python(code).stdout)
    assert record(cassette.with_stem("retried"), lambda: python(code).stdout or python("print(1)").stdout) == "1\n"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_a_silent_curl_that_could_not_connect_is_an_outage(cassette, dead_port):
    command = ["curl", "-s", "--noproxy", "*", f"http://127.0.0.1:{dead_port}"]

    with pytest.raises(CassetteMiss, match="exited with 7"):
        record(cassette, lambda: subprocess.run(command, capture_output=True).stdout)


def test_a_child_that_fails_otherwise_has_given_its_answer(cassette):
    assert record(cassette, lambda: python("print('Connection', 'refused'); assert 1 == 2").returncode) == 1


@pytest.mark.parametrize("look", [Path.exists, Path.is_file, Path.read_text])
def test_an_agent_may_not_look_for_a_file_that_a_tool_deleted(cassette, look):
    draft = Path("draft.txt")
    send = tool(lambda: draft.unlink(), name="send")

    for mode in ("record", "replay"):
        with pytest.raises(SandboxError, match="which the tool send deletes"), Sandbox(cassette, mode=mode):
            draft.write_text("Hello")
            send()
            with suppress(FileNotFoundError):
                look(draft)


@pytest.mark.parametrize(
    "look",
    [
        lambda: Path("report.csv").exists(),
        lambda: os.listdir(),  # noqa: PTH208
        lambda: list(Path().glob("*.csv")),
        lambda: glob.glob("*.csv"),  # noqa: PTH207
    ],
)
def test_an_agent_may_not_look_for_a_file_that_only_the_real_tool_makes(cassette, look):
    export = tool(lambda: Path("report.csv").write_text("a,b"), name="export")
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            export(), look()
    Path("report.csv").unlink()

    with Sandbox(cassette, mode="replay"):
        export(), list(Path().glob("*.txt"))
    with pytest.raises(SandboxError, match="which the tool export writes"), Sandbox(cassette, mode="replay"):
        export(), look()


def test_an_agent_may_not_read_a_table_that_a_tool_changed(cassette):
    with closing(sqlite3.connect("shop.db", autocommit=True)) as shop:
        shop.executescript("CREATE TABLE refunds (id); CREATE TABLE notes (text)")
        refund = tool(lambda: shop.execute('INSERT INTO "refunds" VALUES (7) RETURNING id').fetchall(), name="refund")

        for mode in ("record", "replay"):
            with Sandbox(cassette, mode=mode):
                refund(), shop.execute("SELECT * FROM notes")
                assert shop.execute("SELECT * FROM refunds").fetchall() == [(7,)]
            with pytest.raises(SandboxError, match="table refunds, which the tool"), Sandbox(cassette, mode=mode):
                refund(), shop.execute("SELECT * FROM notes JOIN Refunds")


def test_a_secret_in_a_file_that_an_api_sends_as_base64_is_hidden(cassette):
    content = base64.encodebytes(b"NAME=shop\n" * 6 + b"API_KEY=q8Zr41LmT0xW7bN2cV9sK3\n").decode()

    answer = record(cassette, lambda: {"encoding": "base64", "content": content})

    assert base64.b64decode(answer["content"]).startswith(b"NAME=shop\n" * 6 + b"API_KEY=REDACTED-")
    assert answer["content"] in cassette.read_text()


def test_an_agent_may_write_a_deleted_file_again_and_append_to_a_tools_log(cassette):
    draft = Path("draft.txt")

    def log(text):
        with Path("audit.log").open("a+") as file:
            file.write(text)

    send = tool(lambda: draft.unlink() or log("sent"), name="send")

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            draft.write_text("Hello")
            log("sending")
            send()
            log("done")
            draft.write_text("Goodbye")
            assert draft.exists() and draft.read_text() == "Goodbye"


def test_lines_without_a_fingerprint_get_one_when_catching_up_checks_them(cassette):
    with Sandbox(cassette, mode="record", setup=lambda: None):
        (add := tool(lambda: "added", name="add"))()
    lines = [json.loads(line) for line in cassette.read_text().splitlines()]
    cassette.write_text("".join(json.dumps({key: each[key] for key in each if key != "code"}) + "\n" for each in lines))

    with Sandbox(cassette, mode="record", setup=lambda: None):
        assert (add(), tool(lambda: 1, name="count", read_only=True)()) == ("added", 1)

    with pytest.raises(CassetteMiss, match="the code of add"), Sandbox(cassette, mode="replay"):
        tool(lambda: "lost", name="add")()


@pytest.mark.parametrize(("row", "passed"), [("A1000", 0), ("A10", 0), ("a100", 0), ("A101", 1), ("A100", 1)])
def test_not_does_not_pass_on_a_mistyped_id_from_the_prompt(row, passed):
    grader = graders.not_(graders.equals(f"orders.{row}.status", "refunded"))
    task = Task("late", "Refund A100.", grader, state={"orders": {"A100": {"status": "paid"}}})

    result = Suite("shop", lambda trial: "No.", [task]).run(trials=1)

    assert (result.passed, result.unresolved) == (passed, 1 - passed)


def test_a_recording_in_which_no_trial_could_be_graded_does_not_pass(project):
    suite = """
        from replaybox import Suite, Task

        suite = Suite("desk", lambda trial: "", [Task("one", "", lambda outcome: 1 / 0), Task("two", "", {})])
    """
    project.write("broken.py", suite.format("lambda outcome: None"))
    project.write("partly.py", suite.format("lambda outcome: False"))

    assert "grader-error" in project.sandbox("record", "broken.py", code=3).stdout
    project.sandbox("record", "partly.py", code=0)


def test_recording_does_not_advise_exempting_the_authorization_header(cassette, caplog):
    record(cassette, lambda: {"Authorization": "Bearer q8Zr41LmT0xW7bN2cV9sK3", "token": "a1b2c3d4e5"})

    assert "Hidden as secrets: token." in caplog.text


def test_another_suites_simulator_does_not_make_this_one_need_a_snapshot(project):
    project.write(
        "shared.py",
        """
        from replaybox import tool

        @tool(read_only=True, simulate=lambda state: state["stock"])
        def stock(): return 3

        @tool(read_only=True)
        def greeting(): return "hello"
        """,
    )
    suite = """
        from replaybox import Suite, Task
        from shared import greeting, stock

        suite = Suite("desk", lambda trial: {}(), [Task("one", "", lambda outcome: True)])
    """
    project.write("plain.py", suite.format("greeting"))
    project.write("simulated.py", suite.format("stock"))
    project.sandbox("record", "plain.py", code=0)

    assert "no `snapshot`" in project.sandbox("eval", "simulated.py", code=2).stderr
    project.sandbox("eval", "plain.py", "-n", 1, code=0)
