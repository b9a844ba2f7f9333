import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.reported_runs import BAD, GOOD, HOSTILE_NAME, Planner, add, command, hostile_run, mixed_run

from replaybox import Sandbox, tool

pytestmark = pytest.mark.usefixtures("project")
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def test_a_run_shows_its_scores_and_gate():
    mixed_run()

    shown = command("show", "last")

    assert re.search(r"wobbly +regression +5/8 +1.00 +0.00 +flaky +it said bad \(3\)", shown)
    assert re.search(r"unsure +regression +7/8 +1.00 +0.00-1.00 +unresolved", shown)
    assert shown.endswith("Gate failed: wobbly. Replay the failure: sandbox repro last wobbly 1\n")


def test_a_task_lists_every_trial_and_a_failure_beside_a_pass():
    mixed_run()

    shown = command("show", "last", "wobbly")

    assert re.findall(r"  trial (\d)  failed", shown) == ["1", "3", "6"]
    assert "wobbly, trial 1: failed" in shown and "wobbly, trial 0: passed" in shown


def test_a_trial_shows_sources_state_changes_grades_and_how_to_replay_it():
    mixed_run()

    assert command("show", "last", "wobbly", 3).splitlines() == [
        "wobbly, trial 3: failed: it said bad",
        "  prompt    Plan my day.",
        "  call      search(query='')",
        "            -> 0  [cassette]",
        "  call      add_task(title='milk', due=None, note='')",
        "            -> 'added milk'  [cassette]",
        "  output    bad",
        "  changed   items.0: (absent) -> {'title': 'milk', 'due': None}",
        "  FAIL      good: it said bad",
        "",
        "Replay it: sandbox repro last wobbly 3",
    ]


def test_a_state_that_was_never_recorded_is_not_called_unchanged():
    mixed_run()

    shown = command("show", "last", "unsure", 7)

    assert "no answer  [miss]" in shown and "state     not known" in shown


def test_trials_that_never_ran_are_unresolved():
    trials = Path(Planner().run({"t": [GOOD] * 3}).run, "trials.jsonl")
    trials.write_bytes(trials.read_bytes().splitlines(keepends=True)[0])

    assert re.findall(r"trial (\d) +unresolved +not run", command("show", "last", "t")) == ["1", "2"]
    assert "Gate unresolved" in command("show", "last")
    assert re.search(r"1/3 +0.000-1.000 .* unresolved", command("runs"))


def test_only_the_views_of_one_trial_and_full_print_long_values_whole():
    Planner().run({"t": [[add("x" * 500), "bad"]]})

    for arguments, whole in [((), False), (("t",), False), (("t", "--full"), True), (("t", 0), True)]:
        assert ("x" * 500 in command("show", "last", *arguments)) is whole


def test_a_verdict_against_a_baseline_stands_even_in_a_copy_of_the_run():
    baseline = Planner().run({"t": [GOOD] * 8})
    run = Planner().run({"t": [GOOD] * 7 + [BAD]}, baseline=baseline.run).run
    shutil.copytree(run, "copy")
    os.utime("copy/result.json", (0, 0))

    assert all("Gate passed: no drop detected" in command("show", name) for name in (run, "copy"))


def test_a_json_file_shows_its_own_counts_when_its_folder_holds_a_later_run():
    Planner().run({"t": [BAD] * 2}, out=Path("out"))
    command("report", "out", "--json", "first.json")
    Planner().run({"t": [GOOD] * 2}, out=Path("out"))

    shown = command("show", "first.json")

    assert "0/2" in shown and "Gate failed" in shown
    for needs_trials in (["show", "first.json", "t"], ["label", "first.json"], ["merge", "first.json"]):
        assert "gone or has changed since" in command(*needs_trials, code=2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nowhere"], "There is no run at nowhere"),
        (["last", "wobly"], "Did you mean 'wobbly'?"),
        (["last", "wobbly", 8], "Its trials are 0 to 7"),
        (["gone.jsonl"], "Cannot read gone.jsonl"),
        (["out/trials.jsonl"], "Pass its folder"),
        (["cassettes/planner/wobbly.jsonl", "wobbly"], "is a cassette"),
    ],
)
def test_a_wrong_argument_is_explained(arguments, said):
    mixed_run(out=Path("out"))

    assert said in command("show", *arguments, code=2)


