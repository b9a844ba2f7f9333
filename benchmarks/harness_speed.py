"""Whole processes: `sandbox eval` beside pydantic-evals and Inspect, start-up, concurrency and memory."""

import json
import sys
import tempfile
from pathlib import Path

from workloads import SANDBOX, SHAPES, answer, process, process_seconds

HARNESSES = Path(__file__).with_name("harnesses")
TASKS, TRIALS, CALLS = 200, 8, 5
JOBS, TURN = 256, 0.2


def write_answers(folder, shape, tasks):
    answers = {f"{task}-{call}": answer(shape) for task in range(tasks) for call in range(CALLS)}
    Path(folder, "answers.json").write_text(json.dumps(answers))


def sandbox(verb, suite, *flags):
    return SANDBOX, verb, f"{HARNESSES / 'with_replaybox.py'}:{suite}", "--cassettes", "cassettes", *flags


def beside_peers(shape, folder):
    write_answers(folder, shape, TASKS)
    process(*sandbox("record", "instant"), cwd=folder)
    ours, theirs = process_seconds(
        sandbox("eval", "instant", "-n", TRIALS), (sys.executable, HARNESSES / "with_pydantic_evals.py"), cwd=folder
    )
    name = f"eval {TASKS} tasks by {TRIALS} trials, {shape}"
    yield name, ours, "pydantic-evals", theirs
    yield name, ours, "Inspect", process(sys.executable, HARNESSES / "with_inspect.py", cwd=folder)[0]


def with_a_slow_model(folder):
    write_answers(folder, "nested", 128)
    for suite in ("slow_sync", "slow_async"):
        process(*sandbox("record", suite, "-j", JOBS), cwd=folder, TURN=0)
        process(*sandbox("eval", suite, "-n", TRIALS, "-j", JOBS), cwd=folder, TURN=TURN)
        ideal = 128 * TRIALS / JOBS * (CALLS + 1) * TURN
        wall = float(Path(folder, "wall").read_text())
        yield f"wall time of 1,024 trials at -j {JOBS}, {suite.removeprefix('slow_')}", wall, "ideal", ideal


def memory(folder):
    write_answers(folder, "nested", TASKS)
    process(*sandbox("record", "instant"), cwd=folder)
    few, many = (process(*sandbox("eval", "instant", "-n", n), cwd=folder)[1] for n in (50, 500))
    yield "peak MB for 100,000 trials", many, "for 10,000", few


def measure():
    ours, theirs = process_seconds((SANDBOX, "--help"), (sys.executable, "-c", "import click"), rounds=20)
    yield "sandbox --help", ours, "import click", theirs
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            yield from beside_peers(shape, folder)
    for part in (with_a_slow_model, memory):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(folder)
