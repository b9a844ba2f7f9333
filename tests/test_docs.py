"""The manual's code runs, its links lead somewhere, and it names every command and option."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(
        r"^```.*?^```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_the_code_of_a_page_runs(page, project):
    if "postgres(" in project.write("page.py", *blocks(page, "python")).read_text():
        importlib.import_module("support.postgres")  # This skips the test where PostgreSQL is not installed.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    done = subprocess.run([sys.executable, "page.py"], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_the_readmes_suite_records_and_passes(project):
    project.write("suite.py", *blocks(PAGES[0], "python"))
    for line in blocks(PAGES[0], "console")[0].splitlines():
        output = project.sandbox(*shlex.split(line)[2:], code=0).stdout
    assert "8/8" in output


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
