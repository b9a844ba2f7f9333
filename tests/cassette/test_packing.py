"""Snapshots are stored as edits and large answers once, and no reader can tell."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybox import CassetteMiss, Sandbox, SandboxError, tool
from replaybox._cassette.lines import to_json
from replaybox._values.edits import edited, edits_between

MANUAL = "Descale the kettle monthly. " * 200
STOCK = [{"sku": number, "name": f"item {number}"} for number in range(100)]
state = {}


def reset():
    state.clear()
    state.update(owner="ann", stock=list(STOCK), cart=[])


@tool
def add(item):
    state["cart"].append(item)


@tool(read_only=True)
def manual(model):
    return MANUAL


@tool
def print_manual(copies):
    return MANUAL


def final(path, items, mode="replay"):
    with Sandbox(path, mode=mode, setup=reset, snapshot=lambda: state, clock="2026-03-16T10:00:00Z") as sandbox:
        for item in items:
            add(item)
    return dict(sandbox.outcome)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c.jsonl"


def without(path, text):
    lines = path.read_text().splitlines(keepends=True)
    assert any(text in line for line in lines)
    path.write_text("".join(line for line in lines if text not in line))


VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, 0, "", "end", 'a,"]' * 20]),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["a", "b", "end", "", "é"]), inner),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(VALUES, min_size=2, max_size=6), st.integers())
def test_edits_give_back_the_very_same_text(values, seed):
    rng = random.Random(seed)
    rows = [{"id": number, "note": "n" * 60, "value": rng.choice(values)} for number in range(rng.randint(0, 9))]

    def some():
        kept = [row | {"value": rng.choice(values)} if rng.random() < 0.2 else row for row in rows]
        kept = [row for row in kept if rng.random() < 0.8]
        if rng.random() < 0.2:
            rng.shuffle(kept)
        return to_json({"fixed": "x" * 50_000, "list": kept, "map": {str(row["id"]): row for row in kept}})

    old, new = some(), some()
    assert edited(old, [edits_between(old, new)]) == new


def test_a_growing_state_takes_space_in_step_with_its_writes(path):
    final(path, range(300), "record")
    assert path.stat().st_size < 300 * 500
    assert '"edits":[{"add":["cart","end"],"value":299}]' in path.read_text()
    for count in (300, 0, 150, 1):
        assert final(path, range(count)) == {"owner": "ann", "stock": STOCK, "cart": list(range(count))}


def test_recording_more_only_adds_lines_and_branches_merge(path):
    final(path, "ab", "record")
    common, sides = path.read_text(), []
    for items in ("abcd", "abce"):
        path.write_text(common)
        final(path, items, "record")
        assert path.read_text().startswith(common)
        sides.append(path.read_text().removeprefix(common))
    path.write_text(common + "".join(sides))
    final(path, "abcef", "record")
    assert [final(path, items)["cart"] for items in ("abcd", "abcef")] == [list("abcd"), list("abcef")]
    assert path.read_text().count("item 99") == 1


def test_a_snapshot_whose_base_is_gone_is_recorded_again(path):
    final(path, "abc", "record")
    without(path, '"value":["a"]')
    with pytest.raises(CassetteMiss):
        final(path, "abc")
    final(path, "abc", "record")
    assert final(path, "abc")["cart"] == list("abc")


def test_an_edit_by_hand_lasts_and_one_that_does_not_fit_is_named(path):
    final(path, "ab", "record")
    text = path.read_text()
    path.write_text(text.replace('"owner":"ann"', '"owner":"bo"'))
    assert final(path, "ab")["owner"] == "bo"
    path.write_text(text.replace(',"cart":[]', ""))
    with pytest.raises(SandboxError, match=r"c.jsonl line \d+: its `edits`"):
        final(path, "ab")


def test_a_secret_that_is_named_late_leaves_the_edits(path):
    secret, sign_in = "plum-Tree-4471", tool(lambda password: None, name="sign_in")
    with Sandbox(path, mode="record", setup=reset, snapshot=lambda: state | {"cart": [secret] * len(state["cart"])}):
        add("a"), add("b")
        assert secret in path.read_text()
        sign_in(secret)
    assert secret not in path.read_text()
    assert path.read_text().count("item 99") == 1


def test_a_large_answer_is_stored_once_and_an_edit_of_it_spares_later_recordings(path):
    for models in ("a", "bc"):
        with Sandbox(path, mode="record"):
            assert [manual(model) for model in models] == [MANUAL] * len(models)
    assert path.read_text().count(MANUAL) == 1
    path.write_text(path.read_text().replace("monthly", "weekly"))
    with Sandbox(path, mode="record"):
        manual("d"), manual("e")
    with Sandbox(path, mode="replay"):
        assert [manual(model) == MANUAL for model in "abcde"] == [False, False, False, True, True]


def test_a_write_whose_shared_answer_is_gone_misses_and_is_not_sent_again(path):
    with Sandbox(path, mode="record"):
        print_manual(1), print_manual(2), manual("a")
    without(path, MANUAL)
    for mode in ("replay", "record"):
        with pytest.raises(CassetteMiss), Sandbox(path, mode=mode):
            print_manual(1)


def test_a_cassette_of_format_1_becomes_format_2_when_it_is_added_to_and_still_merges(path):
    final(path, "a", "record")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[0]["replaybox"] = 1
    for line in lines:
        line.pop("base", None)
        if line.pop("state", None) and line.pop("edits", None):
            line["snapshot"] = {"owner": "ann", "stock": STOCK, "cart": ["a"]}
    path.write_bytes(old := b"".join(to_json(line) + b"\n" for line in lines))
    assert final(path, "a")["cart"] == ["a"]
    assert path.read_bytes() == old
    final(path, "ab", "record")
    assert re.match('{"replaybox":2,', path.read_text())
    assert path.read_text().count("item 99") == 1
    path.write_bytes(old + path.read_bytes())
    assert final(path, "ab")["cart"] == ["a", "b"]
