"""A secret is hidden even if it is named late, its placeholder can be used as it was, and data can be exempted."""

import base64
import itertools
import json
import subprocess
import uuid
from datetime import date
from decimal import Decimal
from pathlib import Path

import jwt
import pytest
from support.interpreters import replaybox_python

from replaybox import Sandbox, SandboxError, Suite, Task, tool
from replaybox._redaction.placeholders import for_value

SECRET = "pl4nted-" + "x7Qm2Zr9Tb"


@pytest.fixture
def cassette(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "c.jsonl"


def files_holding(text):
    return [path.name for path in Path().rglob("*.*") if path.is_file() and text.encode() in path.read_bytes()]


@tool(read_only=True)
def read_mail():
    return f"Sign in with {SECRET} today."


@tool
def sign_in(password):
    return password == SECRET


@tool
def jot(note):
    return len(note)


def test_a_secret_leaves_earlier_lines_once_it_is_named_and_they_still_catch_up(cassette):
    def act():
        assert sign_in(read_mail().split()[3])

    with Sandbox(cassette, mode="record", setup=lambda: None):
        act()
        assert files_holding(SECRET) == []
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, setup=lambda: None):
            act()
            assert jot("done") == 4
    assert files_holding(SECRET) == []


def test_a_secret_leaves_the_arguments_of_an_earlier_write_and_the_write_still_matches(cassette):
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert jot(f"use {SECRET} next") == len(SECRET) + 9
            assert sign_in(SECRET)
        assert files_holding(SECRET) == []


def test_a_secret_that_one_task_names_leaves_the_files_of_a_task_that_ended_earlier(cassette):
    def agent(trial):
        return read_mail() if trial.task.id == "mail" else sign_in(SECRET)

    tasks = [Task(name, f"Use {SECRET}.", lambda outcome: True) for name in ("mail", "sign-in")]
    suite = Suite("desk", agent, tasks, cassettes=cassette.parent / "cassettes", setup=lambda task: None)
    for mode in ("record", "replay"):
        assert suite.run(mode, trials=2, jobs=1).gate == "passed"
        assert files_holding(SECRET) == []


def test_a_secret_in_a_prompt_stays_out_of_the_reports_of_a_run_on_workers(cassette):
    Path("suite.py").write_text(
        "from replaybox import Suite, Task, tool\n"
        "sign_in = tool(lambda password: 'ok', name='sign_in')\n"
        "agent = lambda trial: sign_in(trial.prompt.split()[-1])\n"
        f"suite = Suite('desk', agent, [Task('a', 'Use ' + {SECRET[::-1]!r}[::-1], lambda outcome: False)])\n"
    )
    for command in ("record", "eval"):
        options = ["-n", "1", "--workers", "1", "--html", "run.html", "--junit", "run.xml"]
        subprocess.run(replaybox_python("-m", "replaybox", command, "suite.py", *options), check=False)
        assert "Use REDACTED-" in Path("run.html").read_text()
        assert files_holding(SECRET) == []


def signed(number, **claims):
    parts = [{"alg": "HS256"}, {"role": "admin", "serial": number, **claims}, f"made-up signature {number}"]
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)


@pytest.mark.parametrize(
    "make", [signed, lambda number: uuid.UUID(int=2**100 + number), lambda number: 918273640 + number]
)
def test_a_hidden_token_keeps_its_type_and_reaches_the_backend_as_todays_real_one(cassette, make):
    numbers, issued = itertools.count(), []

    @tool
    def log_in():
        issued.append(make(next(numbers)))
        return {"access_token": issued[-1]}

    @tool(read_only=True)
    def is_valid(pass_of, header):
        return pass_of == issued[-1] and header == f"for {issued[-1]}"

    for mode, asks in (("record", False), ("record", True), ("replay", True)):
        with Sandbox(cassette, mode=mode, setup=lambda: None):
            token = log_in()["access_token"]
            assert type(token) is type(issued[0])
            assert token not in issued
            assert not asks or is_valid(token, f"for {token}")
            assert make is not signed or jwt.decode(token, options={"verify_signature": False})["role"] == "admin"
    assert [files_holding(str(each)) for each in issued] == [[], []]


