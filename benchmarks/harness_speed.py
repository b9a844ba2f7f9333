"""Whole processes: `sandbox eval` beside pydantic-evals and Inspect, concurrency and memory."""

import json
import sys
from functools import partial
from pathlib import Path

from workloads import SANDBOX, SHAPES, Row, answer, process, process_seconds

HARNESSES = Path(__file__).with_name("harnesses")
TASKS, TRIALS, CALLS = 200, 8, 5
JOBS, TURN = 256, 0.2


def write_answers(shape, tasks):
    answers = {f"{task}-{call}": answer(shape) for task in range(tasks) for call in range(CALLS)}
    Path("answers.json").write_text(json.dumps(answers))


def sandbox(verb, suite, *flags):
    return SANDBOX, verb, f"{HARNESSES / 'with_replaybox.py'}:{suite}", "--cassettes", "cassettes", *flags


def beside(peer, script, target, rounds):
    for shape in SHAPES:
        write_answers(shape, TASKS)
        process(*sandbox("record", "instant", "--fresh"))
        commands = sandbox("eval", "instant", "-n", TRIALS), (sys.executable, HARNESSES / script)
        ours, theirs = process_seconds(*commands, rounds=rounds)
        yield Row(f"`sandbox eval` of {TASKS} tasks by {TRIALS} trials, {shape}", ours, peer, theirs, target)


evaluation = partial(beside, "pydantic-evals", "with_pydantic_evals.py", 3, rounds=3)
beside_inspect = partial(beside, "Inspect", "with_inspect.py", None, rounds=1)


def slow_model():
    write_answers("nested", 128)
    for suite in ("slow_sync", "slow_async"):
        process(*sandbox("record", suite, "-j", JOBS), TURN=0)
        process(*sandbox("eval", suite, "-n", TRIALS, "-j", JOBS), TURN=TURN)
        ideal = 128 * TRIALS / JOBS * (CALLS + 1) * TURN
        wall = float(Path("wall").read_text())
        yield Row(f"Wall time of 1,024 trials at -j {JOBS}, {suite.removeprefix('slow_')}", wall, "Ideal", ideal)


def memory():
    write_answers("nested", TASKS)
    process(*sandbox("record", "instant"))
    few, many = (process(*sandbox("eval", "instant", "-n", n))[1] for n in (50, 500))
    yield Row("Peak memory for 100,000 trials", many, "10,000", few, unit="MB")