def test_runs_lists_labels_and_scores_with_the_latest_first():
    assert "no runs yet" in command("runs")
    Planner().run({"t": [GOOD, GOOD]}, label="before")
    Planner().run({"t": [GOOD, BAD]}, label="after")

    _, after, before = command("runs").splitlines()

    assert re.search(r"planner +record +1/2 +0.000 +2 +failed .* after$", after)
    assert re.search(r"2/2 +1.000 +2 +passed .* before$", before)
    assert "Gate passed" in command("show", before.split()[-2])


def test_a_damaged_run_does_not_hide_the_others():
    Planner().run({"t": [GOOD]}, label="whole")
    Path(Planner().run({"t": [GOOD]}).run, "run.json").write_text("{")

    listed = command("runs")

    assert "whole" in listed and "run.json is damaged" in listed


def test_a_cassette_is_a_tree_of_writes_with_the_reads_under_each(project):
    Planner().run({"t": [GOOD, [add("eggs"), GOOD[0], add("ham"), "ok"]]})

    # Another process, so that nothing of the suite is loaded.
    shown = project.sandbox(
        "show", "cassettes/planner/t.jsonl", code=0, env={"PYTHONUTF8": "1"}, encoding="utf-8"
    ).stdout

    tree = [re.sub(r"  \[line \d+\]", "", line) for line in shown.splitlines() if "snapshot" not in line]
    assert tree[0].endswith("2 reads, 3 writes")
    assert tree[tree.index("start") :] == [
        "start",
        "│  read search(query='') -> 0",
        "├─ write add_task(title='milk', due='friday', note='') -> 'added milk'",
        "└─ write add_task(title='eggs', due=None, note='') -> 'added eggs'",
        "   │  read search(query='') -> 1",
        "   └─ write add_task(title='ham', due=None, note='') -> 'added ham'",
    ]
    ascii_only = project.sandbox("show", "cassettes/planner/t.jsonl", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "`- write add_task(title='eggs'" in ascii_only


def test_a_cassette_of_any_name_shows_polls_and_errors():
    states = iter(["running", "done"])

    @tool(read_only=True)
    def status():
        return next(states)

    @tool
    def cancel():
        raise ValueError("too late")

    with Sandbox("job.json", mode="record"):
        status(), status()
        with pytest.raises(ValueError):
            cancel()

    shown = command("show", "job.json")

    assert "read status(), repeat 1 -> 'done'" in shown and "change in status()" in shown
    assert "write cancel() -> raised ValueError('too late')" in shown


def write_cassette(lines):
    header = {"replaybox": 1, "clock": "2026-01-01T00:00:00Z", "recorded": "2026-01-01T00:00:00Z"}
    Path("c.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [header, *lines]))


def test_a_cassette_thousands_of_forks_deep_stays_narrow():
    write_cassette(
        {"tool": "step", "args": {"n": n}, "id": f"{side}{n}", "after": f"a{n - 1}" * (n > 0), "result": n}
        for n in range(3000)
        for side in "ab"
    )

    lines = command("show", "c.jsonl").splitlines()

    assert sum("write step" in line for line in lines) == 6000
    assert max(map(len, lines)) < 120
    assert any(line.endswith("[line 6000, depth 3000 after line 5998]") for line in lines)


def test_a_write_that_was_never_answered_says_so_and_an_orphan_names_its_line():
    write_cassette([{"tool": "pay", "args": {}, "id": "a", "started": True}])
    assert "write pay() was sent, and never answered" in command("show", "c.jsonl")

    write_cassette([{"tool": "get", "args": {}, "after": "gone", "result": 1}])
    assert "c.jsonl line 2: it follows the write 'gone'" in command("show", "c.jsonl", code=2)


def test_markup_and_escape_codes_stay_text_in_every_view():
    hostile_run()
    [cassette] = Path("cassettes").rglob("*.jsonl")
    views = [["last"], ["last", HOSTILE_NAME], ["last", HOSTILE_NAME, 0], [cassette, "--full"]]

    for shown in [*(command("show", *view) for view in views), command("runs")]:
        assert not CONTROLS.search(shown)
        assert "[red]*x*[/red]" in shown or "[bold red]x[/bold red]" in shown
    offered = command("show", "last", HOSTILE_NAME, 0).rpartition("Replay it: ")[2]
    assert shlex.split(offered) == ["sandbox", "repro", "last", HOSTILE_NAME, "0"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_only_a_terminal_without_no_color_gets_styles(project, monkeypatch):
    hostile_run()
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def on_terminal(**env):
        ours, theirs = os.openpty()
        with (
            project.start("show", "last", env={"TERM": "xterm", **env}, stdout=theirs),
            os.fdopen(ours, "rb", 0) as screen,
        ):
            os.close(theirs)
            shown = b""
            while b"Replay the failure" not in shown:
                shown += screen.read(65536)
        return shown.decode().replace("\r\n", "\n")

    coloured = on_terminal()

    assert "\x1b[31mfailed" in coloured
    assert not CONTROLS.search(re.sub("\x1b\\[[0-9;]*m", "", coloured))
    assert "\x1b" not in on_terminal(NO_COLOR="1")
    assert "\x1b" not in project.sandbox("show", "last", env={"TERM": "xterm"}).stdout


def test_scores_fit_a_terminal_of_eighty_columns_and_a_pipe_gets_one_line_a_task(project):
    Planner().run(
        {"a-task-with-a-long-name": [GOOD, [add("milk " * 30), "at some length, something bad"]] * 4, "b": [GOOD] * 8},
        tasks={"b": {"kind": "critical"}},
    )

    piped = command("show", "last")
    shown = project.sandbox("show", "last", env={"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "COLUMNS": "80"}).stdout

    assert "flaky  it said at some length" in piped
    assert "flaky\n    it said at some length" in shown and "pass^8 0.500" in shown
    assert max(map(len, shown.splitlines())) <= 80


def on_narrow_terminal(project, *arguments, columns=80):
    env = {"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "COLUMNS": str(columns), "PYTHONUTF8": "1"}
    return project.sandbox(*arguments, env=env, encoding="utf-8").stdout


@pytest.mark.parametrize(
    "view", ["runs", "compare old.json last", "show last wobbly 1", "show cassettes/planner/wobbly.jsonl"]
)
def test_a_terminal_gets_the_words_of_a_pipe_within_its_width(project, view):
    command("report", mixed_run(label="a label of some length").run, "--json", "old.json")

    shown = on_narrow_terminal(project, *view.split())

    assert max(map(len, shown.splitlines())) <= 80
    assert shown.split() == project.sandbox(*view.split(), env={"PYTHONUTF8": "1"}, encoding="utf-8").stdout.split()


def test_a_command_that_is_offered_stays_on_one_line_however_narrow_the_terminal(project):
    mixed_run()

    lines = [line.strip() for line in on_narrow_terminal(project, "show", "last", columns=24).splitlines()]

    assert "sandbox repro last wobbly 1" in lines
    assert any(re.fullmatch(r"sandbox eval .* --resume last --record", line) for line in lines)


def test_a_failure_under_a_gate_that_passed_is_said_not_to_gate():
    Planner().run({"t": [GOOD], "stretch": [BAD]}, tasks={"stretch": {"kind": "capability"}})

    assert "passed. Replay a failure that did not gate: sandbox repro last stretch 0" in command("show", "last")
