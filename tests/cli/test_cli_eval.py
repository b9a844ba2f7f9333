"""`sandbox record` and `sandbox eval`, as real processes."""

import json
import os
import signal
import sys
import time

import pytest

TOOLS = """
    import os, time
    from pathlib import Path
    from replaybox import Suite, Task, graders, tool

    orders = {}

    def log(line):
        with open(Path(__file__).with_name("live.log"), "a") as file:
            print(line, file=file)

    def reset(task):
        orders.update(A100="paid")

    @tool
    def get_user(name):
        return {"name": name}

    @tool
    def refund(order_id, amount):
        log("refund")
        if amount > 1000:
            raise ValueError("too much")
        orders[order_id] = "refunded"

    @tool
    def send_email(body):
        return "sent"

    def refunded(outcome):
        return outcome["A100"] == "refunded", f"A100 is {outcome['A100']}"
"""
SUITE = """
    suite = Suite("shop", agent, [
        Task("broken-order", "It arrived broken.", refunded, kind="critical", tags=["core"]),
        Task("gift-card", "Pay by gift card.", lambda outcome: (False, "wrong method"), kind="capability"),
    ], setup=reset, snapshot=lambda task: orders)
"""
STEADY = """
    def agent(trial):
        if trial.index != int(os.environ.get("SKIP", -1)):
            refund("A100", int(os.environ.get("AMOUNT", 42)) if trial.index == 3 else 42)
"""


@pytest.fixture
def recorded(project):
    project.write("suite.py", TOOLS, STEADY, SUITE)
    project.sandbox("record", "suite.py", code=0)
    (project.root / "live.log").unlink()
    return project


def scores(project, *arguments, **options):
    output = project.sandbox("eval", *arguments, "--json", "out.json", **options).stdout
    return json.loads((project.root / "out.json").read_text()), output


def test_record_says_what_was_new_what_it_took_for_writes_and_which_errors_it_stored(project):
    project.write("suite.py", TOOLS, STEADY, SUITE)
    output = project.sandbox("record", ".", "-n", 4, env={"AMOUNT": "5000"}, code=0).stdout
    assert "Calls: 4 new, 4 reused." in output
    assert "Taken for writes: refund." in output
    assert "refund raised ValueError('too much') (2)" in output
    assert (project.root / "cassettes/shop/broken-order.jsonl").exists()


def test_a_failed_trial_fails_the_gate_and_is_printed_in_full(recorded):
    result, output = scores(recorded, "suite:suite", "--replay", env={"SKIP": "5"}, code=1)
    assert (result["suite"], result["mode"], result["k"], result["gate"]) == ("shop", "replay", 8, "failed")
    task = result["tasks"][0]
    assert [task[key] for key in ("id", "kind", "shape", "n", "passed", "failed", "unresolved")] == [
        *("broken-order", "critical", "flaky", 8, 7, 1, 0)
    ]
    assert (task["pass_at_k"], task["pass_hat_k"]) == ({"low": 1, "high": 1}, {"low": 0, "high": 0})
    assert "broken-order critical 7/8 1.00 0.00 flaky A100 is paid (1)" in " ".join(output.split())
    assert "broken-order, trial 5: failed" in output
    assert "sandbox repro last broken-order 5" in output
    assert not (recorded.root / "live.log").exists()


def test_capability_tasks_never_gate_and_min_pass_k_replaces_the_gate(recorded):
    recorded.sandbox("eval", "suite.py", code=0)
    recorded.sandbox("eval", "suite.py", "-k", 2, "--min-pass-k", 0.75, env={"SKIP": "5"}, code=0)
    recorded.sandbox("eval", "suite.py", "-k", 2, "--min-pass-k", 0.76, env={"SKIP": "5"}, code=1)


def test_a_miss_is_explained_and_resume_finishes_only_that_trial(recorded):
    result, output = scores(recorded, "suite.py", "--tag", "core", env={"AMOUNT": "420"}, code=3)
    assert result["pass_hat_k"] == {"low": 0, "high": 1}
    assert "broken-order, trial 3: no recording of refund(order_id='A100', amount=420)" in output
    assert "Nearest, in cassettes/shop/broken-order.jsonl line 4:\n    amount  recorded 42, called with 420" in output
    assert "  sandbox eval suite.py --resume last --record" in output

    # An agent that now does something else would be a second roll of the dice.
    result, output = scores(recorded, "suite.py", "--resume", "last", "--record", code=3)
    assert "did not retrace" in output

    result, _ = scores(recorded, "suite.py", "--resume", "last", "--record", env={"AMOUNT": "420"}, code=0)
    assert (result["passed"], (recorded.root / "live.log").read_text()) == (8, "refund\n")


def test_the_command_that_finishes_a_run_also_rewrites_its_json(recorded):
    strays = {"AMOUNT": "420"}
    output = recorded.sandbox("eval", "suite.py", "--tag", "core", "--json", "base.json", env=strays, code=3).stdout
    [offered] = [line.split()[1:] for line in output.splitlines() if "--resume" in line]

    recorded.sandbox(*offered, env=strays, code=0)

    assert json.loads((recorded.root / "base.json").read_text())["unresolved"] == 0


def test_misses_are_grouped_under_the_edit_that_would_resolve_them(project):
    agent = """
        def agent(trial):
            if trial.index < 6:
                get_user("a"), get_user("b"), send_email(f"wording {trial.index}")
            else:
                get_user("b"), get_user("a")
    """
    project.write("suite.py", TOOLS, agent, SUITE)
    project.sandbox("record", "suite.py", code=0)
    output = project.sandbox("eval", "suite.py", "--kind", "critical").stdout
    assert '5 trials: send_email differs only in `body`; add ignore=["body"]' in output
    assert "2 trials: get_user was recorded in another order; is it read_only?" in output
    assert output.index("add ignore=") < output.index("--resume last --record")


