"""Secrets stay off the disk, and hiding them changes nothing that the agent or the backend does."""

import itertools
import os
import re

import pytest

from replaybox import CassetteMiss, Sandbox, Suite, Task, tool

KEY = "pl4nted-in-the-environment"


def on_disk(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def cassette(tmp_path):
    return tmp_path / "c.jsonl"


def test_no_file_of_a_run_holds_a_planted_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_API_KEY", KEY)

    @tool
    def sign_in(user, password):
        return {"user": user, "session_token": "pl4nted-in-an-answer", "ssn": "pl4nted-in-a-field"}

    @tool(read_only=True)
    def fetch(url):
        raise ValueError(f"{url} refused for account ACC-pl4nted")

    def agent(trial):
        trial.note(f"key is {KEY}")
        sign_in("ann@example.com", "pl4nted-in-an-argument")
        with pytest.raises(ValueError, match="refused"):
            fetch("https://shop.test/?access_token=pl4nted-in-a-url")
        return "Your password is pl4nted-in-an-argument."

    task = Task("sign-in", "Sign in.", [lambda outcome: len(outcome.calls) == 2], state={"secret": "pl4nted-in-state"})
    suite = Suite(
        "planted",
        agent,
        [task],
        cassettes=tmp_path / "cassettes",
        snapshot=lambda task: {"users": [{"password": "pl4nted-in-a-snapshot"}]},
        redact=["ssn", re.compile(r"ACC-\w+")],
    )
    for mode in ("record", "replay"):
        suite.run(mode=mode, trials=1)

    assert "Your password is REDACTED-" in on_disk(tmp_path / ".sandbox")
    assert "ann@example.com" in on_disk(tmp_path / "cassettes")
    assert "pl4nted" not in on_disk(tmp_path)


def test_a_wrong_password_never_gets_the_right_ones_answer(cassette):
    @tool(read_only=True)
    def check(password):
        return password == "right"

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert (check("right"), check("wrong")) == (True, False)

    with pytest.raises(CassetteMiss) as miss, Sandbox(cassette, mode="replay"):
        check("pl4nted-in-a-miss")
    assert "pl4nted" not in str(miss.value)
    assert '"right"' not in cassette.read_text()


def test_a_login_token_works_for_a_live_call_after_catching_up(cassette):
    sessions, serial = set(), itertools.count(1)

    @tool
    def login():
        sessions.add(token := f"pl4nted-session-{next(serial)}")
        return {"access_token": token}

    @tool(read_only=True)
    def get(path, header):
        return f"{path} ok" if header.removeprefix("Bearer ") in sessions else "denied"

    def visit(mode, path):
        with Sandbox(cassette, mode=mode, setup=sessions.clear):
            return get(path, f"Bearer {login()['access_token']}")

    assert [visit("record", "/a"), visit("record", "/b")] == ["/a ok", "/b ok"]
    assert [visit("replay", "/a"), visit("replay", "/b")] == ["/a ok", "/b ok"]
    assert "pl4nted" not in cassette.read_text()


@tool(read_only=True)
def search(api_key=None, url=""):
    return "found" if KEY in f"{api_key}{url}" else "denied"


def search_with(key):
    return search(api_key=key), search(url=f"https://shop.test/?k={key}&page=2")


@pytest.mark.parametrize("setting", ["an0ther-real-key", "x", "test"])
def test_replay_works_where_the_variable_holds_something_else(cassette, monkeypatch, setting):
    for mode, value in (("record", KEY), ("replay", setting)):
        monkeypatch.setenv("SHOP_API_KEY", value)
        with Sandbox(cassette, mode=mode):
            assert search_with(os.environ["SHOP_API_KEY"]) == ("found", "found")
    assert KEY not in cassette.read_text()


@pytest.mark.parametrize("default", [None, "", "dummy-key"])
def test_replay_works_where_the_variable_is_not_set(cassette, monkeypatch, default):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    with Sandbox(cassette, mode="record"):
        search_with(KEY)
    monkeypatch.delenv("SHOP_API_KEY")

    with Sandbox(cassette, mode="replay"):
        assert search_with(default) == ("found", "found")


@pytest.mark.parametrize("keys", [["s0me-other-key"], ["invalid-test-key"], ["dummy", "fake"]])
def test_another_secret_does_not_pass_for_a_variable_that_is_not_set(cassette, monkeypatch, keys):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    with Sandbox(cassette, mode="record"):
        search(KEY), search("dummy-2")
    monkeypatch.delenv("SHOP_API_KEY")

    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        assert search("dummy-2") == "denied"
        for key in keys:
            search(key)


def test_a_literal_password_matches_where_a_variable_happens_to_hold_it(cassette, monkeypatch):
    with Sandbox(cassette, mode="record"):
        search("test")
    monkeypatch.setenv("SHOP_API_KEY", "test")

    with Sandbox(cassette, mode="replay"):
        assert search("test") == "denied"


def test_a_secret_known_only_from_an_answer_still_matches_on_replay(cassette):
    @tool(read_only=True)
    def account():
        return {"password": "pl4nted-and-known"}

    @tool(read_only=True)
    def say(text):
        return len(text)

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            account()
            assert say("It is pl4nted-and-known") == 23
    assert "pl4nted" not in cassette.read_text()


def test_a_grader_sees_the_secrets_that_the_trial_itself_gave(cassette):
    users = {"bob": {"password": "pl4nted-in-the-backend"}}

    @tool
    def set_password(user, password):
        users[user] = {"password": password}

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, snapshot=lambda: users) as box:
            set_password("ann", "pl4nted-by-the-agent")
        assert box.outcome["ann"]["password"] == "pl4nted-by-the-agent"
        assert box.outcome["bob"]["password"].startswith("REDACTED-")
    assert "pl4nted" not in cassette.read_text()


