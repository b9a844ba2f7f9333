import shutil

import pytest
from click.testing import CliRunner
from support.spread_suites import scores, trials

from replaybox import SandboxError, Suite, Task, tool
from replaybox._cli.group import sandbox


@tool(read_only=True)
def shard_price():
    return 7


def lucky(outcome):
    return outcome.output % 5 > 0 or outcome.task.id != "t0"


def make_suite(root, name="s", tasks=5, prompt="Go.", order=1):
    listed = [Task(f"t{number}", prompt, [lucky], trials=12 if number == 0 else None) for number in range(tasks)]
    suite = Suite(name, lambda trial: trial.seed + shard_price(), listed[::order], cassettes=root / "cassettes")
    suite.run("record", trials=1)
    return suite


def merge(*arguments, code):
    result = CliRunner().invoke(sandbox, ["merge", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def suite(project):
    suite = make_suite(project.root)
    for number in (1, 2, 3):
        suite.run(shard=f"{number}/3", out=f"shard{number}")
    return suite


def test_merged_shards_are_the_run_that_would_have_been_made_whole(project, suite):
    suite.run(out="whole")
    merge("shard3", "shard1", "shard2", "--out", "merged", code=1)
    assert trials(project.root / "merged") == trials(project.root / "whole")
    assert scores(project.root / "merged") == scores(project.root / "whole")


def test_a_shard_says_that_it_is_only_a_part_and_takes_the_k_of_the_whole(suite):
    passing, longer = suite.run(shard=(2, 3)), suite.run(shard="1/5")
    assert passing.gate == "passed" and "shard 2/3 holds only 2 of 5 tasks" in passing.gate_reason
    assert passing.provenance["shard"] == "2/3"
    assert (longer.n, longer.k) == (12, 8)


def test_gates_on_the_whole_suite_belong_to_merge(suite):
    for gate in ({"min_pass_k": 0.5}, {"baseline": "shard1"}):
        with pytest.raises(SandboxError, match="sandbox merge"):
            suite.run(shard="1/3", **gate)
    merge("shard1", "shard2", "shard3", "--min-pass-k", 0.8, "--out", "merged", code=0)
    merge("shard1", "shard2", "shard3", "--min-pass-k", 0.95, code=1)
    merge("shard1", "shard2", "shard3", "--baseline", "merged", code=0)


@pytest.mark.parametrize("shard", ["0/3", "4/3", "3", "a/b", "-1/2", "1/0", (1, 2, 3), "1/6"])
def test_an_impossible_shard_is_refused(project, shard):
    with pytest.raises(SandboxError, match=r"I/N|more shards"):
        make_suite(project.root).run(shard=shard)


def test_merging_names_a_shard_that_is_missing_doubled_or_no_shard(suite):
    shutil.copytree("shard1", "copy")
    suite.run(out="whole")
    assert "Shard 2/3 is missing" in merge("shard1", "shard3", code=2)
    assert "both are shard 1/3" in merge("shard1", "shard2", "shard3", "copy", code=2)
    assert "not a shard" in merge("shard1", "whole", code=2)
    assert "one of the shards" in merge("shard1", "shard2", "shard3", "--out", "shard2", code=2)


@pytest.mark.parametrize(
    ("built", "options", "named"),
    [
        ({"name": "other"}, {}, "suite"),
        ({"tasks": 6}, {}, "tasks"),
        ({"prompt": "Stop."}, {}, "prompts"),
        ({}, {"shard": "3/4"}, "number of shards"),
        ({}, {"trials": 9, "k": 8}, "trials"),
        ({}, {"k": 2}, "k"),
        ({}, {"mode": "live"}, "mode"),
    ],
)
def test_mismatched_shards_are_refused(project, suite, built, options, named):
    make_suite(project.root, **built).run(**{"shard": "3/3", "out": "odd", **options})
    assert f"differ in {named}" in merge("shard1", "shard2", "odd", code=2)


def test_shards_that_replayed_other_cassettes_are_refused(project, suite):
    path = project.root / "cassettes/s/t2.jsonl"
    path.write_text(path.read_text().replace('"result":7', '"result":8'))
    suite.run(shard="3/3", out="odd")
    assert "differ in cassettes" in merge("shard1", "shard2", "odd", code=2)


def test_a_shard_holds_the_same_tasks_in_whatever_order_the_suite_lists_them(project, suite):
    backwards = make_suite(project.root, order=-1).run(shard="2/3")
    assert {task.id for task in backwards.tasks} == {line["task"] for line in trials(project.root / "shard2")}


def test_trials_that_a_shard_never_finished_stay_unresolved_until_resumed(project, suite):
    (project.root / "shard1/trials.jsonl").write_text("")
    merge("shard1", "shard2", "shard3", "--out", "merged", code=3)
    assert (scores(project.root / "merged")["n"], scores(project.root / "merged")["unresolved"]) == (44, 20)
    assert suite.run(resume="merged").unresolved == 0


def test_shards_that_were_each_regraded_still_merge(project):
    project.sandbox("init", code=0)
    project.sandbox("record", "suite.py", code=0)
    for number in (1, 2):
        project.sandbox("eval", "suite.py", "--shard", f"{number}/2", code=0)
        assert "Pass it to `sandbox merge`" in project.sandbox("regrade", "last", "--min-pass-k", 1, code=2).stderr
        project.sandbox("regrade", "last", "--out", f"again{number}", code=0)
    assert "Gate passed" in merge("again1", "again2", code=0)
