"""What the commands say of the trials that cassettes decide, and of those that they do not."""

import re

import pytest

SUITE = """
import os
from replaybox import Suite, Task, tool

@tool(read_only=True)
def search(word):
    return word

@tool(read_only=True)
def price(word):
    return word

def agent(trial):
    word = os.environ["WORDS"][trial.index]
    return (price if word.isupper() else search)(word)

suite = Suite("s", agent, [Task("t", "", lambda outcome: True)])
"""


@pytest.fixture
def sandbox(project):
    project.write("suite.py", SUITE)

    def run(command, words):
        printed = project.sandbox(command, "suite.py", "-n", len(words), env={"WORDS": words}).stdout
        return re.sub(r"\s+", " ", printed)

    return run


def test_the_estimate_counts_the_trials_that_the_others_would_have_decided(sandbox):
    assert "would decide about 60% of new trials" in sandbox("record", "aaabc")
    assert "would decide about 75% of new trials" in sandbox("record", "abcd")


def test_one_trial_gives_no_estimate(sandbox):
    printed = sandbox("record", "a")
    assert "too few to estimate" in printed
    assert "%" not in printed


def test_tools_are_ranked_by_the_trials_that_they_left_undecided(sandbox):
    sandbox("record", "a")
    assert "up to 3 trials: price up to 1 trial: search" in sandbox("eval", "abXYZ")


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("sqlite3.connect(':memory:').execute('SELECT 1').fetchall()", "SQLite file"),
        ("shop.find(word)", "make it the task's `state`"),
        ("Path(word).exists()", "`files`"),
        ("urllib.parse.quote(word) and shop.find(word)", None),
    ],
)
def test_a_private_copy_is_advised_where_the_tool_seems_to_have_one(project, sandbox, body, advice):
    backend = """
        import sqlite3, urllib.parse
        from pathlib import Path

        class Shop:
            def __init__(self):
                self.items = {}

            def find(self, word):
                return self.items.get(word)

        shop = Shop()
        """
    project.write("suite.py", backend, SUITE.replace("return word", f"return {body}"))
    sandbox("record", "a")
    printed = sandbox("eval", "b")
    assert advice in printed if advice else "private copy" not in printed
