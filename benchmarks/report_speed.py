"""Time the reports on large runs, and how long Chromium takes to open the page.

Run it as `python benchmarks/report_speed.py`. It needs Playwright, and `chromium` on PATH.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

SHAPES = [(200, 8), (1250, 8), (10_000, 1), (1, 10_000), (2000, 8)]
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
COMMANDS = ["show run", "show run t0 0", "runs", "report run", "report run --junit j.xml", "report run --markdown m.md"]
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


def sandbox(folder, command):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "replaybox", *command.split()], cwd=folder, capture_output=True)
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    return time.perf_counter() - started


def opening(browser, path):
    """Seconds until the page has loaded and drawn a frame."""
    page = browser.new_page(offline=True)
    started = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    taken = time.perf_counter() - started
    page.close()
    return taken


def main():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for tasks, trials in SHAPES:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "suite.py").write_text(SUITE.format(tasks=tasks))
                sandbox(folder, f"eval suite.py -n {trials} --out run")
                print(f"{tasks:,} tasks x {trials:,} trials, each of 5 calls and 4 KB of answers")
                for command in COMMANDS:
                    print(f"  {sandbox(folder, command):5.2f} s  sandbox {command}")
                page = Path(folder, "run", "report.html")
                seconds = median(opening(browser, page) for _ in range(3))
                print(f"  {seconds:5.2f} s  to open the page ({page.stat().st_size / 1e6:.1f} MB)", flush=True)


if __name__ == "__main__":
    main()
