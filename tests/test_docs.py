"""The manual's code runs, its links lead somewhere, and it names every command and option."""

import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tutorial_model
from scripted_model import ScriptedModel
from support.interpreters import replaybox_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(
        r"^```.*?^```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != TUTORIAL], ids=lambda page: page.stem
)
def test_the_code_of_a_page_runs(page, project):
    if "postgres(" in project.write("page.py", *blocks(page, "python")).read_text():
        importlib.import_module("support.postgres")  # This skips the test where PostgreSQL is not installed.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    done = subprocess.run(replaybox_python("page.py"), env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def follow(page, project, env=None):
    """Write the page's files and run its `console` commands, as a reader does. Gives each command's result."""
    for block in blocks(page, "python"):
        project.write(block.split()[1], block)
    results = []
    for line in "".join(blocks(page, "console")).splitlines():
        _, program, *arguments = shlex.split(line)
        if program == "python":
            results.append(subprocess.run([sys.executable, *arguments]))
        else:
            results.append(project.sandbox(*arguments, env=env))
    return results


def shows(page, output):
    """Whether each line of the page's sample output was printed, perhaps with more columns."""
    rows = [".*".join(map(re.escape, line.split())) for line in blocks(page, "text")[0].splitlines()]
    return all(re.search(row, output) for row in rows)


def test_the_readmes_suite_gives_the_result_that_it_shows(project):
    evaluation, report = follow(PAGES[0], project)
    assert (evaluation.returncode, report.returncode) == (1, 0)
    assert shows(PAGES[0], evaluation.stdout), evaluation.stdout


def test_the_tutorial_ends_at_a_gate_that_passes_and_catches_a_drop(project):
    with ScriptedModel(tutorial_model.script) as model:
        env = {"OPENAI_BASE_URL": model.openai_url, "OPENAI_API_KEY": "none"}
        results = follow(TUTORIAL, project, env)
        assert [each.returncode for each in results] == [0, 1, 0, 0, 1, 0], results
        assert shows(TUTORIAL, results[1].stdout), results[1].stdout

        model.script = lambda chat: "I cannot help with that."
        project.sandbox("eval", "suite.py", "--baseline", "baseline.json", env=env, code=1)


def test_the_guides_production_failure_gates_once_it_is_no_draft(project):
    page = ROOT / "docs/guide-production-failure.md"
    project.write("trace.json", *blocks(page, "json"))
    assert [each.returncode for each in follow(page, project)] == [0, 0]

    project.write("incidents/tasks.yaml", Path("incidents/tasks.yaml").read_text().replace("  draft: true\n", ""))
    assert "[cassette]" in project.sandbox("eval", "incidents", code=1).stdout


def test_the_example_for_any_server_grades_what_its_model_does(project):
    def script(chat):  # It turns the kitchen's light on, whatever is asked.
        return json.dumps({"room": "kitchen", "action": "done" if chat.turn else "turn_on"})

    with ScriptedModel(script) as model:
        env = {"OPENAI_BASE_URL": model.openai_url, "OPENAI_API_KEY": ""}
        project.sandbox("eval", ROOT / "examples/any_model", "--out", "run", "--param", "model=m", env=env, code=1)

    assert [task["passed"] for task in json.loads(Path("run/result.json").read_text())["tasks"]] == [8, 0]
    assert {request["model"] for request in model.requests} == {"m"}


def test_the_documented_cassette_and_scores_open(project):
    cassette, scores = blocks(ROOT / "docs/file-formats.md", "json")
    assert "refunded" in project.sandbox("show", project.write("shown.jsonl", cassette), code=0).stdout
    project.write("scores.json", scores)
    assert "0.875" in project.sandbox("compare", "scores.json", "scores.json").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_reference_names_every_command_and_every_option_of_eval(project):
    reference = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    commands = re.findall(r"^  (\w+)  ", project.sandbox("--help").stdout, re.MULTILINE)
    options = re.findall(r"^  (--?[\w-]+)", project.sandbox("eval", "--help").stdout, re.MULTILINE)
    assert len(commands) > 10 < len(options)
    assert [name for name in commands + options if f"`{name}" not in reference] == ["-h"]