def test_repro_runs_a_trial_again_and_can_stop_in_the_debugger(recorded):
    recorded.sandbox("eval", "suite.py", env={"SKIP": "5"}, code=1)
    again = recorded.sandbox(
        "repro", "last", "broken-order", 5, "--pdb", env={"SKIP": "5"}, input="p outcome\nc\n", code=1
    )
    assert "Reproduced" in again.stdout
    assert "Outcome({'A100': 'paid'})" in again.stdout
    assert "it went on to call refund" in recorded.sandbox("repro", "last", "broken-order", 5).stdout


def test_fresh_keeps_the_old_cassette_when_the_agent_crashes(recorded):
    cassette = recorded.root / "cassettes/shop/broken-order.jsonl"
    before = cassette.read_bytes()
    assert (
        "old cassette stays" in recorded.sandbox("record", ".", "--fresh", env={"SKIP": "not a number"}, code=3).stdout
    )
    assert cassette.read_bytes() == before
    recorded.sandbox("record", ".", "--fresh", code=0)
    assert cassette.read_bytes() != before
    recorded.sandbox("eval", ".", code=0)


def test_out_never_overwrites_a_run(recorded):
    for trials in (2, 3):
        recorded.sandbox("eval", ".", "-n", trials, "--out", "run", code=0)
    stored = sorted(len(path.read_text().splitlines()) for path in recorded.root.glob("run/**/trials.jsonl"))
    assert stored == [4, 6]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", ["missing.py"], "There is no suite at missing.py"),
        ("x = 1", ["bad.py"], "bad.py defines no Suite"),
        (
            "from suite import *\nTask('../up', '', refunded)",
            ["bad.py"],
            "bad.py line 2: Task '../up': `id`: '../up' looks",
        ),
        ("from suite import *\nTask('t', '', [])", ["bad.py"], "bad.py line 2: Task 't': `graders`: a task with no"),
        (
            "from suite import *\nSuite('s', agent, suite.tasks * 2)",
            ["bad.py"],
            "bad.py line 2: Suite 's': the task id",
        ),
        ("", ["nowhere:suite"], "No module named 'nowhere'"),
        ("", ["suite.py", "-n", 4, "-k", 5], "k=5 is more than the n=4"),
        ("", ["suite.py", "--task", "broken"], "no task 'broken'. Did you mean 'broken-order'"),
        ("", ["suite.py", "--cassettes", "empty"], "no cassette at empty/shop/broken-order.jsonl"),
        ("", ["suite.py", "--replay", "--fresh"], "--fresh records"),
        ("", ["suite.py", "--fresh"], "--fresh records"),
        ("", ["suite.py", "--resume", "nowhere"], "There is no run at nowhere"),
        ("", ["suite.py", "--out", "bad.py/run"], "Cannot write the run to bad.py/run"),
    ],
)
def test_bad_input_is_one_message_and_exit_code_2(project, text, arguments, message):
    project.write("suite.py", TOOLS, STEADY, SUITE), project.write("bad.py", text)
    if "--out" in arguments:
        project.sandbox("record", ".", code=0)
    errors = project.sandbox("eval", *arguments, code=2).stderr
    assert message in errors
    assert "Traceback" not in errors


def test_a_traceback_shows_only_the_users_own_code(project):
    project.write("suite.py", "import replaybox\n1 / 0")
    errors = project.sandbox("eval", "suite.py", code=2).stderr
    assert "suite.py line 2: the suite does not import: ZeroDivisionError" in errors
    assert errors.count('File "') == 1


def test_threads_left_behind_do_not_keep_the_command_from_ending(project):
    agent = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def agent(trial):
            ThreadPoolExecutor().submit(time.sleep, 600)
            threading.Thread(target=time.sleep, args=[600], daemon=False).start()
            print("chatter " * 100_000)
            refund("A100", 42)
    """
    project.write("suite.py", TOOLS, agent, SUITE)
    assert "Gate passed" in project.sandbox("eval", "suite.py", "--record", "-n", 2, code=0).stdout


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_prints_the_partial_result_and_resume_runs_only_the_rest(recorded):
    agent = """
        def agent(trial):
            log(f"{trial.task.id} {trial.index}")
            while trial.index == 2 and os.environ.get("HANG"):
                time.sleep(0.05)
            refund("A100", 42)
    """
    recorded.write("suite.py", TOOLS, agent, SUITE)
    log = recorded.root / "live.log"
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    process = recorded.start("eval", ".", "-n", 4, "-j", 1, "--tag", "core", env={"HANG": "1"}, **default_sigint)
    while process.poll() is None and not (log.exists() and "order 2" in log.read_text()):
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, "2/4" in output, "sandbox eval suite.py --resume last" in output) == (130, True, True)

    log.unlink()
    result, _ = scores(recorded, ".", "--resume", "last", "-j", 1, code=0)
    assert (result["passed"], log.read_text().split()[1::2]) == (4, ["2", "3"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(recorded):
    ours, theirs = os.openpty()
    recorded.sandbox("eval", ".", env={"TERM": "xterm"}, stderr=theirs, code=0)
    assert b"16/16" in os.read(ours, 100_000)
    os.close(ours), os.close(theirs)
