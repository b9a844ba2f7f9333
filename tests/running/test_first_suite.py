"""The mistakes of a first suite are answered with what to write instead."""

import sqlite3
from contextlib import closing

import pytest

from replaybox import Sandbox, SandboxError, Suite, Task, graders, tool

TASKS = [Task("t", "", lambda outcome: True)]
charge = tool(lambda: None, name="charge_for_first_suite")


@pytest.mark.parametrize("hook", ["setup", "snapshot"])
def test_a_hook_that_cannot_take_the_task_is_refused_at_once(hook):
    with pytest.raises(SandboxError, match=f"`{hook}` must be a function that takes one argument, the task"):
        Suite("s", lambda trial: None, TASKS, **{hook: lambda: None})


@pytest.mark.parametrize("hook", [lambda task: {}, lambda *given: {}, lambda task=None, other=1: {}])
def test_any_hook_that_can_take_the_task_is_accepted(project, hook):
    assert Suite("s", lambda trial: None, TASKS, setup=hook, snapshot=hook).run("live", trials=1).passed == 1


@pytest.mark.parametrize("setup", [None, lambda task: None])
def test_a_suite_with_no_setup_is_warned_before_its_first_recording(project, setup):
    with pytest.raises(SandboxError, match="`sandbox record SUITE`") as raised:
        Suite("s", lambda trial: charge(), TASKS, setup=setup).run("replay", trials=1)

    assert ("--record-reads" in str(raised.value)) == (setup is None)


def test_a_sandbox_is_not_offered_the_options_of_a_suite(cassette):
    with pytest.raises(SandboxError, match="no cassette") as raised, Sandbox(cassette, mode="replay"):
        charge()

    assert "--record-reads" not in str(raised.value)


@pytest.mark.parametrize(
    ("grader", "is_explained"),
    [
        (graders.equals("loans.10.weeks", 2), True),
        (graders.close_to("loans.10.weeks", 2), True),
        (graders.subset({"weeks": 2}, "loans.10"), True),
        (graders.equals("loans.0.wekes", 2), False),
        (graders.equals("lones.10.weeks", 2), False),
    ],
)
def test_an_id_in_place_of_a_position_is_explained(project, tmp_path, grader, is_explained):
    with closing(sqlite3.connect(seed := tmp_path / "seed.db")) as connection:
        connection.executescript("CREATE TABLE loans (id INTEGER PRIMARY KEY, weeks); INSERT INTO loans VALUES (10, 2)")
    reasons = []

    def grade(outcome):
        reasons.append((verdict := grader(outcome))[1])
        return verdict

    result = Suite("s", lambda trial: None, [Task("t", "", grade, files={"a.db": seed})]).run(trials=1)

    assert result.failed == 1
    assert reasons[0].endswith("found nothing (the rows of loans go by position, from 0)") == is_explained
