import asyncio
import json
import threading
import urllib.request
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support.upkeep_suites import until_done

from replaybox import SandboxError, current_trial, tool


def test_a_backend_that_has_not_changed_passes_on_every_branch(upkeep, tools):
    look, take = tools.look, tools.take
    upkeep.record(
        lambda: (look("a"), take("a", "it was broken"), look("a"), take("b"), look("b")),
        lambda: (take("b"), take("a", "came too late"), take("a"), look("a")),
    )
    before = upkeep.cassette.read_bytes()
    assert "No drift" in upkeep.command("verify", "--update", code=0)
    assert upkeep.cassette.read_bytes() == before


def test_drift_is_shown_field_by_field_and_changes_nothing(upkeep, tools, store):
    upkeep.record(lambda: (tools.look("a"), tools.take("a"), tools.look("a")))
    before, store.price = upkeep.cassette.read_bytes(), 6
    output = upkeep.command("verify", code=1)
    assert "line 4 and 1 more: look(item='a')\n    result.price  recorded 5, live 6\n" in output
    assert output.count("result.price") == 1 and "2 drifted" in output
    assert upkeep.cassette.read_bytes() == before


def test_update_takes_a_reads_new_answer_and_keeps_what_still_holds(upkeep, tools, store):
    def path():
        return tools.look("a")["price"], tools.take("a")["left"], tools.look("a")

    upkeep.record(path)
    store.price = 6
    upkeep.command("verify", "--update", code=0)
    assert upkeep.replay(path) == (6, 9, {"left": 9, "price": 6})
    upkeep.command("verify", code=0)


def test_an_updated_answer_still_stops_an_agent_that_reads_what_its_tool_changes(upkeep, store):
    class Basket:
        total = 0

    basket = Basket()

    @tool
    def buy():
        basket.total = store.price
        return store.price

    upkeep.record(buy)
    store.price = 6
    upkeep.command("verify", "--update", code=0)
    assert upkeep.replay(buy) == 6
    with pytest.raises(SandboxError, match="which the tool buy changes"):
        upkeep.replay(lambda: (buy(), basket.total))


def test_an_answer_that_was_read_from_the_trials_folder_holds_only_for_those_files(upkeep, store):
    @tool(read_only=True)
    def quote():
        return store.price * len(list(current_trial().dir.iterdir())) + store.price

    def with_a_file():
        (current_trial().dir / "order.txt").write_text("one")
        return quote()

    upkeep.record(with_a_file)
    assert "files that only the agent makes" in upkeep.command("verify", "--update", code=3)
    assert upkeep.replay(with_a_file) == 2 * store.price

    upkeep.record(quote, fresh=True)
    store.price = 6
    upkeep.command("verify", "--update", code=0)
    assert (upkeep.replay(quote), upkeep.replay(with_a_file)) == (6, "miss")


def test_update_drops_all_that_followed_a_write_that_drifted(upkeep, tools, store):
    look, take = tools.look, tools.take
    upkeep.record(lambda: (look("a"), take("a"), take("a")), lambda: (take("a", "other words"), look("a")))
    store.fee, store.writes = 2, 0
    assert "follows a write that drifted" in upkeep.command("verify", "--update", code=0)
    assert store.writes < 3
    assert upkeep.replay(lambda: (look("a")["left"], take("a")["fee"])) == (10, 2)
    assert upkeep.replay(lambda: (take("a"), take("a"))) == upkeep.replay(lambda: (take("a"), look("a"))) == "miss"
    upkeep.record(lambda: (take("a"), take("a")))
    upkeep.command("verify", code=0)


def test_a_snapshot_that_drifted_is_drift(upkeep, tools, store):
    upkeep.record(lambda: tools.take("a"))
    upkeep.define(setup=store.reset, snapshot=lambda task: {**store.state(), "open": True})
    assert "snapshot.open  recorded nothing, live True" in upkeep.command("verify", code=1)


def test_generated_ids_are_translated_and_an_update_keeps_the_recorded_ones(upkeep, tools, store):
    def path():
        return tools.read_ticket(tools.open_ticket()["ticket_id"])

    upkeep.record(path)
    upkeep.command("verify", code=0)
    store.price = 6
    upkeep.command("verify", "--update", code=0)
    assert upkeep.replay(path) == {"link": "/tickets/T-000001", "status": "open", "price": 6}


