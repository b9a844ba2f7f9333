import csv
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from markdown_it import MarkdownIt
from support.reported_runs import BAD, GOOD, HOSTILE_NAME, UNRECORDED, Planner, command, hostile_run, mixed_run

pytestmark = pytest.mark.usefixtures("project")


def written(format, *options, run="last"):
    command("report", run, f"--{format}", "file", *options)
    return Path("file").read_text(encoding="utf-8-sig")


def junit(*options):
    """The suite's element, and the mark on each test case."""
    [suite] = ElementTree.fromstring(written("junit", *options))
    marks = {case.get("name"): next((mark.tag for mark in case), None) for case in suite.iter("testcase")}
    totals = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert totals == [len(marks), *(list(marks.values()).count(tag) for tag in ("failure", "error", "skipped"))]
    return suite, marks


def test_junit_has_a_case_for_each_task_and_says_why_it_failed():
    mixed_run(out=Path("out"))

    suite, marks = junit()

    assert marks == {"steady": None, "wobbly": "failure", "stretch": "skipped", "unsure": "error"}
    failure = suite.find("testcase/failure")
    assert failure.get("message") == "5 of 8 trials passed, 3 failed: it said bad"
    assert "3 of 3 failures called add_task with due=None" in failure.text
    assert failure.text.endswith("sandbox repro out wobbly 1")


def test_junit_is_never_red_for_a_capability_task():
    planner, tasks = Planner(), {id: {"kind": "capability"} for id in "ab"}
    planner.run({"a": [BAD], "b": [GOOD]}, tasks=tasks)
    planner.run({"a": [BAD], "b": [UNRECORDED]}, "replay", tasks=tasks)

    assert junit()[1] == {"a": "skipped", "b": "skipped"}


def test_junit_follows_the_gate_against_a_baseline():
    baseline = Planner().run({"t": [GOOD] * 8}).run
    Planner().run({"t": [GOOD] * 7 + [BAD]})
    assert junit("--baseline", baseline)[1] == {"t": "skipped"}

    Planner().run({"t": [BAD] * 8})
    assert junit("--baseline", baseline)[1] == {"t": "failure"}


def test_junit_is_red_when_the_gate_cannot_decide_though_every_trial_passed():
    baseline = Planner().run({"t": [GOOD]}).run
    Planner().run({"t": [GOOD]})

    assert junit("--baseline", baseline)[1] == {"t": None, "gate": "error"}


def test_trials_that_never_ran_pass_in_no_format():
    Path(Planner().run({"t": [GOOD] * 2}).run, "trials.jsonl").write_text("")

    assert junit()[1] == {"t": "error"}
    assert "| t | regression | 0/2 | 2 | 0.00-1.00 | 0.00-1.00 | unresolved | not run (2) |" in written("markdown")
    assert [row["verdict"] for row in csv.DictReader(written("csv").splitlines())] == ["unresolved"] * 2
    assert re.findall(r'aria-label="trial \d: (\w+)"', written("html")) == ["unresolved"] * 2


def test_markup_and_characters_that_xml_forbids_stay_text_in_junit():
    hostile_run()

    suite, marks = junit()

    assert marks == {HOSTILE_NAME: "failure"}
    assert "<img src=x" in suite.find("testcase/failure").get("message")
    assert r"\x1b[2J\x00\x9b\ufffe ]]> &amp;" in suite.find("testcase/failure").text


def test_markdown_gives_the_verdict_then_the_worst_tasks_first():
    mixed_run(out=Path("out"))

    text = written("markdown")

    assert text.startswith("## planner: gate failed\n\n**Gate failed:** wobbly.")
    assert "| pass@8 | pass^8 |" in text
    assert "20 of 32 trials passed, 11 failed, 1 unresolved" in text
    assert re.findall(r"^\| (\w+) \| \w+ \| \d/8", text, re.MULTILINE) == ["wobbly", "unsure", "stretch", "steady"]
    assert "3 of 3 failures called add_task with due=None; 0 of 5 passes did" in text
    assert "sandbox repro out wobbly 1" in text


def test_markdown_of_a_large_suite_keeps_the_failure_and_counts_what_it_leaves_out():
    Planner().run({f"t{n}": [["bad" if n == 119 else "ok"]] for n in range(120)}, "live")

    text = written("markdown")

    assert "| t119 |" in text and "Not listed: 20 tasks, 20 of them solid." in text


