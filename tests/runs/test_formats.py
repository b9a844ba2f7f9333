"""Files of each format open whole, and those of an earlier one can be added to."""

import json
import shutil
from pathlib import Path

TESTS = Path(__file__).parents[1]


def counts(project, *command):
    project.sandbox(*command, "--json", "scores.json", code=1)
    scores = json.loads((project.root / "scores.json").read_text())
    return [scores[count] for count in ("passed", "failed", "unresolved")]


def version(path):
    return json.loads(path.read_text().partition("\n")[0])["replaybox"]


def test_a_cassette_and_a_run_of_format_2_open_whole(project):
    shutil.copytree(TESTS / "format_2", project.root, dirs_exist_ok=True)
    assert "Reproduced" in project.sandbox("repro", "run", "order", 2, code=1).stdout
    assert counts(project, "eval", ".", "-n", 3) == counts(project, "regrade", "run") == [2, 1, 0]
    assert not (project.root / "live.log").exists()


def test_files_of_format_1_can_be_resumed_verified_and_pruned(project):
    shutil.copytree(TESTS / "format_1", project.root, dirs_exist_ok=True)
    trials, cassette = project.root / "run/trials.jsonl", project.root / "cassettes/archive/order.jsonl"
    trials.write_text("".join(trials.read_text().splitlines(keepends=True)[:-1]))
    assert counts(project, "eval", ".", "--resume", "run") == [2, 1, 0]
    assert (version(project.root / "run/run.json"), version(cassette)) == (2, 1)
    project.sandbox("verify", ".", code=3)  # One line needs a secret that only the agent knows.
    project.sandbox("eval", ".", "-n", 1, "--out", "one", code=0)
    project.sandbox("prune", ".", "--run", "one", "--write", code=0)
    assert version(cassette) == 2
    assert counts(project, "eval", ".", "-n", 3, "--record") == counts(project, "eval", ".", "-n", 3) == [2, 1, 0]