@pytest.mark.parametrize("value", [Decimal("12345.678"), 12345.678, date(1984, 2, 29)], ids=repr)
def test_a_field_that_the_user_hides_keeps_its_type_and_can_be_passed_on(cassette, value):
    fetch = tool(lambda: {"private": value}, name="fetch", read_only=True)
    check = tool(lambda given, text: [given, text] == [value, f"is {value}"], name="check", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, redact="private"):
            hidden = fetch()["private"]
            assert type(hidden) is type(value)
            assert check(hidden, f"is {hidden}")
    assert files_holding(str(value)) == []


def test_a_later_trial_reuses_the_write_that_held_a_secret_before_it_was_named(cassette):
    sent = []

    @tool
    def forward(text):
        sent.append(text)

    def agent(trial):
        forward(mail := read_mail())
        sign_in(mail.split()[3])
        jot(str(trial.index))

    task = Task("a", "", lambda outcome: True)
    suite = Suite("desk", agent, [task], cassettes=cassette.parent / "cassettes", setup=lambda task: None)
    for mode in ("record", "replay"):
        assert suite.run(mode, trials=2, jobs=1).gate == "passed"
    assert set(sent) == {f"Sign in with {SECRET} today."}
    assert next(Path("cassettes").rglob("a.jsonl")).read_text().count('"tool":"forward","args"') == 1
    assert files_holding(SECRET) == []


def test_claims_that_hold_a_secret_are_hidden_with_their_token(cassette):
    token = signed(1, password=SECRET)
    with Sandbox(cassette, mode="record"):
        tool(lambda: token, name="fetch")()
    assert files_holding(token.split(".")[1]) == []


def test_recording_lists_a_doubtful_field_and_the_user_can_exempt_it(cassette, caplog):
    coin = {"token": "0xA0b86991c6218b36", "password": SECRET}
    get_coin = tool(lambda: coin, name="get_coin", read_only=True)

    with Sandbox(cassette, mode="record"):
        assert get_coin()["token"] != coin["token"]
    assert 'Hidden as secrets: token. If one is plain data, exempt it: redact={"token": False}' in caplog.text

    caplog.clear()
    with Sandbox(cassette, fresh=True, mode="record", redact={"token": False}):
        assert get_coin()["token"] == coin["token"]
    assert not caplog.text
    assert files_holding(SECRET) == []
    with pytest.raises(SandboxError, match="False to exempt"):
        Sandbox(cassette, redact={"token": "no"})


def test_a_longer_name_that_holds_the_name_of_a_secret_is_data(cassette):
    pod = {"secret": "db-login", "volumes": ["db-login-volume", "old_db-login"]}
    with Sandbox(cassette, mode="record"):
        assert tool(lambda: pod, name="get_pod")()["volumes"] == pod["volumes"]


SKU = "sk-" + "2024-winter-boots-blue-42"


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"password": 123456}, {"password": for_value("\0" + "123456")}),
        ({"token": signed(1)}, {"token": for_value(signed(1))}),
        ({"sku": SKU}, {"sku": for_value(SKU)}),
        (
            {"command": f"curl -u ann:{SECRET} a", "password": "hunter2"},
            {"command": f"curl -u ann:{SECRET} a", "password": for_value("hunter2")},
        ),
    ],
    ids=["number", "jwt", "no longer hidden", "not hidden then"],
)
def test_a_call_that_the_first_release_stored_still_matches_and_catches_up(cassette, given, stored):
    header = {"replaybox": 1, "clock": "2026-01-01T00:00:00Z", "recorded": "2026-01-01T00:00:00Z"}
    line = {"tool": "echo", "args": {"fields": stored}, "id": "a", "result": stored}
    cassette.write_text(f"{json.dumps(header)}\n{json.dumps(line)}\n")
    echo = tool(lambda fields: fields, name="echo")

    for mode in ("replay", "record"):
        with Sandbox(cassette, mode=mode, setup=lambda: None):
            assert echo(given).keys() == given.keys()
            assert mode == "replay" or jot("next") == 4
