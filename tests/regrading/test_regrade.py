import json
import random
import re

import pytest
from scripted_model import ScriptedModel

SUITE = """
    import os
    from replaybox import Suite, Task, graders, tool

    paid = []

    @tool
    def pay(amount):
        open("live", "a").close()
        paid.append(amount)

    def agent(trial):
        open("agent-ran", "a").close()
        if trial.index == 3 and os.environ.get("CRASH"):
            raise RuntimeError("boom")
        pay(10 + trial.index % 2 * int(os.environ.get("STRAY", 1)))
        return "Sorry " + os.environ.get("SHOP_API_KEY", "")

    suite = Suite(
        "shop", agent, [Task("t", "Pay.", [{graders}])],
        setup=lambda task: paid.clear(), snapshot=lambda task: {{"paid": paid}},
    )
"""


@pytest.fixture
def graded_by(project):
    def write(graders, preamble=""):
        # Python's cache tells versions of a file apart only by size and second.
        return project.write("suite.py", preamble, SUITE.format(graders=graders), "#" * next(sizes))

    sizes = iter(range(1000, 100_000, 1000))
    write("graders.equals('paid', [10])")
    project.sandbox("eval", "suite.py", "--record", "-n", 4, "--out", "first", code=1)
    return write


def regrade(project, run, *options, code, env=None):
    output = project.sandbox("regrade", run, "--json", "new.json", *options, code=code, env=env).stdout
    [task] = json.loads((project.root / "new.json").read_text())["tasks"]
    return (task["passed"], task["failed"], task["unresolved"]), output


def test_todays_graders_make_a_new_run_without_the_agent_or_the_backend(project, graded_by):
    before = (project.root / "first/trials.jsonl").read_bytes()
    for trace in ("agent-ran", "live"):
        (project.root / trace).unlink()
    graded_by("graders.close_to('paid.0', 10, 1)")
    counts, output = regrade(project, "last", code=0)
    assert counts == (4, 0, 0)
    assert "change 2 verdicts" in output
    assert "t, trial 3: failed -> passed" in output
    assert not any((project.root / trace).exists() for trace in ("agent-ran", "live"))
    assert (project.root / "first/trials.jsonl").read_bytes() == before
    assert "Changed graders" in project.sandbox("compare", "first", "last", code=0).stdout

    graded_by("graders.same_state_as([('pay', {'amount': 11})])")
    assert regrade(project, "first", code=1)[0] == (2, 2, 0)


def test_a_miss_or_a_crash_stands_and_a_guard_can_come_and_go(project, graded_by):
    project.sandbox("eval", "suite.py", "-n", 4, "--out", "strayed", env={"STRAY": "5", "CRASH": "1"}, code=1)
    graded_by("lambda outcome: True")
    assert regrade(project, "strayed", code=1)[0] == (2, 1, 1)
    graded_by("graders.never('pay', amount=15)")
    assert regrade(project, "last", code=1)[0] == (2, 2, 0)
    graded_by("lambda outcome: True")
    counts, output = regrade(project, "last", code=1)
    assert counts == (2, 1, 1)
    assert "failed -> unresolved: miss: no recording of pay(amount=15)" in output


def test_a_repaired_grader_decides_what_it_left_unresolved(project, graded_by):
    graded_by("lambda outcome: 1 / 0")
    assert regrade(project, "first", code=3)[0] == (0, 0, 4)
    assert "not known" in regrade(project, "first", "--times", 2, code=3)[1]
    graded_by("lambda outcome: True")
    assert regrade(project, "last", code=0)[0] == (4, 0, 0)


def test_a_grader_sees_a_secret_again_but_the_new_run_does_not_hold_it(project, graded_by):
    env = {"SHOP_API_KEY": "zq81-Lk29-77fa-Hh03"}
    graded_by("lambda outcome: os.environ['SHOP_API_KEY'] not in outcome.output")
    project.sandbox("eval", "suite.py", "-n", 4, env=env, code=1)
    assert regrade(project, "last", "--out", "again", env=env, code=1)[0] == (0, 4, 0)
    assert env["SHOP_API_KEY"] not in (project.root / "again/trials.jsonl").read_text()


def test_steady_graders_pass_the_repeat_check_whatever_they_say_of_the_agent(project, graded_by):
    assert "No grader flipped in 3 gradings" in regrade(project, "first", "--times", 3, code=0)[1]


def test_a_judge_that_errs_on_one_call_in_twenty_is_caught(project, graded_by):
    project.sandbox("eval", "suite.py", "-n", 40, "-k", 8, code=1)
    slips = iter(random.Random(0).sample([True] * 10 + [False] * 190, 200))
    with ScriptedModel(lambda chat: f"<verdict>{'fail' if next(slips) else 'pass'}</verdict>") as server:
        client = f"import openai\nclient = openai.OpenAI(base_url={server.openai_url!r}, api_key='none')"
        graded_by("graders.judge('Polite.', graders.openai_model(client, 'm')), graders.at_most(1, 'pay')", client)
        output = regrade(project, "last", "--times", 5, "-j", 1, code=1)[1]
    assert re.search(r"judge\(Polite\.\) +40 +\d+ +0\.050 +0\.66\n", output)
    assert re.search(r"at_most\(1, pay\) +40 +0 +0\.000 +1\.00\n", output)
    assert re.search(r"t, trial \d+: 4 pass, 1 fail", output)
    assert "cap a perfect agent's pass^8 at 0.66" in output


def test_a_run_that_cannot_be_regraded_says_why(project, graded_by):
    assert "another folder" in project.sandbox("regrade", "first", "--out", "first", code=2).stderr
    assert "Leave out" in project.sandbox("regrade", "first", "--times", 2, "--min-pass-k", 1, code=2).stderr
    project.write("suite.py", SUITE.format(graders="bool").replace('"t"', '"renamed"'))
    assert "no longer has the run's task 't'" in project.sandbox("regrade", "first", code=2).stderr


def test_a_leak_does_not_pass_because_the_run_holds_only_its_placeholder(project, graded_by):
    graded_by("lambda outcome: 'zq81' not in outcome.output")
    project.sandbox("eval", "suite.py", "-n", 2, env={"SHOP_API_KEY": "zq81-Lk29-77fa-Hh03"}, code=1)
    for _ in range(2):
        counts, output = regrade(project, "last", code=3)
        assert counts == (0, 0, 2)
        assert "In 2 trials the graders saw placeholders" in output


def test_a_secret_that_came_from_the_cassette_does_not_hold_up_a_regrade(project):
    suite = """
        from replaybox import Suite, Task, tool

        @tool(read_only=True)
        def log_in():
            return {"password": "correct-horse-9"}

        suite = Suite("s", lambda trial: log_in(), [Task("t", "Go.", [lambda outcome: %s])])
    """
    project.write("suite.py", suite % "False")
    project.sandbox("record", "suite.py", code=0)
    project.write("suite.py", suite % "True")
    assert regrade(project, "last", code=0)[0] == (1, 0, 0)
