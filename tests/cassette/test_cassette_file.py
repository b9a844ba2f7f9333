"""Cassettes as people edit, merge, save and damage them."""

import codecs
import json
import subprocess
import sys
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybox import SandboxError


@pytest.fixture
def recorded(cassette, shop):
    with shop.sandbox(cassette, "record"):
        shop.get_order("A100"), shop.refund("A100"), shop.get_order("A100")
    return cassette


def replay(shop, cassette):
    with shop.sandbox(cassette, "replay") as box:
        statuses = shop.get_order("A100").status, shop.refund("A100")["amount"], shop.get_order("A100").status
    return (*statuses, box.outcome["orders"]["A100"]["status"])


TRUE = ("paid", 42, "refunded", "refunded")


def test_recording_again_changes_no_byte_and_recording_more_only_adds_lines(recorded, shop):
    before = recorded.read_text()
    with shop.sandbox(recorded, "record"):
        shop.get_order("A100")
    assert recorded.read_text() == before
    with shop.sandbox(recorded, "record"):
        shop.get_order("A200")
    assert json.loads(recorded.read_text().removeprefix(before))["args"] == {"order_id": "A200"}


def test_an_edited_answer_is_served(recorded, shop):
    recorded.write_text(recorded.read_text().replace('"result":{"amount":42', '"result": {"amount": 7'))
    assert replay(shop, recorded) == ("paid", 7, "refunded", "refunded")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
        lambda text: text.rstrip(),
    ],
)
def test_a_cassette_saved_elsewhere_replays_and_takes_more_calls(recorded, shop, save):
    recorded.write_bytes(save(recorded.read_bytes()))
    assert replay(shop, recorded) == TRUE
    for mode in ("record", "replay"):
        with shop.sandbox(recorded, mode):
            assert shop.get_order("A200").status == "paid"
    assert replay(shop, recorded) == TRUE


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [*lines[:3], "{not json", *lines[3:]], "line 4: this line is damaged"),
        (lambda lines: [*lines[:-1], lines[-1][:30]], "line 8: this line is damaged"),
        (lambda lines: [*lines[:3], "<<<<<<< HEAD", *lines[3:]], "line 4: a git conflict marker"),
        (lambda lines: [*lines, lines[3].replace("paid", "lost")], "line 9: it conflicts with line 4"),
        (lambda lines: [*lines[:5], *lines[6:]], "line 6: it follows the write"),
        (lambda lines: [*lines, '{"tool": "get_order"}'], "line 9: a call needs"),
        (lambda lines: ['{"replaybox": 3, "new": 1}', *lines[1:]], "line 1: .* version 3.*Upgrade"),
        (lambda lines: lines[1:], "line 1: this is not a cassette's header"),
        (lambda lines: [], "line 1: the file is empty"),
    ],
)
@pytest.mark.parametrize("mode", ["replay", "record"])
def test_damage_is_reported_with_its_line_and_the_file_is_left_alone(recorded, shop, damage, message, mode):
    recorded.write_text(text := "\n".join(damage(recorded.read_text().splitlines())))
    with pytest.raises(SandboxError, match=f"cassette.jsonl {message}"), shop.sandbox(recorded, mode):
        pass
    assert recorded.read_text() == text


