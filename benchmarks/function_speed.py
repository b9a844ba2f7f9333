"""Function tools: replay and recording beside agenttape and the bare floor, and cost per call as sizes grow."""

import inspect
import json
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

import agenttape
from workloads import LINEAR, SHAPES, Row, answer, cpu_seconds, word

from replaybox import Sandbox, tool


class Calls:
    """`count` distinct calls, one in five of them a write."""

    def __init__(self, shape, count):
        pool = [answer(shape) for _ in range(min(count, 2000))]
        self.ids = [f"{word()}-{number}" for number in range(count)]
        self.answers = answers = {id: pool[number % len(pool)] for number, id in enumerate(self.ids)}
        self.cassette = Path(f"{shape}-{count}.jsonl")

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


def beside_agenttape():
    # agenttape looks for these on every open, at up to 60 ms a time. It is measured at its best, without them.
    sys.modules.update(dict.fromkeys(["httpx", "langgraph", "numpy", "openai", "requests"]))
    replays, recordings, single = [], [], []
    for count, shape in product((100, 1500), SHAPES):
        calls = Calls(shape, count)
        ours, theirs = cpu_seconds(partial(calls.ours, "record", fresh=True), partial(calls.theirs, "record"), rounds=3)
        recordings.append(Row(f"Record {count:,} function calls, {shape}", ours, "agenttape", theirs, 2))
        ours, theirs = cpu_seconds(calls.ours, calls.theirs, rounds=15 if count < 1000 else 5)
        replays.append(Row(f"Open and replay {count:,} function calls, {shape}", ours, "agenttape", theirs, 3))
        if count == 1500:
            pairs = [(calls.calls_alone(), calls.floor()) for _ in range(5)]
            ours, floor = (min(column) / count for column in zip(*pairs, strict=True))
            single.append(Row(f"One replayed call, {shape}", ours, "The standard library", floor))
    return replays + recordings + single


def large_cassettes():
    small, large = Calls("nested", 1000), Calls("nested", 100_000)
    small.ours("record"), large.ours("record")
    few, many = cpu_seconds(small.ours, large.ours, rounds=3)
    yield Row("A call among 100,000, opening included", many / 100_000, "Among 1,000", few / 1000)


def reworded_writes():
    """Writes with an ignored argument that is worded differently in replay: the costliest kind."""

    def per_call(note, count, mode):
        with Sandbox(f"{note.__name__}-{count}.jsonl", mode=mode):
            start = time.process_time()
            for number in range(count):
                note(number % 7, f"{mode} wording {number}")
            return (time.process_time() - start) / count

    def unscoped(id, text):
        return {"id": id, "text": text, "status": "saved"}

    def scoped(id, text):
        return unscoped(id, text)

    for note in (tool(unscoped, ignore="text"), tool(scoped, scope="notes/{id}", ignore="text")):
        per_call(note, 100, "record"), per_call(note, 1000, "record")
        few, many = (min(per_call(note, count, "replay") for _ in range(3)) for count in (100, 1000))
        yield Row(f"Replay a reworded write among 1,000, {note.__name__}", many, "Among 100", few, LINEAR)
