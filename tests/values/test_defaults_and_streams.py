"""A value that makes more of itself on demand is replayed whole, or refused."""

import itertools
from collections import defaultdict

import pytest

from replaybox import Sandbox, SandboxError, tool


def test_a_defaultdict_replays_with_a_new_copy_of_its_default(tmp_path):
    stock = tool(lambda: defaultdict(lambda: defaultdict(lambda: [0])), name="stock", read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(tmp_path / "c.jsonl", mode=mode):
            shelves = stock()
        shelves["a"]["b"].append(1)
        assert (shelves["a"]["c"], shelves["d"]) == ([0], {})


def test_a_defaultdict_whose_default_changes_is_refused(tmp_path):
    with pytest.raises(SandboxError, match="default differs"), Sandbox(tmp_path / "c.jsonl", mode="record"):
        tool(lambda: defaultdict(itertools.count().__next__), name="numbers")()


def test_a_generator_is_stopped_at_the_size_limit(tmp_path):
    numbers = itertools.count()

    @tool(read_only=True)
    def tail():
        yield from ("x" * 10_000_000 for _ in numbers)

    with pytest.raises(SandboxError, match="more than 100 MB"), Sandbox(tmp_path / "c.jsonl", mode="record"):
        next(tail())
    assert next(numbers) < 12
