import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from itertools import pairwise

import pytest
from scripted_model import ScriptedModel
from support.spread_suites import ASKING, SEEDED, SHOP, is_alive, scores, trials, wait_until

from replaybox import SandboxError, Suite, Task

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture(autouse=True)
def scratch(project, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(project.root))


def local_suite(project, agent, grader="lambda outcome: True", options=""):
    suite = f'suite = Suite("s", agent, [Task("t", "Go.", [{grader}], state={{}})], {options})'
    project.write("suite.py", SHOP, ASKING, agent, suite)


def verdicts(folder):
    return [(line["verdict"], line.get("cause")) for line in trials(folder)]


def test_recording_through_workers_is_true_and_results_do_not_depend_on_where_trials_run(project):
    project.write("suite.py", SHOP, SEEDED)
    project.sandbox("record", "suite.py", "-n", 8, "--workers", 3, "--fresh", code=0)
    cassettes = "".join(path.read_text() for path in project.root.glob("cassettes/bank/*"))
    assert not any(note in cassettes for note in ('"started"', '"recording"', '"finished"'))

    for name, options in {"one": ("-j", 1), "many": ("-j", 16), "workers": ("--workers", 2)}.items():
        project.sandbox("eval", "suite.py", "--out", name, *options, code=1)

    expected = trials(project.root / "one")
    assert all(line["output"] == sum(call["args"].get("amount", 0) for call in line["transcript"]) for line in expected)
    assert len(expected) == 40 and {line["verdict"] for line in expected} == {"passed", "failed"}
    for name in ("many", "workers"):
        assert trials(project.root / name) == expected
        assert scores(project.root / name) == scores(project.root / "one")


def test_with_no_setup_workers_make_a_write_only_once(project):
    agent = """
        @tool
        def charge():
            with scratch("charges").open("a") as file:
                file.write("x")
        suite = Suite("s", lambda trial: charge(), [Task("t", "Go.", [lambda outcome: True])])
    """
    project.write("suite.py", SHOP, agent)
    project.sandbox("record", "suite.py", "-n", 6, "--workers", 3, code=0)
    assert (project.root / "charges").read_text() == "x"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_worker_plays_one_trial_at_a_time_on_its_main_thread_and_may_print(project, kind):
    agent = f"""
        {kind} agent(trial):
            print("hello")
            os.write(1, b"raw")
            return os.getppid(), threading.current_thread() is threading.main_thread()
    """
    local_suite(project, agent, "lambda outcome: outcome.output[1]")
    assert project.sandbox("eval", "suite.py", "--workers", 2, code=0).stderr.count("hello") == 8


@pytest.mark.parametrize("hang", ["time.sleep(600)", "re.match('(a+)+$', 'a' * 99 + 'b')"])
def test_a_hung_trial_is_killed_with_its_children_and_fails_as_a_timeout(project, hang):
    agent = f"""
        def agent(trial):
            if trial.index == 0:
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
                scratch("pids").write_text(f"{{os.getpid()}} {{child.pid}}")
                {hang}
    """
    local_suite(project, agent, options="timeout=1, allow='python'")
    project.sandbox("eval", "suite.py", "-n", 3, "--workers", 1, "--out", "run", code=1)
    assert verdicts(project.root / "run") == [("failed", "timeout"), ("passed", None), ("passed", None)]
    wait_until(lambda: not any(map(is_alive, (project.root / "pids").read_text().split())), 5)


def test_an_agent_that_crashes_its_process_fails_and_gets_no_second_chance(project):
    local_suite(project, "def agent(trial):\n    if first_time('crash'): os._exit(0)")
    project.sandbox("eval", "suite.py", "-n", 3, "--workers", 1, "--out", "run", code=1)
    assert verdicts(project.root / "run") == [("failed", "agent-error"), ("passed", None), ("passed", None)]


def test_a_grader_that_crashes_its_process_leaves_the_trial_unresolved(project):
    local_suite(project, "def agent(trial): pass", "lambda outcome: os._exit(3)")
    project.sandbox("eval", "suite.py", "-n", 1, "--workers", 1, "--out", "run", code=3)
    assert verdicts(project.root / "run") == [("unresolved", "grader-error")]


@posix_only
def test_a_trial_whose_worker_is_killed_continues_from_the_answers_that_the_model_gave(project):
    agent = """
        def agent(trial):
            answer = ask("first")
            if first_time("kill"):
                time.sleep(1.5)
                os.kill(os.getpid(), signal.SIGKILL)
            return answer, ask("second")
    """
    local_suite(project, agent, "lambda outcome: outcome.output[0] == 'right'")
    answers = iter(["wrong"])
    with ScriptedModel(lambda chat: next(answers, "right")) as model:
        project.write("model", model.openai_url)
        project.sandbox("eval", "suite.py", "-n", 2, "--workers", 1, "--out", "run", code=1)
    assert verdicts(project.root / "run") == [("failed", "grader"), ("passed", None)]
    assert len(model.requests) == 4


