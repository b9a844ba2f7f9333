import asyncio
import multiprocessing
import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from multiprocessing.pool import ThreadPool

import pytest

from replaybox import Sandbox, SandboxError, Suite, Task, tool
from replaybox._isolation.spawning import child_environment

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

CHILD = """
import sys, replaybox
try:
    replaybox.tool(lambda: 1, name="probe")()
except replaybox.SandboxError:
    sys.exit(7)
"""
# Children import their jobs by name, and this module would bring pytest along.
JOB = (exec, CHILD.replace("sys.exit(7)", "raise LookupError"), {})


@tool(read_only=True)
def source():
    return os.environ.get("ANSWER", "live")


def attempt(*_):
    try:
        return source()
    except SandboxError:
        return "refused"


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture
def replay(tmp_path, monkeypatch):
    def open_sandbox(answer="recorded"):
        cassette = tmp_path / f"{answer}.jsonl"
        with monkeypatch.context() as patch, Sandbox(cassette, mode="record", clock="2020-01-01T12:00Z"):
            patch.setenv("ANSWER", answer)
            source()
        return Sandbox(cassette, mode="replay", allow="python")

    return open_sandbox


@pytest.mark.parametrize("make_pool", [ThreadPoolExecutor, ThreadPool])
def test_a_reused_worker_serves_whoever_submits_the_job(replay, make_pool):
    with replay("first"):
        pool = make_pool(1)
        assert list(pool.map(attempt, "ab")) == ["first"] * 2
    with pool:
        with replay("second"):
            assert list(pool.map(lambda _: (attempt(), date.today().year), "a")) == [("second", 2020)]
        assert list(pool.map(attempt, "a")) == ["live"]


def test_run_in_executor_hands_the_trial_on(replay):
    async def main():
        async with replay():
            return await asyncio.get_running_loop().run_in_executor(None, attempt)

    assert asyncio.run(main()) == "recorded"


def test_a_bare_thread_never_runs_a_tool_even_after_the_trial(replay):
    over = threading.Event()
    results = []
    with suppress(SandboxError), replay():
        late = threading.Thread(target=lambda: over.wait() and results.extend([attempt(), in_thread(attempt)]))
        late.start()
        results.append(in_thread(attempt))
    over.set()
    late.join()

    assert results == ["refused"] * 3
    assert in_thread(attempt) == "live"


def started_by(method):
    def start():
        process = multiprocessing.get_context(method).Process(target=JOB[0], args=(CHILD, {}))
        process.start()
        process.join()
        return process.exitcode

    return start


COMMAND = [sys.executable, "-c", CHILD]
WAYS_TO_START = {
    "thread": lambda: 7 if in_thread(attempt) == "refused" else 0,
    "subprocess": lambda: subprocess.call(COMMAND),
    "own-environment": lambda: subprocess.call(COMMAND, env={"PATH": os.defpath}),
    "shell": lambda: os.waitstatus_to_exitcode(os.system(shlex.join(COMMAND))),
    **{method: started_by(method) for method in multiprocessing.get_all_start_methods()},
}


@pytest.mark.parametrize("start", WAYS_TO_START.values(), ids=WAYS_TO_START)
def test_what_a_trial_starts_is_refused_tools_and_what_the_backend_starts_is_not(tmp_path, start):
    seen = {}
    with suppress(SandboxError), Sandbox(tmp_path / "c.jsonl", mode="record"):
        seen["trial"] = start()
    with Sandbox(tmp_path / "c.jsonl", mode="record"):
        seen["backend"] = tool(lambda: start(), name="start_worker")()
    seen["afterwards"] = start()

    assert seen == {"trial": 7, "backend": 0, "afterwards": 0}


def test_a_process_pool_older_than_the_sandbox_is_guarded_only_for_the_trials_jobs(replay):
    with ProcessPoolExecutor(1) as executor, multiprocessing.Pool(1) as pool:
        executor.submit(*JOB).result()
        with replay():
            with pytest.raises(LookupError):
                executor.submit(*JOB).result()
            with pytest.raises(LookupError):
                pool.apply(JOB[0], JOB[1:])
        assert executor.submit(*JOB).result() is None
        assert pool.starmap(JOB[0], [JOB[1:]]) == [None]


def test_our_own_workers_are_not_guarded(replay, tmp_path):
    with replay():
        assert subprocess.call(COMMAND, env=child_environment(os.environ), cwd=tmp_path) == 0


@pytest.mark.parametrize("way", ["thread", "subprocess"])
def test_what_a_grader_starts_is_refused_tools(tmp_path, way):
    seen = []
    task = Task("t", "", [lambda outcome: not seen.append(WAYS_TO_START[way]())])
    Suite("s", lambda trial: "", [task], cassettes=tmp_path).run(mode="live", trials=1, out=tmp_path / "run")
    assert seen == [7]
