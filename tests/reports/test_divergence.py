import re

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_model import ScriptedModel
from support.reported_runs import BAD, GOOD, UNRECORDED, Planner, add, command, search

from replaybox import Suite, Task, tool

pytestmark = pytest.mark.usefixtures("project")


def differences(scripts, mode="record", planner=None, **options):
    (planner or Planner()).run({"t": scripts}, mode, **options)
    section = command("show", "last", "t").partition("Where failures part from passes:\n")[2]
    return [line.strip() for line in section.partition("\n\n")[0].splitlines()]


def test_the_argument_that_differs_is_named_with_counts():
    assert differences([BAD] * 3 + [GOOD] * 5) == ["3 of 3 failures called add_task with due=None; 0 of 5 passes did"]


def test_the_summary_of_a_run_names_it_too():
    Planner().run({"t": [BAD] * 3 + [GOOD] * 5})

    assert "t  3 of 3 failures called add_task with due=None; 0 of 5 passes did" in command("show", "last")


@pytest.mark.parametrize(("tasks", "trials", "named"), [(25, 2, 20), (3, 200, 2)])
def test_eval_names_a_few_and_points_to_show_for_the_rest(project, tasks, trials, named):
    project.write(
        "suite.py",
        f"""
        from replaybox import Suite, Task

        tasks = [Task(f"t{{n}}", "", [lambda outcome: outcome.output], state={{}}) for n in range({tasks})]
        suite = Suite("many", lambda trial: trial.index > 0, tasks)
        """,
    )

    printed = project.sandbox("eval", "suite.py", "-n", trials, code=1).stdout

    assert printed.count("1 of 1 failure answered False") == named
    assert re.search(f"and {tasks - named} more flaky tasks?: sandbox show last", printed)
    assert command("show", "last").count("1 of 1 failure answered False") == tasks


def test_a_pass_that_did_the_same_is_counted():
    found = differences([BAD] * 3 + [GOOD] * 4 + [[*BAD[:-1], "ok"]])

    assert found == ["3 of 3 failures called add_task with due=None; 1 of 5 passes did"]


def test_unresolved_trials_are_on_neither_side():
    planner = Planner()
    planner.run({"t": [BAD, GOOD]})

    found = differences([BAD, BAD, GOOD, GOOD, UNRECORDED], "replay", planner)

    assert found == ["2 of 2 failures called add_task with due=None; 0 of 2 passes did"]


@pytest.mark.parametrize("mode", ["record", "live"])
@pytest.mark.parametrize(("failures", "passes"), [(1, 1), (1, 7), (7, 1), (3, 5)])
def test_free_wording_does_not_drown_the_real_difference(failures, passes, mode):
    def script(number, due, answer):
        chatter = ("notify", {"text": f"I am on it, attempt {number}"})
        return [chatter, add("eggs", note=f"n{number}"), add(due=due, note=f"m{number}"), answer]

    scripts = [script(n, "monday", "bad") for n in range(failures)] + [
        script(n + 9, "friday", "ok") for n in range(passes)
    ]

    assert "add_task with due=" in differences(scripts, mode)[0]


def test_an_argument_that_varies_among_passes_too_is_passed_over():
    scripts = [[search(f"q{n}"), *(BAD if n == 0 else GOOD)[1:]] for n in range(8)]

    assert differences(scripts) == ["1 of 1 failure called add_task with due=None; 0 of 7 passes did"]


def test_reads_in_another_order_are_no_difference():
    scripts = [[search("a"), search("b"), add(), "bad"]] * 2 + [[search("b"), search("a"), add(due="friday"), "ok"]] * 2

    assert differences(scripts) == ["2 of 2 failures called add_task with due=None; 0 of 2 passes did"]


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ([search()], "0 of 2 failures called add_task; 3 of 3 passes did"),
        ([*GOOD[:2], GOOD[1]], "2 of 2 failures called add_task at least twice; 0 of 3 passes did"),
        ([GOOD[1], GOOD[0]], "2 of 2 failures called add_task before search; 0 of 3 passes did"),
        ([search(), add(due={"day": [1, 2]})], "2 of 2 failures called add_task with due.day[0]=1; 0 of 3 passes did"),
        (
            [search(), add(due="friday", note="x")],
            "2 of 2 failures called add_task with note='x'; 0 of 3 passes did",
        ),
        (GOOD[:2], "2 of 2 failures answered 'bad'; 0 of 3 passes did"),
    ],
)
def test_each_sort_of_difference_is_found(failing, said):
    assert differences([[*failing, "bad"]] * 2 + [GOOD] * 3) == [said]


