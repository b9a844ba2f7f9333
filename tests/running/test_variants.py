"""One suite under several parameters and faults, through the real command."""

import csv
import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from replaybox import SandboxError, Suite, Task, tool

SUITE = """
import os, uuid
from contextlib import suppress
from pathlib import Path
from replaybox import Fault, Suite, Task, tool

paid = {}

@tool(read_only=True)
def look(number):
    return number

@tool(ignore="key")
def refund(key):
    for each in range(int(os.environ.get("COPIES", 1))):
        paid.setdefault((key, each), 5)
    return "paid"

def agent(trial):
    params = trial.params
    with Path("started").open("a") as log:
        print(trial.task.id, trial.index, params["model"], params["retry"], file=log)
    for number in range(3):
        with suppress(TimeoutError):
            look(number)
    if params["model"] == os.environ.get("BROKEN", "bad") or trial.task.id == "chat":
        return
    key = str(uuid.uuid4())
    try:
        refund(key)
    except TimeoutError:
        if params["retry"] == "never":
            raise
        refund(key if params["retry"] == "keyed" else str(uuid.uuid4()))

def paid_once(outcome):
    return outcome["paid"] == 1, f"paid {outcome['paid']} times"

suite = Suite(
    "shop",
    agent,
    [Task("first", "", paid_once), Task("second", "", paid_once), Task("chat", "", lambda outcome: True)],
    params={"model": "good", "retry": "blind", "heat": 0.5},
    faults={"down": Fault(raises=ConnectionError("down"), tool="look", times=None)},
    setup=lambda task: paid.clear(),
    snapshot=lambda task: {"paid": len(paid)},
)
"""
RETRIES = "--param retry=blind --param retry=keyed --fault lost-reply"
MODELS = "--param model=good --param model=bad"


@pytest.fixture
def run(project):
    project.write("suite.py", SUITE)

    def command(line, code=0, **env):
        done = project.sandbox(*shlex.split(line), code=code, env=env)
        return done.stdout + done.stderr

    command("record suite.py")
    return command


@pytest.fixture
def scores(project):
    return lambda name="run.json": json.loads((project.root / name).read_text())


def passes(scores):
    return [(each["params"]["retry"], each["fault"], each["passed"], each["struck"]) for each in scores["variants"]]


EXPECTED = [("blind", None, 24, None), ("blind", "lost-reply", 8, 16)]
EXPECTED += [("keyed", None, 24, None), ("keyed", "lost-reply", 24, 16)]


def test_every_combination_runs_and_the_variants_take_turns(project, run, scores):
    (project.root / "started").unlink()
    run(f"eval suite.py {MODELS} --param retry=blind --param retry=keyed -n 2 -j 1 --task first --json run.json", 1)

    started = (project.root / "started").read_text().splitlines()
    assert started == [f"first {i} {m} {r}" for i in (0, 1) for m in ("good", "bad") for r in ("blind", "keyed")]
    assert scores()["variants"][3]["params"] == {"model": "bad", "retry": "keyed", "heat": 0.5}
    assert [each["gate"] for each in scores()["variants"]] == ["passed", "passed", "failed", "failed"]
    assert (scores()["gate"], scores()["passed"]) == ("failed", 0)


def test_a_run_of_one_variant_is_stored_and_shown_as_any_other(project, run, scores):
    output = run("eval suite.py --param model=bad --param model=bad --out one --json run.json", 1)

    assert scores().keys().isdisjoint({"variants", "differences", "variance", "error", "fault"})
    assert sorted(path.name for path in (project.root / "one").iterdir()) == ["result.json", "run.json", "trials.jsonl"]
    assert "ariant" not in output
    assert "Reproduced" in run("repro one first 0", 1)