def test_live_calls_get_real_secrets_and_the_recorded_clock(upkeep, store, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k3y-0123456789abcdef")
    sessions = []

    @tool
    def login(api_key):
        sessions[:] = [uuid.uuid4().hex]
        return {"token": sessions[0], "known": api_key.startswith("k3y"), "at": datetime.now(UTC)}

    @tool(read_only=True)
    def whoami(token):
        return token in sessions

    upkeep.define(setup=store.reset, clock="2020-01-01T00:00:00Z")
    upkeep.record(lambda: whoami(login("k3y-0123456789abcdef")["token"]))
    assert "2 as recorded" in upkeep.command("verify", code=0)


def test_with_no_setup_no_write_is_made_and_what_it_hides_is_not_called_fine(upkeep, tools, store):
    upkeep.define()
    upkeep.record(lambda: (tools.look("a"), tools.look("b"), tools.take("a"), tools.look("a")))
    output = upkeep.command("verify", code=3)
    assert "1 as recorded, 3 unchecked" in output and "`setup`" in output
    store.price = 6
    assert "1 drifted" in upkeep.command("verify", code=1)
    upkeep.command("verify", "--update", code=3)
    assert store.writes == 1 and upkeep.replay(lambda: tools.look("b")["price"]) == 6


def test_with_no_setup_another_tasks_write_is_not_taken_for_drift(upkeep, tools):
    upkeep.define(tasks=("t", "u"))
    upkeep.record(lambda: tools.look("a"), tasks="t")
    upkeep.record(lambda: tools.take("a"), tasks="u")
    assert "another task" in upkeep.command("verify", "--task", "t", "--update", code=3)
    assert upkeep.replay(lambda: tools.look("a")["left"]) == 10


def test_writes_are_not_made_again_after_a_setup_that_did_not_undo_them(upkeep, tools, store):
    upkeep.record(lambda: tools.take("a"))
    store.writes = 0
    upkeep.define(setup=lambda task: None, snapshot=store.state)
    assert "not made again" in upkeep.command("verify", code=1)
    assert store.writes == 0


def test_an_outage_is_not_drift_and_nothing_is_updated_around_it(upkeep, tools, store):
    upkeep.record(lambda: (tools.look("a"), tools.take("a")))
    before, store.down = upkeep.cassette.read_bytes(), True
    assert "outage" in upkeep.command("verify", "--update", code=3)
    store.fee = 2
    assert "not updated" in upkeep.command("verify", "--update", code=1)
    assert upkeep.cassette.read_bytes() == before


def test_a_call_that_never_returns_is_an_outage(upkeep, store):
    gate = threading.Event()
    wait = tool(lambda: gate.wait(), name="wait_for_gate", read_only=True)
    upkeep.define(setup=store.reset, timeout=1)
    gate.set()
    upkeep.record(wait)
    gate.clear()
    try:
        assert "did not return" in upkeep.command("verify", code=3)
    finally:
        gate.set()


@pytest.mark.parametrize("polls_needed", [0, 2, 6])
def test_a_job_that_takes_more_or_fewer_polls_has_not_drifted(upkeep, tools, store, polls_needed):
    upkeep.record(lambda: (until_done(tools.job), tools.take("a")), lambda: (tools.take("b"), tools.look("b")))
    store.polls_needed = polls_needed
    upkeep.command("verify", code=0)


def test_a_job_that_ends_otherwise_has_drifted(upkeep, tools, store):
    upkeep.record(lambda: (until_done(tools.job), tools.take("a")))
    store.report = "broken"
    assert "recorded 'fine', live 'broken'" in upkeep.command("verify", "--update", code=0)
    assert upkeep.replay(lambda: until_done(tools.job)) == "broken"
    assert upkeep.replay(lambda: (until_done(tools.job), tools.take("a"))) == "miss"


def test_a_chain_of_writes_is_walked_once_and_each_branch_follows_a_setup(upkeep, tools, store):
    upkeep.record(lambda: [(tools.take("a"), tools.look("a")) for _ in range(50)], lambda: tools.take("b"))
    store.setups = store.writes = 0
    upkeep.command("verify", code=0)
    assert (store.setups, store.writes) == (2, 51)


def test_polls_between_the_writes_of_a_chain_do_not_make_it_branch(upkeep, tools, store):
    job, store.polls_needed = tool(store.job, read_only=True, scope="jobs"), 20
    upkeep.define(setup=store.reset)
    upkeep.record(lambda: [(job(), tools.take("a")) for _ in range(25)])
    store.setups = store.writes = 0
    upkeep.command("verify", code=0)
    assert (store.setups, store.writes) == (1, 25)


def test_a_changed_signature_and_the_cassettes_age_are_reported(upkeep, tools, store):
    upkeep.record(lambda: tools.look("a"))
    header, _, rest = upkeep.cassette.read_text().partition("\n")
    upkeep.cassette.write_text(json.dumps(json.loads(header) | {"recorded": "2020-01-01T00:00:00Z"}) + "\n" + rest)
    changed = tool(lambda item, shop: None, name="look", read_only=True).__replaybox_tool__
    vars(tools.look.__replaybox_tool__).update(vars(changed))
    output = upkeep.command("verify", code=1)
    assert "recorded as look(item), now look(item, shop)" in output and "do not fit" in output
    assert f"recorded {(datetime.now(UTC) - datetime(2020, 1, 1, tzinfo=UTC)).days:,} days ago" in output


def test_a_write_that_has_become_a_stub_is_not_made_and_hides_what_it_would_change(upkeep, tools, store):
    upkeep.record(lambda: (tools.take("a"), tools.look("a"), tools.look("b")))
    store.writes = 0
    tools.take = tool(store.take, scope="stock/{item}", ignore="reason", stub="done")
    output = upkeep.command("verify", code=3)
    assert store.writes == 0 and "2 as recorded, 3 unchecked" in output and "stub" in output


def test_async_tools_share_one_loop_and_recorded_errors_are_compared(upkeep, store):
    loops = set()

    @tool(read_only=True)
    async def find_async(item):
        loops.add(asyncio.get_running_loop())
        return store.look(item)

    async def path():
        await asyncio.gather(find_async("a"), find_async("z"), return_exceptions=True)

    upkeep.record(path)
    loops.clear()
    upkeep.command("verify", code=0)
    assert len(loops) == 1
    upkeep.define(setup=lambda task: store.stock.update(z=1))
    assert "KeyError" in upkeep.command("verify", code=1)


def test_http_requests_are_sent_again(upkeep, store):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(store.look("a")).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def path():
            with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/stock") as response:
                return json.load(response)["price"]

        upkeep.record(path)
        upkeep.command("verify", code=0)
        store.price = 6
        assert "price  recorded 5, live 6" in upkeep.command("verify", "--update", code=0)
        server.shutdown()
    assert upkeep.replay(path) == 6


def test_a_task_with_no_cassette_is_not_called_fine_and_none_is_made(upkeep, tools, store):
    upkeep.command("verify", code=2)
    upkeep.record(lambda: tools.look("a"))
    upkeep.define(tasks=("t", "u"), setup=store.reset, snapshot=store.state)
    assert "no cassette" in upkeep.command("verify", code=3)
    assert list(upkeep.folder.iterdir()) == [upkeep.cassette]


def test_mcp_calls_are_called_unchecked_and_neither_updated_nor_pruned(project):
    example = Path(__file__).parents[2] / "examples/mcp_agent"
    for file in example.glob("*.py"):
        project.write(file.name, file.read_text(encoding="utf-8"))
    project.sandbox("record", "suite.py", code=0)
    cassette = project.root / "examples/cassettes/mcp-agent/broken-order.jsonl"
    before = cassette.read_bytes()
    output = project.sandbox("verify", "suite.py", "--update", code=3).stdout
    assert "verify cannot make MCP calls" in output and "as recorded" not in output and "No drift" not in output
    project.sandbox("prune", "suite.py", "last", "--write", code=0)
    assert cassette.read_bytes() == before


def test_a_list_in_another_order_is_advised_to_be_unordered_and_never_volatile(upkeep):
    rows = [{"table_name": "customers"}, {"table_name": "orders"}]
    upkeep.record(tool(lambda: rows, name="list_tables", read_only=True))
    rows.reverse()
    output = upkeep.command("verify", code=1)
    assert 'add unordered=["result"]' in output and "volatile" not in output
