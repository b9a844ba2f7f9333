"""The `sandbox` marker's `fault`, in a pytest of its own."""

import os
import subprocess

from support.interpreters import PYTEST, pytest_python

TESTS = """
import pytest
from replaybox import current_trial, tool

@tool(always_run=True)
def pay(key):
    current_trial().state["paid"][key] = 5

def retry(*keys):
    try:
        pay(keys[0])
    except TimeoutError:
        pay(keys[1])

pytestmark = pytest.mark.sandbox(state={"paid": {}}, fault="lost-reply")

@pytest.mark.trials(4)
@pytest.mark.parametrize("second", ["same", "fresh"])
def test_retry(sandbox, second):
    retry("same", second)
    assert len(sandbox.outcome["paid"]) == 1

@pytest.mark.trials(4)
def test_sometimes(sandbox):
    if sandbox.trial.index == 1:
        retry("same", "same")

@pytest.mark.trials(2)
def test_dies():
    pay("key")

@pytest.mark.trials(2)
def test_never():
    pass

def test_never_once():
    pass
"""


def test_a_test_meets_its_fault_and_fails_if_it_never_does(project):
    project.write("test_shop.py", TESTS)
    env = {name: value for name, value in os.environ.items() if name != "CI" and not name.startswith("PYTEST_")}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    command = pytest_python(*PYTEST, "-preplaybox", "-rA")
    output = subprocess.run(command, env=env, capture_output=True, text=True).stdout

    assert "test_retry[same]  4/4 passed, pass^4 1.00, the fault struck in 4" in output
    assert "test_retry[fresh]  0/4 passed" in output
    assert "test_sometimes  4/4 passed, pass^4 1.00, the fault struck in 1" in output
    assert "test_dies  0/2 passed, pass^2 0.00, the fault struck in 2" in output
    for name in ("test_never", "test_never_once"):
        assert f"FAILED test_shop.py::{name} - replaybox.SandboxError: The fault lost-reply never struck" in output
    assert "4 failed, 2 passed in" in output