def test_markup_stays_text_in_markdown():
    hostile_run(baseline=Planner().run({HOSTILE_NAME: [GOOD] * 2}, name=HOSTILE_NAME).run)

    source = written("markdown")

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(source)
    inline = [token for block in blocks for token in block.children or ()]
    texts = [token.content for token in inline]
    assert {token.type for token in inline} == {"text", "strong_open", "strong_close"}
    assert sum(token.type == "strong_open" for token in inline) == 1
    assert "html_block" not in {block.type for block in blocks}
    assert HOSTILE_NAME in texts and any("**b** _i_ `c` [l](http://example.com)" in text for text in texts)
    assert not re.search(r"http://|www\.|@all|\x1b", source)
    [fence] = [block for block in blocks if block.type == "fence"]
    assert shlex.split(fence.content)[-2:] == [HOSTILE_NAME, "0"]


def test_no_cell_of_the_csv_can_start_a_formula():
    answers = ["=1+1", " +1", "-1", "@SUM(A1)", "\t=1", "a;=1", 'say "hi",\nthen go']
    Planner().run({"=t": [[answer] for answer in answers]}, "live")
    command("report", "last", "--csv", "trials.csv")

    with Path("trials.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    assert [row["output"] for row in rows] == [f"'{answer}" for answer in answers[:5]] + answers[5:]
    assert {row["task"] for row in rows} == {"'=t"}


def test_report_writes_the_page_into_the_run_by_default():
    mixed_run(out=Path("out"))

    assert command("report", "last") == f"Wrote {Path('out/report.html')}\n"
    assert "Gate failed" in Path("out/report.html").read_text(encoding="utf-8")


def test_counts_alone_are_enough_for_markdown_but_not_for_the_page():
    for name, script in (("old", GOOD), ("new", BAD)):
        run = Planner().run({"t": [script] * 8}).run
        command("report", run, "--json", f"{name}.json")
        shutil.rmtree(run)

    assert "a drop in t (8/8 to 0/8)" in written("markdown", "--baseline", "old.json", run="new.json")
    assert "only counts" in command("report", "new.json", code=2)


def test_two_formats_cannot_share_a_file():
    assert "same file" in command("report", "last", "--json", "a", "--html", "./a", code=2)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_written_to_and_not_replaced():
    Planner().run({"t": [GOOD]})
    os.mkfifo("pipe")

    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        command("report", "last", "--json", "pipe")
        assert json.loads(reader.read())["gate"] == "passed"


def test_the_documented_job_gates_on_a_committed_baseline(project):
    page = (Path(__file__).parents[2] / "docs" / "ci.md").read_text(encoding="utf-8")
    steps = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["jobs"]["evals"]["steps"]
    [gate] = [step["run"] for step in steps if step.get("run", "").startswith("sandbox eval")]
    gate = shlex.split(gate.replace("$GITHUB_STEP_SUMMARY", "summary.md"))[1:]
    command("init", "evals")
    project.sandbox("record", "evals", code=0)
    project.sandbox(*shlex.split(re.search(r"^sandbox (eval .*--json .*)$", page, re.MULTILINE)[1]), code=0)
    shutil.rmtree(".sandbox")

    project.sandbox(*gate, env={"CI": "true"}, code=0)
    suite = Path("evals/suite.py")
    suite.write_text(suite.read_text().replace("2026-03-17", "some other day"))
    project.sandbox(*gate, env={"CI": "true"}, code=1)

    assert "a drop in add-for-tomorrow" in Path("summary.md").read_text()
    assert ElementTree.parse("eval-run/junit.xml").getroot().get("failures") == "1"
    assert "Against the baseline" in Path("eval-run/report.html").read_text(encoding="utf-8")


def test_a_log_behind_standard_output_is_added_to_and_not_replaced(project):
    Planner().run({"t": [GOOD]})
    log = project.write("log", "earlier steps\n")

    with log.open("a") as file:
        project.sandbox("report", "last", "--json", "/dev/stdout", stdout=file, code=0)

    first, _, rest = log.read_text().partition("\n")
    assert (first, json.loads(rest)["gate"]) == ("earlier steps", "passed")


def test_compare_writes_its_verdict_in_every_format():
    Planner().run({"t": [GOOD] * 8}, out="old")
    Planner().run({"t": [BAD] * 8}, out="new")

    command("compare", "old", "new", "--junit", "out.xml", "--markdown", "out.md", "--html", "out.html", code=1)

    assert all("a drop in t (8/8 to 0/8)" in Path(f"out.{ending}").read_text() for ending in ("xml", "md", "html"))
