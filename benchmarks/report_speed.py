"""The reports at a usual size and at ten times that, and how long Chromium takes to open the page."""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright
from workloads import SANDBOX, Row, process

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
COMMANDS = {"show": "show run", "compare": "compare old run", "report": "report run"}
SUITE = """
from replaybox import Suite, Task, tool

@tool(read_only=True, always_run=True)
def read(task, page):
    return {{"task": task, "page": page, "text": "lorem ipsum " * 80}}

@tool(always_run=True, ignore=["note"])
def write(amount, note):
    return "done"

def agent(trial):
    for page in range(4):
        read(trial.task.id, page)
    trial.state["amount"] = amount = 420 if trial.index % 8 == 3 else 42
    write(amount, f"the wording of trial {{trial.seed}}")
    return f"the answer of trial {{trial.seed}}"

tasks = [Task(f"t{{n}}", "Pay.", [lambda outcome: outcome["amount"] == 42], state={{}}) for n in range({tasks})]
suite = Suite("large", agent, tasks)
"""


def opening(browser, path):
    """Seconds until the page has loaded and drawn a frame."""
    page = browser.new_page(offline=True)
    started = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    taken = time.perf_counter() - started
    page.close()
    return taken


def timed(browser, tasks, trials):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "suite.py").write_text(SUITE.format(tasks=tasks))
        for out in ("old", "run"):
            process(SANDBOX, "eval", "suite.py", "-n", trials, "--out", out, "--min-pass-k", 0, cwd=folder)
        seconds = {name: process(SANDBOX, *command.split(), cwd=folder)[0] for name, command in COMMANDS.items()}
        page = Path(folder, "run", "report.html")
        return seconds | {"wall time to open the page": median(opening(browser, page) for _ in range(3))}


def reports():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        large, small = timed(browser, 1250, 8), timed(browser, 125, 8)
    return [Row(f"{name}: 10,000 trials", large[name], "1,000 trials", small[name]) for name in large]
