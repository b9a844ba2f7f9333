import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from replaybox import CassetteMiss, Sandbox, SandboxError, current_trial, tool


@pytest.fixture
def world(tmp_path):
    return lambda files, mode="live": Sandbox(tmp_path / "c.jsonl", mode=mode, files=files)


def database(path, script):
    connection = sqlite3.connect(path)
    connection.executescript(script)
    return connection


def test_each_trial_changes_its_own_copy_which_is_then_removed(world, tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / "a.txt").write_text("one")
    (source / "a.txt").chmod(0o444)
    (source / "link").symlink_to(source / "a.txt")

    for _ in range(2):
        with world(source) as box:
            folder = current_trial().dir
            assert (folder / "empty").is_dir()
            (folder / "link").write_text((folder / "a.txt").read_text() + " two")
        assert box.outcome.files == {"a.txt": "one two", "link": "<link to a.txt>"}
        assert not folder.exists()
    assert (source / "a.txt").read_text() == "one"


def test_files_are_text_where_they_can_be_even_if_the_agent_never_looked(world, tmp_path):
    (tmp_path / "logo").write_bytes(b"\xff\x00")
    with world({"docs/é.txt": "é\r\n", "raw": b"plain", "logo.png": tmp_path / "logo"}) as box:
        pass
    assert box.outcome.files == {"docs/é.txt": "é\r\n", "raw": "plain", "logo.png": b"\xff\x00"}
    assert not box.outcome.changes


def test_committed_rows_are_captured_from_a_log_that_is_still_open(world, tmp_path):
    script = 'PRAGMA journal_mode=WAL; CREATE TABLE "my ""t" (n); INSERT INTO "my ""t" VALUES (1);'
    with closing(database(tmp_path / "seed", script)), world({"shop.data": tmp_path / "seed"}) as box:
        left_open = database(current_trial().dir / "shop.data", 'INSERT INTO "my ""t" VALUES (2);')
        left_open.execute('INSERT INTO "my ""t" VALUES (3)')
    left_open.close()

    assert box.outcome.initial['my "t'] == [{"n": 1}]
    assert box.outcome['my "t'] == [{"n": 1}, {"n": 2}]
    assert box.outcome.files == {}
    assert box.outcome.changes


def test_only_tables_that_clash_are_named_by_their_file(world):
    with world({"damaged.db": b"SQLite format 3\0 and no more"}) as box:
        database(current_trial().dir / "a.db", "CREATE TABLE t (n); CREATE TABLE u (n);").close()
        database(current_trial().dir / "b.db", "CREATE TABLE t (n);").close()
    assert set(box.outcome) == {"a.db:t", "b.db:t", "u"}
    assert list(box.outcome.files) == ["damaged.db"]


def test_a_link_that_the_agent_makes_is_never_followed(world, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    with world(None) as box:
        (current_trial().dir / "out").symlink_to(tmp_path)
    assert box.outcome.files == {"out": f"<link to {tmp_path}>"}
    assert (tmp_path / "private.txt").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        *(({name: "x"}, "not a name inside") for name in ("../a", "a/../../b", "/a", "C:\\a", "..\\a", "", ".")),
        ({"a": "x", "./a": "y"}, "twice"),
        ({"a": "x", "a/b": "y"}, "lies inside"),
        ({"a": 3}, "files"),
        ({"a": Path("no-such-file")}, "no file or folder"),
        ("no-such-folder", "not a folder"),
    ],
)
def test_bad_files_are_an_error_before_the_agent_runs(world, files, message):
    with pytest.raises(SandboxError, match=message), world(files):
        pytest.fail("the agent ran")


def test_a_link_out_of_the_source_folder_is_an_error(world, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "up").symlink_to(tmp_path)
    with pytest.raises(SandboxError, match="links to outside"), world(tmp_path / "source"):
        pytest.fail("the agent ran")


@pytest.mark.parametrize("spell", [str, Path])
def test_a_path_argument_is_matched_by_name_and_content(world, spell):
    uploads = []

    @tool(read_only=True)
    def count_words(request):
        uploads.append(Path(request["paths"][0]).read_text())
        return len(uploads[-1].split())

    def count(text, mode, name="a.txt"):
        with world({name: text}, mode):
            return count_words({"paths": [spell(current_trial().dir / name)]})

    assert count("two words", "record") == count("two words", "replay") == 2
    with pytest.raises(CassetteMiss):
        count("now three words", "replay")
    with pytest.raises(CassetteMiss):
        count("two words", "replay", "b.txt")
    assert uploads == ["two words"]


def test_a_recorded_tool_that_changes_the_folder_is_an_error(world):
    @tool
    def overwrite():
        (folder / "a.txt").write_text("two")

    with pytest.raises(SandboxError, match="always_run"), world({"a.txt": "one"}, "record"):
        folder = current_trial().dir
        overwrite()


def test_a_recorded_tool_that_opens_the_folder_itself_is_replayed_only_for_the_same_files(cassette):
    lint = tool(lambda: (current_trial().dir / "a.py").read_text(), name="lint", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode, files={"a.py": "one"}):
            assert lint() == "one"
    with pytest.raises(CassetteMiss, match="not as when it was recorded"):
        with Sandbox(cassette, mode="replay", files={"a.py": "one"}) as box:
            (box.trial.dir / "a.py").write_text("two")
            lint()


@pytest.mark.parametrize("price", [5, Decimal(5)])
def test_a_part_of_the_state_that_is_shared_stays_one_part_in_the_copy(cassette, price):
    order = {"price": price}
    with Sandbox(cassette, mode="live", state={"by_id": {"A100": order}, "all": [order]}) as box:
        box.trial.state["by_id"]["A100"]["paid"] = True
    assert box.outcome["all"] == [{"price": price, "paid": True}]
    assert box.outcome.initial["all"] == [order] == [{"price": price}]
