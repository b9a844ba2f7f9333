"""Function tools: replay and recording beside agenttape and the bare floor, and cost per call as sizes grow."""

import inspect
import json
import sys
import tempfile
import time
from pathlib import Path

import agenttape
from workloads import SHAPES, answer, cpu_seconds, word

from replaybox import Sandbox, tool


class Calls:
    """`count` distinct calls, one in five of them a write."""

    def __init__(self, shape, count, folder):
        pool = [answer(shape) for _ in range(min(count, 2000))]
        self.ids = [f"{word()}-{number}" for number in range(count)]
        self.answers = answers = {id: pool[number % len(pool)] for number, id in enumerate(self.ids)}
        self.cassette = Path(folder, f"{shape}-{count}.jsonl")

        def get_order(order_id, detail="full"):
            return answers[order_id]

        def update_order(order_id, detail="full"):
            return answers[order_id]

        self.plain = get_order
        self.our_tools = tool(get_order, read_only=True), tool(update_order)
        self.their_tools = agenttape.tool(get_order), agenttape.tool(update_order)

    def make(self, read, write):
        for number, id in enumerate(self.ids):
            result = (write if number % 5 == 4 else read)(id)
        assert result == self.answers[id]

    def ours(self, mode="replay", **options):
        with Sandbox(self.cassette, mode=mode, **options):
            self.make(*self.our_tools)

    def theirs(self, mode="none"):
        with agenttape.use_cassette(self.cassette.with_suffix(".json"), mode=mode, format="json"):
            self.make(*self.their_tools)

    def calls_alone(self):
        with Sandbox(self.cassette, mode="replay"):
            start = time.process_time()
            self.make(*self.our_tools)
            return time.process_time() - start

    def floor(self):
        """Bind the arguments, look them up and decode the answer, with the standard library. Nothing else."""
        signature = inspect.signature(self.plain)
        stored = {json.dumps({"detail": "full", "order_id": id}): json.dumps(self.answers[id]) for id in self.ids}

        def replay(*args):
            bound = signature.bind(*args)
            bound.apply_defaults()
            return json.loads(stored[json.dumps(bound.arguments, sort_keys=True)])

        start = time.process_time()
        self.make(replay, replay)
        return time.process_time() - start


def beside_agenttape(shape, count, folder):
    calls = Calls(shape, count, folder)
    recording = cpu_seconds(lambda: calls.ours("record", fresh=True), lambda: calls.theirs("record"), rounds=3)
    replay = cpu_seconds(calls.ours, calls.theirs, rounds=15 if count < 1000 else 5)
    yield f"open and replay {count:,} calls, {shape}", replay[0], "agenttape", replay[1]
    if count == 1500:
        yield f"record {count:,} calls, {shape}", recording[0], "agenttape", recording[1]
        pairs = [(calls.calls_alone(), calls.floor()) for _ in range(5)]
        ours, floor = (min(column) / count for column in zip(*pairs, strict=True))
        yield f"one replayed call, {shape}", ours, "bare floor", floor


def as_cassettes_grow(folder):
    small, large = Calls("nested", 1000, folder), Calls("nested", 100_000, folder)
    small.ours("record"), large.ours("record")
    few, many = cpu_seconds(small.ours, large.ours, rounds=3)
    yield "per call of 100,000, opening included", many / 100_000, "of 1,000", few / 1000


def as_writes_pile_up(folder):
    """Scoped writes with an ignored argument that is worded differently in replay: the costliest kind."""
    note = tool(lambda id, text: {"id": id, "text": text}, name="note", scope="notes/{id}", ignore="text")

    def per_call(count, mode):
        with Sandbox(Path(folder, f"writes-{count}.jsonl"), mode=mode):
            start = time.process_time()
            for number in range(count):
                note(number % 7, f"{mode} wording {number}")
            return (time.process_time() - start) / count

    per_call(10, "record"), per_call(1000, "record")
    few, many = (min(per_call(count, "replay") for _ in range(9)) for count in (10, 1000))
    yield "per write of 1,000 in one trial", many, "of 10", few


def measure():
    # agenttape looks for these on every open, at up to 60 ms a time. It is measured at its best, without them.
    sys.modules.update(dict.fromkeys(["httpx", "langgraph", "numpy", "openai", "requests"]))
    with tempfile.TemporaryDirectory() as folder:
        for count in (100, 1500, 10_000):
            for shape in SHAPES:
                yield from beside_agenttape(shape, count, folder)
        yield from as_cassettes_grow(folder)
        yield from as_writes_pile_up(folder)