def test_a_first_difference_in_a_read_is_followed_by_the_first_in_a_write():
    assert differences([[add(), "bad"]] * 2 + [GOOD] * 2) == [
        "2 of 2 failures called add_task with due=None; 0 of 2 passes did"
    ]
    assert differences([[search("x"), add(), "bad"]] * 2 + [GOOD] * 2) == [
        "2 of 2 failures called search with query='x'; 0 of 2 passes did",
        "2 of 2 failures called add_task with due=None; 0 of 2 passes did",
    ]


def test_failures_that_each_went_their_own_way_are_told_by_what_the_passes_did():
    scripts = [[search(), add(due=day), "bad"] for day in ("mon", "tue")] + [GOOD] * 2

    assert differences(scripts) == [
        "0 of 2 failures called add_task with due='friday'; 2 of 2 passes did (failures used 'mon', 'tue')"
    ]


def test_a_second_way_of_failing_gets_its_own_line():
    assert differences([BAD, BAD, [*GOOD[:2], GOOD[1], "bad"], GOOD, GOOD]) == [
        "2 of 3 failures called add_task with due=None; 0 of 2 passes did",
        "1 of 3 failures called add_task at least twice; 0 of 2 passes did",
    ]


def test_equal_numbers_are_no_difference():
    scripts = [[add(due=42.0), f"one more answer {n} bad"] for n in range(2)]
    scripts += [[add(due=42), f"one more answer {n}"] for n in range(2)]

    assert differences(scripts) == [
        "the 2 failures made the same calls as the 2 passes, so look at the answers and the graders"
    ]


def test_in_a_live_run_an_answer_can_be_the_difference():
    planner, turns = Planner(), iter(range(4))

    def pay():
        turn = next(turns)
        return {"id": turn, "status": "paid" if turn else "declined"}

    planner.tools["pay"] = tool(pay)

    found = differences([[("pay", {}), "bad"]] + [[("pay", {}), "ok"]] * 3, "live", planner)

    assert found == ["1 of 1 failure got status='declined' from pay; 0 of 3 passes did"]


def test_a_task_that_is_not_flaky_has_no_such_section():
    assert differences([BAD, [add("eggs"), "bad"]]) == []


DUES = st.lists(st.lists(st.sampled_from(["a", "b", "c"]), max_size=3), min_size=1, max_size=4)
CLAIM = re.compile(
    r"(\d) of (\d) failures? called add_task(?: with due='(.)'| at least (twice|3 times))?; (\d) of (\d) "
)


@settings(max_examples=40)
@given(DUES, DUES)
def test_every_count_is_true(failures, passes):
    sides = ((failures, "bad"), (passes, "ok"))
    scripts = [[*(add(due=due) for due in dues), answer] for side, answer in sides for dues in side]

    found = differences(scripts, "live")

    assert found
    for failed, of_failed, due, times, passed, of_passed in CLAIM.findall("\n".join(found)):
        least = {"": 1, "twice": 2, "3 times": 3}[times]
        counted = [sum(due in dues if due else len(dues) >= least for dues in side) for side, _ in sides]
        assert [int(failed), int(passed), int(of_failed), int(of_passed)] == [*counted, len(failures), len(passes)]


def test_a_request_that_no_endpoint_names_is_told_by_its_path():
    def agent(trial):
        httpx.post(f"{server.url}/refunds", json={"amount": 420 if trial.index < 2 else 42})
        return trial.index >= 2

    with ScriptedModel(lambda chat: "") as server:
        server._answer = lambda path, request: (200, "application/json", "{}")
        Suite("s", agent, [Task("t", "", lambda outcome: outcome.output)]).run("live", trials=4)

    assert "2 of 2 failures called POST 127.0.0.1/refunds with json.amount=420" in command("show", "last", "t")
