"""A git merge brings back nothing that was dropped, and joins two recordings of one write."""

import itertools
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from support.interpreters import replaybox_python

from replaybox import CassetteMiss, Sandbox, SandboxError, tool

SUITE = """
import os
from pathlib import Path
from replaybox import Suite, Task, tool

@tool(read_only=True)
def price(item):
    return int(Path("price.txt").read_text())

def agent(trial):
    print("prices", [price(item) for item in os.environ["ITEMS"].split()])

suite = Suite("shop", agent, [Task("a", "", lambda outcome: True)], setup=lambda task: None)
"""


def git(*args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(["git", *identity, *args], check=True, capture_output=True, env=environment)


def commit():
    git("add", ".gitattributes", "*.jsonl")
    git("commit", "-m", "Record")


def sandbox(*args, items=""):
    command = replaybox_python("-m", "replaybox", *args)
    return subprocess.run(command, env=os.environ | {"ITEMS": items}, capture_output=True, text=True, check=False)


@pytest.fixture
def cassette(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "-b", "main")
    Path(".gitattributes").write_text("*.jsonl merge=union\n")
    return tmp_path / "c.jsonl"


@pytest.mark.parametrize(("into", "merged"), [("main", "side"), ("side", "main")])
def test_a_merge_keeps_only_the_answers_of_a_fresh_recording(cassette, into, merged):
    prices = [10]
    price = tool(lambda item: prices[0], name="price", read_only=True)

    def record(item, **options):
        with Sandbox(cassette, mode="record", **options):
            price(item)
        commit()

    record("kettle"), git("checkout", "-b", "side"), record("toaster"), git("checkout", "main")
    prices[0] = 99
    record("lamp", fresh=True), git("checkout", into), git("merge", merged, "--no-edit")

    for item in ("kettle", "toaster"):
        with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
            price(item)
    record("kettle")
    with Sandbox(cassette, mode="replay"):
        assert [price("lamp"), price("kettle")] == [99, 99]


@pytest.mark.parametrize("upkeep", ["verify", "prune"])
def test_a_merge_does_not_undo_upkeep_and_keeps_what_the_other_branch_added(cassette, upkeep):
    def record(items):
        assert sandbox("record", "suite.py", "-n", "1", items=items).returncode == 0
        commit()

    Path("suite.py").write_text(SUITE), Path("price.txt").write_text("10")
    record("lamp kettle"), git("checkout", "-b", "side"), record("toaster"), git("checkout", "main")
    Path("price.txt").write_text("99")
    if upkeep == "verify":
        sandbox("verify", "suite.py", "--update")
    else:
        sandbox("eval", "suite.py", "-n", "1", items="lamp")
        sandbox("prune", "suite.py", "--run", "last", "--write")
    commit(), git("merge", "side", "--no-edit")

    if upkeep == "prune":
        assert "no recording of price" in sandbox("eval", "suite.py", "-n", "1", items="kettle").stdout
        record("kettle")
    assert "prices [99, 10]" in sandbox("eval", "suite.py", "-n", "1", items="kettle toaster").stdout


def branches_that_each_open_a_ticket(cassette, new_id, volatile):
    @tool(volatile=volatile)
    def open_ticket():
        return {"id": new_id()}

    @tool(read_only=True)
    def show(ticket_id, part):
        return f"{part} of {ticket_id}"

    def ask(mode, part):
        with Sandbox(cassette, mode=mode, setup=lambda: None):
            ticket_id = open_ticket()["id"] if part else "none"
            assert show(ticket_id, part) == f"{part} of {ticket_id}"

    for step, part in (([], ""), (["-b", "side"], "title"), (["main"], "body")):
        if step:
            git("checkout", *step)
        ask("record", part), commit()
    git("merge", "side", "--no-edit")
    return ask


def test_two_recordings_of_a_write_merge_with_all_that_followed_each(cassette):
    ask = branches_that_each_open_a_ticket(cassette, lambda: uuid.uuid4().hex, ["id"])
    for mode, part in (("replay", "title"), ("replay", "body"), ("record", "owner"), ("replay", "title")):
        ask(mode, part)
    assert cassette.read_text().count('"result":{"id"') == 1


def test_what_followed_a_second_small_id_is_recorded_again(cassette):
    ask = branches_that_each_open_a_ticket(cassette, itertools.count(17).__next__, ["id"])
    ask("replay", "body")
    with pytest.raises(CassetteMiss):
        ask("replay", "title")


def test_two_recordings_of_a_write_that_really_differ_are_refused(cassette):
    ask = branches_that_each_open_a_ticket(cassette, lambda: uuid.uuid4().hex, [])
    with pytest.raises(SandboxError, match="conflicts with line"):
        ask("replay", "body")


def test_a_recorder_with_another_temporary_folder_waits_for_the_backend(cassette):
    script = "from replaybox import Sandbox\nwith Sandbox('b.jsonl', mode='record', setup=lambda: print('reset')):\n"
    script += "    from replaybox import tool; print('ready', flush=True); tool(lambda: 1, name='one')()"
    (folder := cassette.parent / "elsewhere").mkdir()
    with Sandbox(cassette, mode="record", setup=lambda: None):

        @tool
        def start_other():
            environment = os.environ | {"TMPDIR": str(folder)}
            others.append(subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE))
            assert others[0].stdout.readline() == b"ready\n"
            time.sleep(1)
            return others[0].poll()

        others = []
        assert start_other() is None
    assert others[0].communicate()[0] == b"reset\n"
