import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.reported_runs import GOOD, Planner, command

from replaybox._cli.group import COMMANDS

pytestmark = pytest.mark.usefixtures("project")

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["openai", "anthropic", "mcp", "distributed", "httpx", "httpx2", "requests", "scipy"]))
from replaybox._cli import main
main()
"""


@pytest.mark.parametrize("folder", [[], ["my evals/first"]])
def test_the_starter_suite_passes_by_the_commands_that_init_prints(folder):
    steps = [shlex.split(line)[1:] for line in command("init", *folder).splitlines()[1:]]

    runs = [subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *s], capture_output=True, text=True) for s in steps]

    assert [run.returncode for run in runs] == [0, 0], [run.stderr for run in runs]
    assert runs[0].stdout.count("8/8") == 2 and "Gate passed" in runs[0].stdout


def test_init_overwrites_nothing():
    Path("suite.py").write_text("mine")

    assert "already exists" in command("init", code=2)
    assert "is a file" in command("init", "suite.py", code=2)
    assert "Cannot write" in command("init", "suite.py/below", code=2)
    assert Path("suite.py").read_text() == "mine"


def test_the_version_is_the_package_s():
    assert command("--version") == f"replaybox {version('replaybox')}\n"


def test_help_lists_each_command_once_under_when_it_is_needed():
    sections = [each.splitlines() for each in command("--help").partition("Options:")[2].split("\n\n")[1:]]
    groups = {heading: [line.split()[0] for line in lines] for heading, *lines in sections}

    assert next(iter(groups.items())) == ("To start:", ["init", "record", "eval"])
    assert "repro" in groups["To read a run:"]
    assert [name for names in groups.values() for name in names] == list(COMMANDS)


def test_a_mistyped_command_gets_the_nearest():
    assert "Did you mean 'report'?" in command("raport", code=2)


def complete(project, words):
    """What bash is offered, and the modules of ours that were imported for it."""
    env = {"_SANDBOX_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    done = project.sandbox(env=env | {"PYTHONVERBOSE": "1"}, code=0)
    imported = [line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import 'replaybox.")]
    return done.stdout.split(), sorted(imported)


def test_completing_a_command_imports_none(project):
    offered, imported = complete(project, "sandbox ")

    assert offered == [f"plain,{name}" for name in COMMANDS]
    assert imported == ["replaybox._cli", "replaybox._cli.group", "replaybox._errors"]


def test_options_and_paths_complete(project):
    offered, imported = complete(project, "sandbox eval --ju")

    assert offered == ["plain,--junit"]
    assert not [name for name in imported if name.startswith(("replaybox._run", "replaybox._reports"))]
    assert complete(project, "sandbox eval su")[0] == ["file,su"]


@pytest.mark.parametrize("words", [["show"], ["eval"], ["compare", "last"], ["label", "last", "--export"]])
def test_a_path_that_the_system_refuses_is_bad_usage(words):
    Planner().run({"t": [GOOD]})
    assert "File name too long" in command(*words, "x" * 300, code=2)


@pytest.mark.parametrize("verb", ["verify", "prune"])
def test_an_interruption_is_no_verdict(project, verb):
    project.write("suite.py", "raise KeyboardInterrupt")
    project.sandbox(verb, "suite.py", code=130)


def test_the_summary_is_printed_although_a_trial_left_the_output_redirected(project):
    suite = """
        import io, sys
        from replaybox import Suite, Task

        def agent(trial):
            sys.stdout = io.StringIO()

        suite = Suite("s", agent, [Task("t", "Go.", [lambda outcome: True], state={})])
    """
    assert "Gate passed" in project.sandbox("eval", project.write("suite.py", suite), code=0).stdout


@pytest.mark.parametrize("verb", ["verify", "prune"])
def test_a_file_beside_the_suite_does_not_hide_a_module_that_the_command_needs(project, verb):
    project.sandbox("init", code=0)
    project.sandbox("record", ".", code=0)
    for name in ("queue", "shlex"):
        project.write(f"evals/{name}.py", "raise SystemExit(9)")
    Path("evals/suite.py").write_text(Path("suite.py").read_text())

    project.sandbox(verb, "evals", "--cassettes", "cassettes", code=0, cold=True)