def test_paging_through_results_is_unchanged(cassette):
    @tool(read_only=True)
    def page(page_token=None):
        return {"next_page_token": None if page_token else "CiAKGjBp12", "email": "ann@example.com"}

    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert page() == {"next_page_token": "CiAKGjBp12", "email": "ann@example.com"}
            assert page("CiAKGjBp12")["next_page_token"] is None


def test_a_dummy_is_never_recorded_in_place_of_a_missing_secret(cassette, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    with Sandbox(cassette, mode="record"):
        search(KEY)
    monkeypatch.delenv("SHOP_API_KEY")

    with pytest.raises(CassetteMiss, match="Set SHOP_API_KEY"), Sandbox(cassette, mode="record"):
        search(None, url="another")


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("hgetall", {b"password": b"Zq8xK2mPv9Lw4Rt7"}),
        ("settings", {"secrets": {"stripe": "Zq8xK2mPv9Lw4Rt7"}}),
        ("login", "Zq8xK2mPv9Lw4Rt7"),
        ("get_access_token", "Zq8xK2mPv9Lw4Rt7"),
    ],
)
def test_a_secret_that_only_its_surroundings_name_is_hidden(cassette, name, answer):
    with Sandbox(cassette, mode="record"):
        tool(lambda: answer, name=name)()
    assert "Zq8xK2mPv9Lw4Rt7" not in cassette.read_text()


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("last_login", "2024-01-01T10:00:00"),
        ("reset_password", "2024-01-01T10:00:00"),
        ("get_login", "ann.smith1984"),
        ("get_authorization", "AUTH-2024-000123"),
        ("create_pass", "PASS-2024-0001"),
    ],
)
def test_a_bare_date_user_name_or_reference_is_data(cassette, name, answer):
    with Sandbox(cassette, mode="record"):
        assert tool(lambda: answer, name=name)() == answer


def test_a_bare_login_token_still_works_after_catching_up(cassette, project):
    tokens = iter(["first-t0ken-4Rt7", "second-t0ken-9Lw4"])
    login = tool(lambda: next(tokens), name="login")
    is_current = tool(lambda token: token == "second-t0ken-9Lw4", name="is_current", read_only=True)
    with Sandbox(cassette, mode="record", setup=lambda: None):
        login()
    with Sandbox(cassette, mode="record", setup=lambda: None):
        assert is_current(login())


def test_an_agent_reads_back_the_password_that_it_set(cassette):
    account = {}
    change = tool(lambda password: account.update(password=password), name="change")
    read = tool(lambda: account, name="read", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            change("Tr0ub4dor&3x")
            assert read() == {"password": "Tr0ub4dor&3x"}
    assert "Tr0ub4dor" not in cassette.read_text()


def test_with_no_setup_a_secret_from_a_replayed_read_still_serves_a_live_call(cassette):
    settings = tool(lambda: {"api_key": "Zq8xK2mPv9Lw4Rt7"}, name="settings", read_only=True)
    accepts = tool(lambda api_key: api_key == "Zq8xK2mPv9Lw4Rt7", name="accepts", read_only=True)
    with Sandbox(cassette, mode="record"):
        settings()
    with Sandbox(cassette, mode="record"):
        assert accepts(settings()["api_key"])
