"""Kill commands at random moments, and check that nothing is lost and no write is repeated.

    python benchmarks/kill_stress.py [KILLS] [SEED]

Each kill comes a random time after the suite has been imported, so that it lands in the work and not in start-up.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SUITE = """
import os
from replaybox import Suite, Task, tool

cart = []

def log(name, line):
    with open(name, "a") as file:
        print(line, file=file)

@tool(read_only=True, scope="prices")
def price(item):
    return {"item": item, "note": os.environ.get("NOTE", "old") * 3000}

@tool(scope="carts/{user}")
def add(user, item):
    log("writes.log", f"{user} {item}")
    cart.append(item)
    return item

def agent(trial):
    user = f"{trial.task.id}/{trial.index}"
    log("trials.log", user)
    for item in range(3):
        price(f"{user}/{item}"), add(user, item)

hooks = {"setup": lambda task: cart.clear(), "snapshot": lambda task: {"cart": cart}}
if os.environ.get("NO_SETUP"):
    hooks = {}
suite = Suite("shop", agent, [Task(f"t{n}", "", lambda outcome: len(outcome.writes) == 3) for n in range(5)], **hooks)
log("imported", "")
"""
TRIALS = ("-n", "6")
ALL_TRIALS = {f"t{task}/{index}" for task in range(5) for index in range(6)}


class Project:
    """A folder in which the command is run, and killed."""

    def __init__(self, root, env=None):
        self.root, self.env = root, env or {}
        self.killed = False

    def start(self, *arguments):
        (self.root / "imported").unlink(missing_ok=True)
        command = [sys.executable, "-m", "replaybox", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=self.root, env=os.environ | self.env, text=True, **pipes)
        while "." in arguments and process.poll() is None and not (self.root / "imported").exists():
            time.sleep(0.001)
        return process

    def run(self, *arguments, codes=(0,)):
        """Returns the seconds from the suite's import to the end."""
        process = self.start(*arguments)
        start = time.monotonic()
        output = process.communicate()[0]
        assert process.returncode in codes, f"{arguments} exited with {process.returncode}:\n{output}"
        return time.monotonic() - start

    def kill(self, fraction, *arguments):
        """Kill the command at that fraction of the time that it takes on a copy of the project."""
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(self.root, copy, dirs_exist_ok=True)
            seconds = Project(Path(copy), self.env).run(*arguments, codes=(0, 1, 3))
        with self.start(*arguments) as process:
            time.sleep(fraction * seconds * 0.8)
            self.killed = process.poll() is None
            process.kill()

    def lines(self, pattern):
        return [line for path in sorted(self.root.glob(pattern)) for line in path.read_text().split("\n")[:-1]]

    def answers(self):
        return {line for line in self.lines("cassettes/*/*.jsonl") if '"result"' in line}

    def resume(self, *flags, codes=(0,)):
        """Finish the killed run, if it got as far as starting, and check that no finished trial runs again."""
        if not (self.root / "run/run.json").exists():
            return
        stored = [json.loads(line) for line in self.lines("run/trials.jsonl")]
        finished = {f"{trial['task']}/{trial['index']}" for trial in stored if trial["verdict"] != "unresolved"}
        (self.root / "trials.log").write_text("")
        self.run("eval", ".", "--resume", "run", *flags, codes=codes)
        assert sorted(self.lines("trials.log")) == sorted(ALL_TRIALS - finished), "resume ran the wrong trials"


def record(project, fraction):
    project.kill(fraction, "record", ".", *TRIALS, "--out", "run")
    answers = project.answers()
    sent = set(project.lines("writes.log"))
    assert len(sent) - sum('"tool":"add"' in line for line in answers) <= 1, "answers other than the one in flight lost"
    project.resume("--record")
    project.run("record", ".", *TRIALS)
    assert answers <= project.answers(), "a stored answer was lost"
    project.run("eval", ".", *TRIALS)


def record_with_no_setup(project, fraction):
    project.env["NO_SETUP"] = "1"
    project.kill(fraction, "record", ".", *TRIALS, "--out", "run")
    project.resume("--record", codes=(0, 3))
    project.run("record", ".", *TRIALS, codes=(0, 3))
    assert max(Counter(project.lines("writes.log")).values()) == 1, "a write was repeated"


def evaluate(project, fraction):
    project.kill(fraction, "eval", ".", *TRIALS, "--out", "run")
    project.resume()


def fresh(project, fraction):
    project.env["NOTE"] = "new"
    project.kill(fraction, "record", ".", *TRIALS, "--fresh", "--out", "run")
    project.run("eval", ".", *TRIALS)
    if (project.root / "run/run.json").exists():
        project.resume("--record")
        assert not any("oldold" in line for line in project.answers()), "resume did not finish the fresh recording"


def update(project, fraction):
    project.env["NOTE"] = "new"
    before = len(project.answers())
    project.kill(fraction, "verify", ".", "--update")
    assert len(project.answers()) == before, "an answer was lost"
    project.run("eval", ".", *TRIALS)


def prune(project, fraction):
    project.run("eval", ".", "-n", "2", "--out", "few")
    project.kill(fraction, "prune", ".", "--run", "few", "--write")
    project.run("eval", ".", "-n", "2")


FROM_SCRATCH = (record, record_with_no_setup)
SCENARIOS = (*FROM_SCRATCH, evaluate, fresh, update, prune)


def play(scenario, fraction, folder):
    """Returns whether the command was still running when the kill came."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "pyproject.toml").touch()
    Path(folder, "suite.py").write_text(SUITE)
    project = Project(Path(folder))
    if scenario not in FROM_SCRATCH:
        project.run("record", ".", *TRIALS)
    scenario(project, fraction)
    return project.killed


if __name__ == "__main__":
    kills = int(sys.argv[1]) if sys.argv[1:] else 200
    chance, landed = random.Random(sys.argv[2] if sys.argv[2:] else None), Counter()
    while landed.total() < kills:
        scenario = min(SCENARIOS, key=lambda each: landed[each.__name__])
        with tempfile.TemporaryDirectory() as folder:
            landed[scenario.__name__] += play(scenario, chance.random(), folder)
    print(f"{landed.total()} kills, nothing lost or repeated:", dict(landed))
