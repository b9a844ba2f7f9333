"""Crashes, full disks and damaged runs."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import kill_stress
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from replaybox._cli.group import sandbox

FORMAT_1 = Path(__file__).parents[1] / "format_1"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and permissions")


@pytest.mark.parametrize("scenario", kill_stress.SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_a_kill_at_a_random_moment_loses_and_repeats_nothing(scenario, tmp_path):
    fraction = random.Random(scenario.__name__).uniform(0.2, 0.6)
    assert kill_stress.play(scenario, fraction, tmp_path) or kill_stress.play(scenario, 0, tmp_path / "again")


@pytest.mark.parametrize("start", [("record", ".", "--fresh"), ("record", ".", "--fresh", "--workers", 1), ()])
def test_a_killed_fresh_first_recording_does_not_let_its_write_be_repeated(project, start):
    project.write(
        "suite.py",
        """
        import os
        from replaybox import Sandbox, Suite, Task, tool

        @tool
        def pay():
            with open("payments", "a") as file:
                file.write("paid")
            os._exit(9)

        suite = Suite("s", lambda trial: pay(), [Task("t", "", lambda outcome: True)])
        if __name__ == "__main__":
            with Sandbox("cassettes/s/t.jsonl", mode="record", fresh=True):
                pay()
        """,
    )
    project.sandbox(*start) if start else subprocess.run([sys.executable, "suite.py"])
    assert "without `setup`" in project.sandbox("record", ".", code=3).stdout
    assert (project.root / "payments").read_text() == "paid"


@posix
@pytest.mark.parametrize("verb", ["record", "eval"])
def test_a_disk_that_fills_up_is_a_clear_error_and_the_run_resumes(project, verb):
    import resource

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    project.write("suite.py", kill_stress.SUITE)
    if verb == "eval":
        project.sandbox("record", ".", "-n", 6, code=0)
    quiet = {"PYTHONDONTWRITEBYTECODE": "1"}
    errors = project.sandbox(verb, ".", "-n", 6, "--out", "run", env=quiet, preexec_fn=small_disk, code=2).stderr
    assert errors.startswith("Error: Cannot write ")
    assert "free space" in errors
    assert "30/30" not in project.sandbox("show", "run", code=0).stdout
    project.sandbox("eval", ".", "--resume", "run", "--record", code=0)
    assert json.loads((project.root / "run/result.json").read_text())["passed"] == 30


@posix
@pytest.mark.parametrize("folder", ["cassettes", ".sandbox"])
def test_a_read_only_folder_is_a_clear_error(project, folder):
    # Root ignores permissions unless it gives up that capability.
    without_override = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if without_override and not shutil.which("setpriv"):
        pytest.skip("runs as root, and setpriv is not installed")
    project.write("suite.py", kill_stress.SUITE)
    (project.root / folder).mkdir(mode=0o555)
    command = [*without_override, sys.executable, "-m", "replaybox", "record", "."]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f" {folder}" in done.stderr
    assert "Permission denied" in done.stderr


@pytest.fixture
def format_1(project):
    shutil.copytree(FORMAT_1, project.root, dirs_exist_ok=True)
    return project


def test_a_cassette_and_a_run_of_format_1_open_whole(format_1):
    assert "2/3" in format_1.sandbox("show", "run", code=0).stdout
    assert "Decimal('12.50')" in format_1.sandbox("show", "cassettes/archive/order.jsonl", "--full", code=0).stdout
    assert "Reproduced" in format_1.sandbox("repro", "run", "order", 2, code=1).stdout
    for command in (["eval", ".", "-n", 3], ["regrade", "run"]):
        format_1.sandbox(*command, "--json", "scores.json", code=1)
        scores = json.loads((format_1.root / "scores.json").read_text())
        assert [scores[count] for count in ("passed", "failed", "unresolved")] == [2, 1, 0]
    assert not (format_1.root / "live.log").exists()


def places(data):
    """Every (container, key) in a JSON value."""
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def test_only_our_own_errors_come_out_of_a_mangled_run(format_1):
    files = {path: path.read_text() for path in (format_1.root / "run/run.json", format_1.root / "run/trials.jsonl")}
    junk = [None, True, -1, 10**30, "", "../../x", [], {}, [[1]], {"$class": "this:s"}, {"$decimal": []}]
    commands = [["show", "run"], ["show", "run", "order"], ["show", "run", "order", "2"]]
    commands += [["report", "run", *(f"--{kind}=out.{kind}" for kind in ("html", "junit", "markdown", "csv"))]]

    @settings(max_examples=150)
    @given(st.data())
    def mangle(data):
        parsed = {path: [json.loads(line) for line in text.splitlines()] for path, text in files.items()}
        holder, key = data.draw(st.sampled_from(list(places(parsed[data.draw(st.sampled_from(list(files)))]))))
        holder[key] = data.draw(st.sampled_from(junk))
        for path, lines in parsed.items():
            path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        for command in commands:
            assert CliRunner().invoke(sandbox, command, catch_exceptions=False).exit_code in (0, 2)

    beside = set(format_1.root.parent.glob("x*"))
    mangle()
    assert "this" not in sys.modules
    assert set(format_1.root.parent.glob("x*")) == beside


@posix
def test_a_history_that_cannot_be_read_is_not_taken_for_an_empty_one(project):
    history = project.root / ".sandbox" / "history"
    history.parent.mkdir()
    history.symlink_to(history)
    assert "Cannot read .sandbox/history" in project.sandbox("show", "last", code=2).stderr