def test_a_line_cut_short_by_a_crash_is_dropped(recorded, shop):
    recorded.write_text(recorded.read_text() + '{"recording":true}\n{"tool":"get_order","args":{"or')
    assert replay(shop, recorded) == TRUE
    with shop.sandbox(recorded, "record"):
        shop.get_order("A200")
    assert [json.loads(line) for line in recorded.read_text().splitlines()][-1]["args"] == {"order_id": "A200"}


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize("other_clock", ["2026-01-01", "2026-01-02"])
def test_two_git_branches_that_each_began_a_cassette_merge_only_at_one_clock(cassette, shop, project, other_clock):
    project.write(".gitattributes", "*.jsonl merge=union")
    git("init", "-b", "base"), git("add", ".gitattributes"), git("commit", "-m", "base")
    for order_id, clock in (("A100", "2026-01-01"), ("A200", other_clock)):
        git("checkout", "-b", order_id, "base")
        with shop.sandbox(cassette, "record", clock=clock):
            shop.get_order(order_id), shop.refund(order_id), shop.get_order(order_id)
        git("add", cassette), git("commit", "-m", order_id)
    git("merge", "A100")

    refusal = pytest.raises(SandboxError, match=r"line \d+: a second header.*Take the whole file from one")
    with nullcontext() if other_clock == "2026-01-01" else refusal:
        assert replay(shop, cassette) == TRUE
        with shop.sandbox(cassette, "replay"):
            assert shop.refund("A200")["amount"]


def test_two_git_branches_that_each_added_calls_merge(recorded, shop, project):
    def branch(order_id):
        with shop.sandbox(recorded, mode):
            shop.refund("A200")
            assert shop.get_order(order_id).status == "paid"

    project.write(".gitattributes", "*.jsonl merge=union")
    git("init", "-b", "base"), git("add", "."), git("commit", "-m", "base")
    mode = "record"
    for order_id in ("A100", "A1000"):
        git("checkout", "-b", order_id, "base"), branch(order_id), git("commit", "-am", order_id)
    git("merge", "A100")

    mode = "replay"
    branch("A100"), branch("A1000")
    assert replay(shop, recorded) == TRUE


@pytest.mark.parametrize("isolated", [False, True])
def test_several_processes_recording_into_one_cassette_lose_nothing(project, isolated):
    project.write(
        "worker.py",
        f"""
        import sys
        from replaybox import Sandbox, tool

        square = tool(lambda n: n * n, name="square", read_only=True)
        push = tool(lambda n: n, name="push")
        for n in map(int, sys.argv[2:]):
            with Sandbox("shared.jsonl", mode=sys.argv[1], setup=lambda: None, isolated={isolated}):
                assert (square(0), push(n % 7), square(n)) == (0, n % 7, n * n)
        """,
    )
    numbers = list(map(str, range(60)))
    workers = [subprocess.Popen([sys.executable, "worker.py", "record", *numbers[start::3]]) for start in range(3)]
    assert [worker.wait(120) for worker in workers] == [0, 0, 0]
    subprocess.run([sys.executable, "worker.py", "replay", *numbers], check=True)


JUNK = st.sampled_from(
    [None, True, -1, 10**30, "", "x", [], {}, [[1]], {"$class": "this:s"}, {"$class": "os:system", "$args": ["true"]}]
)


def test_only_our_own_errors_come_out_of_a_mangled_cassette(recorded, shop):
    original = recorded.read_bytes()
    fields = ["tool", "args", "id", "after", "repeat", "same_as", "changed", "started", "options", "result", "error"]

    @settings(max_examples=300)
    @given(st.data())
    def mangle(data):
        lines = [json.loads(line) for line in original.splitlines()]
        values = JUNK | st.sampled_from([value for line in lines for value in line.values()])
        for _ in range(data.draw(st.integers(0, 2))):
            line = data.draw(st.sampled_from(lines))
            line[data.draw(st.sampled_from([*line, *fields, "yields", "snapshot"]))] = data.draw(values)
        text = "\n".join(map(json.dumps, lines)).encode()
        at = data.draw(st.integers(0, len(text)))
        recorded.write_bytes(text[:at] + data.draw(st.binary(max_size=2)) + text[at:])
        try:
            with shop.sandbox(recorded, "replay") as box:
                shop.get_order("A100"), shop.refund("A100"), shop.get_order("A100")
            box.outcome.changes, [call.result for call in box.outcome.calls]
        except SandboxError:
            pass
        assert "this" not in sys.modules

    shop.log.clear()
    mangle()
    assert shop.log == []