@posix_only
def test_a_trial_that_is_killed_every_time_is_unresolved_and_the_rest_run(project):
    local_suite(project, "def agent(trial):\n    if trial.index == 0: os.kill(os.getpid(), signal.SIGKILL)")
    project.sandbox("eval", "suite.py", "-n", 2, "--workers", 1, "--out", "run", code=3)
    assert verdicts(project.root / "run") == [("unresolved", "outage"), ("passed", None)]


@posix_only
def test_a_killed_live_trial_does_not_repeat_its_writes_without_setup(project):
    project.write("balance", "0")
    local_suite(project, "def agent(trial):\n    deposit(1)\n    os.kill(os.getpid(), signal.SIGKILL)")
    project.sandbox("eval", "suite.py", "--live", "-n", 1, "--workers", 1, code=3)
    assert (project.root / "balance").read_text() == "1"


@posix_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_no_worker_outlives_an_interrupted_run_and_it_can_be_resumed(project, ending):
    agent = """
        def agent(trial):
            if trial.index == 1 and first_time("hang"):
                scratch("hang").write_text(str(os.getpid()))
                time.sleep(600)
    """
    local_suite(project, agent)
    hang = project.root / "hang"
    with project.start("eval", "suite.py", "-n", 3, "--workers", 1, "--out", "run") as process:
        pid = wait_until(lambda: hang.exists() and hang.read_text())
        process.send_signal(getattr(signal, ending))
        process.communicate(timeout=30)
    wait_until(lambda: not is_alive(pid), 5)
    assert verdicts(project.root / "run") == [("passed", None)]
    project.sandbox("eval", "suite.py", "--resume", "run", "--workers", 1, code=0)


def test_the_limit_on_requests_is_shared_by_the_workers(project):
    local_suite(project, "def agent(trial): return ask('hi')")
    arrivals = []
    with ScriptedModel(lambda chat: arrivals.append(time.monotonic()) or "ok") as model:
        project.write("model", model.openai_url)
        project.sandbox("eval", "suite.py", "-n", 12, "--workers", 3, "--requests-per-minute", 240, code=0)
    assert arrivals[-1] - arrivals[0] > 11 * 0.25 - 0.5
    assert sorted(later - earlier for earlier, later in pairwise(arrivals))[5] > 0.15


def test_a_mistake_in_the_suite_ends_the_run_from_a_worker(project):
    agent = "@tool(read_only=True)\ndef odd(): return threading.Lock()\ndef agent(trial): odd()"
    local_suite(project, agent)
    assert "cannot be stored" in project.sandbox("record", "suite.py", "--workers", 2, code=2).stderr


@pytest.mark.parametrize(("guard", "expected"), [('__name__ == "__main__"', "passed 3"), ("True", "__main__")])
def test_suite_run_takes_workers_from_a_script_that_guards_its_run(project, guard, expected):
    local_suite(project, "def agent(trial): pass")
    with (project.root / "suite.py").open("a") as file:
        file.write(f"\nif {guard}:\n    print('passed', suite.run(trials=3, workers=1).passed)\n")
    ran = subprocess.run([sys.executable, "suite.py"], capture_output=True, text=True, timeout=60)
    assert expected in json.dumps(ran.stdout or ran.stderr.splitlines()[-1])


def test_a_suite_that_workers_could_not_import_is_refused_before_a_run_is_made(project):
    suite = Suite("s", lambda trial: None, [Task("t", "Go.", [lambda outcome: True], state={})])
    with pytest.raises(SandboxError, match="top level"):
        suite.run(workers=2)
    assert not (project.root / ".sandbox").exists()


@pytest.mark.parametrize("spread", [(), ("--workers", 1)])
def test_a_suite_may_come_from_a_lazy_import(project, spread):
    project.write(
        "evals.py",
        """
        from replaybox import Suite, Task

        suite = Suite("s", str, [Task("t", "", lambda outcome: True)])
        """,
    )
    project.write("suite.py", "lazy from evals import suite")
    assert "1/1" in project.sandbox("eval", ".", "--live", "-n", 1, *spread, code=0).stdout


@posix_only
def test_the_standard_library_is_not_the_users_code_when_it_is_reached_through_a_link(project):
    (project.root / "linked").symlink_to(sysconfig.get_path("stdlib"))
    agent = """
        import sys
        sys.path.insert(0, str(scratch("linked")))
        sys.modules.pop("platform", None)
        import platform
        def agent(trial):
            return platform.processor()  # This runs `uname`, and OpenAI's client calls it.
    """
    local_suite(project, agent)
    project.sandbox("eval", "suite.py", "-n", 1, "--workers", 2, code=0)
