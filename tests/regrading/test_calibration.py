import csv
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from replaybox import Suite, Task
from replaybox._cli.group import sandbox

SUITE = """
    from replaybox import Suite, Task

    def low(outcome):
        return outcome.output < {limit}

    suite = Suite("s", lambda trial: trial.index, [Task("t", "Count.", [low], state={{}})])
"""


def command(*arguments, code=0, input=None):
    result = CliRunner().invoke(sandbox, list(map(str, arguments)), input=input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def under_six(outcome):
    return outcome.output < 6, "THE GRADER'S OPINION"


def evaluate(task_id="t", offset=0):
    def agent(trial):
        trial.state["count"] = trial.index
        return trial.index + offset

    task = Task(task_id, "Count [bold]up\x1b[2J.", [under_six, lambda outcome: True], state={})
    Suite("s", agent, [task], cassettes=Path.cwd()).run(trials=10, out="run")


@pytest.fixture
def run(project):
    evaluate()
    return "run"


def figures(project, *options):
    command("calibrate", "last", "--json", "figures.json", *options)
    return json.loads((project.root / "figures.json").read_text())


def sheet(good):
    return "task,trial,verdict\n" + "".join(f"t,{n},{'pass' if n in good else 'fail'}\n" for n in range(10))


def test_agreement_kappa_false_passes_and_false_fails(project, run):
    command("label", run, "--csv", project.write("mine.csv", sheet(good={0, 1, 2, 3, 9})))
    found = figures(project)
    strict, lenient = found["graders"]["under_six"], found["graders"]["<lambda>"]
    assert (strict["agreement"], strict["kappa"]) == (0.7, 0.4)
    assert (strict["false_passes"], strict["false_fails"]) == ([["t", 4], ["t", 5]], [["t", 9]])
    assert (lenient["agreement"], lenient["kappa"], len(lenient["false_passes"])) == (0.5, 0, 5)
    assert found["verdict"] == strict
    assert "False passes of under_six: t trial 4, t trial 5" in command("calibrate", run)


def test_kappa_is_not_claimed_when_every_verdict_is_the_same(project, run):
    found = figures(project, "--labels", project.write("mine.csv", "task,trial,verdict\nt,0,pass\nt,1,pass"))
    assert (found["verdict"]["agreement"], found["verdict"]["kappa"]) == (1, None)


def test_labelling_shows_the_trial_but_no_grade_and_keeps_what_was_given(project, run):
    shown = command("label", run, input="p\nwhat\nFAIL\ns\n")
    assert all(text in shown for text in ("Count [bold]up\\x1b[2J.", "count: (absent) ->", "2 labels saved"))
    assert not any(text in shown for text in ("OPINION", "under_six", "passed", "failed"))
    assert "[8/8]" in command("label", run, input="p\n" * 8)
    assert "has a label" in command("label", run)
    assert figures(project)["verdict"]["labelled_fail"] == 1


def test_a_label_for_one_grader_overrides_the_trials_for_that_grader_alone(project, run):
    command("label", run, "--csv", project.write("mine.csv", sheet(good=range(6))))
    command("label", run, "--grader", "<lambda>", input="p\n" * 10)
    assert {name: each["agreement"] for name, each in figures(project)["graders"].items()} == {
        "under_six": 1,
        "<lambda>": 1,
    }
    assert "Did you mean 'under_six'" in command("label", run, "--grader", "under_sx", code=2)


def test_an_exported_sample_holds_no_formula_and_reads_back(project):
    evaluate("=1+1")
    command("label", "run", "-n", 4, "--export", "sample.csv")
    with (project.root / "sample.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["task"], row["verdict"]) for row in rows] == [("'=1+1", "")] * 4
    with (project.root / "sample.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"verdict": "Pass"} for row in rows[:3])
    assert "3 labels saved" in command("label", "run", "--csv", "sample.csv")
    assert figures(project)["labels"] == 3
    assert "may hold verdicts" in command("label", "run", "--export", "sample.csv", code=2)

    evaluate("=1+1", offset=1)
    assert "no labels yet" in command("calibrate", "run", code=2)
    assert "a trial of another run" in command("label", "run", "--csv", "sample.csv", code=2)


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_labels(project, run):
    clean = project.write("clean.csv", "task,trial,verdict\nt,1,pass\nt,7,fail\nt,8,pass\n")
    messy = project.root / "messy.csv"
    messy.write_text("\ufeffMy labels;;\r\n\r\nVerdict; Task ;TRIAL\r\nTRUE;t;1,0\r\n;;\r\nNo;t;7\r\n;t;2\r\n1;t;8\r\n")
    assert figures(project, "--labels", messy) == figures(project, "--labels", clean)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("t,1,maybe", "line 2: the verdict 'maybe'"),
        ("t,one,pass", "line 2: the trial 'one'"),
        ("t,1.000,pass", "line 2: the trial '1.000'"),
        ("t,10,pass", "line 2: The run has no trial 10"),
        ("tt,1,pass", "line 2: The run has no task 'tt'"),
        ("t,1,pass\nt,1,fail", "line 3: line 2 gives this trial the opposite verdict"),
        ("t,1,", "holds no verdicts"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_saved(project, run, rows, cause):
    assert cause in command("label", run, "--csv", project.write("bad.csv", f"task,trial,verdict\n{rows}"), code=2)
    assert "no labels yet" in command("calibrate", run, code=2)


def test_labels_follow_a_regrade_so_that_a_fix_can_be_measured(project):
    project.write("suite.py", SUITE.format(limit=10))
    project.sandbox("eval", "suite.py", "-n", 10, code=0)
    command("label", "last", "--csv", project.write("mine.csv", sheet(good=range(4))))
    assert figures(project)["verdict"]["agreement"] == 0.4
    project.write("suite.py", SUITE.format(limit=4))
    project.sandbox("regrade", "last", code=1)
    assert figures(project)["verdict"]["kappa"] == 1


def test_a_label_is_added_to_a_file_whose_last_line_break_was_lost(project, run):
    command("label", run, "-n", 1, input="p\n")
    saved = project.root / "run/labels.jsonl"
    saved.write_text(saved.read_text().rstrip())
    assert "2 labels saved" in command("label", run, "-n", 1, input="f\n")