def test_a_lost_reply_breaks_a_blind_retry_and_not_a_keyed_one_in_every_report(project, run, scores):
    assert "struck in 2 trials" in run(f"record suite.py {RETRIES}")
    files = "--json run.json --html page.html --markdown run.md --junit run.xml --csv run.csv"
    output = run(f"eval suite.py {RETRIES} {files}", 1)

    assert passes(scores()) == EXPECTED
    assert re.search(r"retry=blind fault=lost-reply +8/24 +0.333 +0.333 +0.\d+ to 0.\d+ +16/24", output)
    assert "retry=keyed fault=lost-reply beats retry=blind fault=lost-reply on pass rate" in output
    assert "[fault lost-reply, after the call took effect]" in output
    assert "Reproduced" in run(re.search(r"failure: sandbox (.*)", output)[1], 1)
    assert "retry=blind fault=lost-reply" in run("repro last first 3", 1)
    for name in ("page.html", "run.md"):
        text = (project.root / name).read_text()
        assert all(part in text for part in ("retry=keyed fault=lost-reply", "16/24", "Share of the variance"))
    junit = ElementTree.parse(project.root / "run.xml").getroot()
    assert [(each.get("tests"), each.get("failures")) for each in junit] == [("3", "0"), ("3", "2"), *[("3", "0")] * 2]
    assert junit[1].find("properties/property[@name='struck']").get("value") == "16"
    rows = list(csv.DictReader((project.root / "run.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (len(rows), sum(row["struck"] == "yes" for row in rows)) == (96, 32)


def test_workers_shards_and_regrading_give_the_same_scores(run, scores):
    run(f"record suite.py {RETRIES} --workers 2 --fresh")
    run(f"eval suite.py {RETRIES} --workers 2 --json run.json", 1)
    for shard, code in ((1, 0), (2, 1), (3, 1)):  # The first holds the task that no lost reply can strike.
        run(f"eval suite.py {RETRIES} --shard {shard}/3 --out shard{shard}", code)
    run("merge shard1 shard2 shard3 --json merged.json", 1)
    run("regrade last --json regraded.json", 1)

    assert [passes(scores(name)) for name in ("run.json", "merged.json", "regraded.json")] == [EXPECTED] * 3
    run("eval suite.py --shard 1/3 --out shard1")
    assert "--param and --fault" in run("merge shard1 shard2 shard3", 2)


def test_the_command_that_is_offered_resumes_every_variant_under_its_fault(run, scores):
    output = run(f"eval suite.py {RETRIES} --json run.json", 3)
    assert "32 trials of 96 unresolved" in output

    run(re.search(r"sandbox (eval .*--resume last .*)", output)[1], 1)

    assert passes(scores()) == EXPECTED
    assert "leave out --fault" in run("eval suite.py --resume last --fault timeout", 2)


def test_confirm_repeats_the_fault_and_checks_what_it_hid(run, scores):
    run(f"eval suite.py {RETRIES} --record -n 2", 1)
    assert run("confirm last").count("6 of 6 trials agree") == 4

    assert "differ" in run("confirm last/variant-4", 1, COPIES="2")
    run("report last --json run.json")
    assert [each["unresolved"] for each in scores()["variants"]] == [0, 0, 0, 4]


def test_with_no_tool_the_seed_spreads_a_fault_over_the_calls_and_repeats_itself(project, run, scores):
    def struck_calls(options):
        run(f"eval suite.py --fault timeout --task first -n 24 --out out {options}")
        lines = (project.root / "out/variant-2/trials.jsonl").read_text().splitlines()
        trials = sorted(map(json.loads, lines), key=lambda trial: trial["index"])
        return [[call["source"] for call in trial["transcript"]].index("fault") for trial in trials]

    positions = struck_calls("--json run.json")

    assert set(positions) == {0, 1, 2, 3}
    assert scores()["variants"][1]["struck"] == 24
    assert struck_calls("--workers 2") == positions
    assert "Reproduced" in run(f"repro out/variant-2 first {positions.index(3)}")
    assert "24 of 24 trials agree" in run("confirm out/variant-2")


@pytest.mark.parametrize("mode", ["--replay", "--record", "--live"])
def test_an_agent_that_dies_of_a_fault_has_failed(run, scores, mode):
    faults = "--fault down --fault rate-limit:refund --fault lost-reply"
    run(f"eval suite.py {mode} --param retry=never {faults} --task first -n 2 --json run.json", 1)

    assert [(each["failed"], each["unresolved"]) for each in scores()["variants"]] == [(0, 0), *[(2, 0)] * 3]


def test_a_fault_that_struck_in_no_trial_is_an_error_in_every_report(project, run, scores):
    output = run("eval suite.py --fault lost-reply --task chat --json run.json --junit run.xml", 2)

    assert "struck in none of 8 trials" in output
    assert scores()["gate"] != "passed"
    assert ElementTree.parse(project.root / "run.xml").getroot().get("errors") == "1"
    run("compare run.json run.json", 2)


def test_each_variant_is_held_to_its_own_counterpart_in_the_baseline(project, run):
    run(f"eval suite.py {MODELS} --json base.json", 1)
    (project.root / ".sandbox").rename(project.root / "gone")

    run("eval suite.py --param model=bad --param model=good --baseline base.json")
    run("eval suite.py --param model=bad --baseline base.json")
    assert "with model=good, a drop in" in run(f"eval suite.py {MODELS} --baseline base.json", 1, BROKEN="good")
    assert "with model=good, a drop in" in run("compare base.json last", 1)
    assert "no such variant" in run("eval suite.py --param model=good --param model=new --baseline base.json")
    assert "no variant like this" in run("eval suite.py --param model=new --baseline base.json", 2)


def test_a_baseline_of_one_variant_serves_for_all(run):
    run("eval suite.py --json base.json")
    assert "with model=bad, a drop in" in run(f"eval suite.py {MODELS} --baseline base.json", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--param modle=a", "Did you mean 'model'"),
        ("--param model", "NAME=VALUE"),
        ("--param heat=warm", "give a number"),
        ("--fault timout", "Did you mean 'timeout'"),
        ("--fault dwon", "Did you mean 'down'"),
        ("--fault timeout:refnd", "Did you mean 'refund'"),
    ],
)
def test_an_unknown_name_is_exit_2_before_any_trial(project, run, options, message):
    (project.root / "started").unlink()
    assert message in run(f"eval suite.py {options}", 2)
    assert not (project.root / "started").exists()


def test_a_secret_in_a_parameter_reaches_the_agent_and_no_file(project, run):
    secret = "hunter2-9f8e7d6c5b4a"
    run(f"eval suite.py --param model={secret} --param model=good --out out --html out/page.html", SHOP_TOKEN=secret)

    assert secret in (project.root / "started").read_text()
    assert not [path for path in (project.root / "out").rglob("*.*") if secret in path.read_text()]
    assert "Reproduced" in run("repro out/variant-1 first 0", SHOP_TOKEN=secret)


def test_text_takes_the_type_of_the_default_and_each_trial_gets_its_own_copy(project):
    seen = []

    def agent(trial):
        seen.append(repr(trial.params))
        trial.params["tags"].append("changed")

    defaults = {"heat": 0.5, "think": False, "tags": [], "name": "x"}
    suite = Suite("s", agent, [Task("t", "", lambda outcome: True, state={})], params=defaults)
    suite.run(trials=2, params={"heat": "1", "think": "True", "tags": '["a"]', "name": "7"})

    assert seen == ["{'heat': 1.0, 'think': True, 'tags': ['a'], 'name': '7'}"] * 2


def test_a_tool_that_the_agent_makes_as_it_starts_can_be_named_and_no_other(project):
    def agent(trial):
        tool(lambda: None, name="zq_made_late", always_run=True)()

    suite = Suite("s", agent, [Task("t", "", lambda outcome: True, state={})])

    assert suite.run(trials=2, faults="timeout:zq_made_late").variants[1].struck == 2
    with pytest.raises(SandboxError, match="'xxyyzz', which is not a tool"):
        suite.run(faults="timeout:xxyyzz")
