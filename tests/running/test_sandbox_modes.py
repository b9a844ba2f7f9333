"""When a Sandbox records, when it replays, and what it leaves on disk."""

import os
import threading
import time
from datetime import UTC, datetime

import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, current_trial, tool


@pytest.fixture(autouse=True)
def not_in_ci(monkeypatch):
    monkeypatch.delenv("CI", raising=False)


def test_with_no_mode_it_records_once_and_then_replays(cassette, shop):
    for expected in ("record", "replay"):
        with Sandbox(cassette) as box:
            shop.get_order("A100")
        assert box.mode == expected
    with pytest.raises(CassetteMiss), Sandbox(cassette):
        shop.get_order("A200")
    assert shop.log == ["get A100"]


def test_a_first_recording_that_never_finished_is_continued(cassette, shop):
    with pytest.raises(ZeroDivisionError), Sandbox(cassette):
        shop.get_order("A100"), 1 / 0
    with Sandbox(cassette):
        shop.get_order("A100"), shop.get_order("A200")
    assert shop.log == ["get A100", "get A200"]


def test_in_ci_it_only_replays(cassette, shop, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(SandboxError, match=r"no cassette at cassette\.jsonl"), Sandbox(cassette):
        shop.get_order("A100")
    assert (shop.log, cassette.exists()) == ([], False)


def test_live_mode_runs_everything_on_the_real_clock_and_stores_nothing(cassette, shop):
    with shop.sandbox(cassette, "live") as box:
        before = datetime.now()
        time.sleep(0.002)
        assert datetime.now() > before
        shop.refund("A100"), shop.get_order("A100")
    assert (shop.log, cassette.exists()) == (["setup", "refund A100", "get A100"], False)
    assert box.outcome.changes["orders.A100.status"] == ("paid", "refunded")


def test_fresh_replaces_the_cassette_only_on_success(cassette, shop):
    with Sandbox(cassette):
        shop.get_order("A100")
    before = cassette.read_bytes()
    shop.orders["A100"]["status"] = "lost"

    with pytest.raises(ZeroDivisionError), Sandbox(cassette, fresh=True):
        shop.get_order("A100"), 1 / 0
    assert cassette.read_bytes() == before

    for fresh in (True, False):
        with Sandbox(cassette, fresh=fresh):
            assert shop.get_order("A100").status == "lost"


def test_a_path_is_relative_to_the_project_root(shop, project):
    (project.root / "deep").mkdir()
    os.chdir("deep")
    with Sandbox("cassettes/one.jsonl"):
        shop.get_order("A100")
    assert (project.root / "cassettes/one.jsonl").exists()


def test_a_pinned_clock_that_disagrees_with_the_cassette_is_an_error(cassette):
    for clock in ("2026-03-01T09:00:00Z", "2026-03-01T10:00:00+01:00", None):
        with Sandbox(cassette, clock=clock):
            assert datetime.now(UTC) == datetime(2026, 3, 1, 9, tzinfo=UTC)
    with pytest.raises(SandboxError, match="recorded at 2026-03-01T09:00"), Sandbox(cassette, clock="2026-04-01"):
        pass


def test_always_run_tools_work_on_the_trials_own_state_and_are_never_stored(cassette):
    @tool(always_run=True)
    def add(item):
        current_trial().state["items"].append(item)

    start = {"items": []}
    for item in "ab":
        with Sandbox(cassette, state=start) as box:
            add(item)
        assert (box.outcome["items"], box.outcome.initial["items"]) == ([item], [])
    assert "add" not in cassette.read_text()


def test_a_call_from_a_bare_thread_is_an_error_even_if_swallowed(cassette, shop):
    def swallow():
        with pytest.raises(SandboxError):
            shop.refund("A100")

    with pytest.raises(SandboxError, match="outside any running trial"), Sandbox(cassette):
        (thread := threading.Thread(target=swallow)).start(), thread.join()
    assert shop.log == []


def test_an_unstorable_answer_names_the_tool(cassette):
    with pytest.raises(SandboxError, match="Tool connect: its answer cannot be stored"), Sandbox(cassette):
        tool(lambda: threading.Lock(), name="connect")()


def test_an_unknown_option_suggests_the_nearest(cassette):
    with pytest.raises(SandboxError, match="Did you mean 'fault'"):
        Sandbox("unused.jsonl", faults=["timeout"])
    with pytest.raises(SandboxError, match="Did you mean 'timezone'"):
        Sandbox(cassette, timzone="UTC")
