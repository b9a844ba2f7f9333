"""Take every suggestion that replaybox makes on real agent trials, and count what it then answers wrongly.

    python benchmarks/agentdojo_trials.py DATA_FOLDER [--domain slack]

The folder holds `trials.jsonl.xz`, which is not part of this project: the published runs of ten models on the banking,
slack and travel tasks of AgentDojo (ETH Zurich, MIT; suite v1, no injections). Each line has `domain`, `task`, `model`
and `calls`, and each call has `tool` and `args`. The real tools come from a package, which needs its own environment:

    uv venv /tmp/dojo && uv pip install --python /tmp/dojo agentdojo==0.1.35 -e .

The tools start with no options. A round records the trials of the file's first three models, replays those of the
others, and takes each edit that an unresolved trial suggests. Rounds go on until there is no new one. Every answer and
final state is compared with a direct run of the same calls, list order included. The one list that these tools make
from a set is an event's participants, and no published trial names any. Each command gets another hash seed, so an
order that does depend on the process shows as a difference.
Exits 1 if an answer or a state is wrong, replay uses the backend, or a trial breaks.
"""

import argparse
import itertools
import json
import lzma
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

SUITE = Path(__file__).with_name("agentdojo_suite.py")
DOMAINS = ["banking", "slack", "travel"]
RECORDED_MODELS = 3
EXAMPLES = 4
SNAPSHOT = "the snapshot"


class Edit(NamedTuple):
    """One suggested option of a tool, or of the suite if the target is the snapshot."""

    target: str
    option: str
    field: str = ""
    """The name to add to the option's list. An option that is a switch has none."""

    def __str__(self):
        return " ".join(self).strip()


class Played(NamedTuple):
    """What one command did: the lines of its `trials.jsonl`, and those of the suite's log."""

    trials: list[dict]
    events: list[dict]

    def logged(self, event):
        return [each for each in self.events if each["event"] == event]

    def decided(self):
        return sum(trial["verdict"] != "unresolved" for trial in self.trials)


def suggested_edits(advice):
    target = SNAPSHOT if advice.startswith(SNAPSHOT) else advice.partition(" ")[0]
    lists = re.findall(r"\b(ignore|volatile|unordered)=(\[\".*?\"\])", advice)
    edits = {Edit(target, option, field) for option, fields in lists for field in json.loads(fields)}
    if "is it read_only?" in advice:
        edits.add(Edit(target, "read_only"))
    return edits


def as_options(edits):
    """The edits as the `options` and `suite_options` of the suite's plan."""
    options = {}
    for target, option, field in sorted(edits):
        of_target = options.setdefault(target, {})
        of_target[option] = [*of_target.get(option, []), field] if field else True
    return {"suite_options": options.pop(SNAPSHOT, {}), "options": options}


def read_lines(path, opener=open):
    with opener(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


class Bench:
    """The rounds of one benchmark run, which share their cassettes."""

    def __init__(self, trials, domains, work, suite=SUITE):
        self.trials, self.domains, self.work, self.suite = trials, domains, work, suite
        models = list(dict.fromkeys(trial["model"] for trial in read_lines(trials, lzma.open)))
        self.recorded, self.unseen = models[:RECORDED_MODELS], models[RECORDED_MODELS:]
        self.commands = itertools.count(1)
        self.failures = 0

    def plan(self, models, log, edits=(), **more):
        plan = {"trials": str(self.trials), "domains": self.domains, "models": models, "log": str(log)}
        return plan | as_options(edits) | more

    def sandbox(self, verb, models, edits, *flags, **more):
        """Run the real command on the trials of these models."""
        number = next(self.commands)
        out, log = self.work / f"{number}-{verb}", self.work / f"{number}-{verb}.log"
        log.write_text("")
        env = os.environ | {
            "DOJO_PLAN": json.dumps(self.plan(models, log, edits, **more)),
            "PYTHONHASHSEED": str(number),
        }
        # With one trial at a time, the same trial is the first to record a call in every run.
        command = [sys.executable, "-m", "replaybox", verb, self.suite, "-n", len(models), "-j", 1, "--out", out]
        command += ["--cassettes", self.work / "cassettes", *flags]
        done = subprocess.run(map(str, command), cwd=self.work, env=env, capture_output=True, text=True)
        if done.returncode not in (0, 1, 3) or not (out / "result.json").exists():
            sys.exit(done.stdout + done.stderr)
        return Played(read_lines(out / "trials.jsonl"), read_lines(log))

    def report(self, title, played, *, offline):
        answers, states, backend = map(played.logged, ("answer", "state", "backend"))
        wrong_answers, wrong_states = ([each for each in kind if each["difference"]] for kind in (answers, states))
        misled = {each["trial"] for each in wrong_answers + wrong_states}
        broken = [trial for trial in played.trials if trial.get("cause", "") not in ("", "grader", "miss", "drift")]
        holds = not (misled or broken or (offline and backend)) and len(states) == played.decided()
        self.failures += not holds
        print(
            "ok  " if holds else "FAIL",
            f"{title}: {played.decided()} of {len(played.trials)} decided, {len(backend)} backend calls; wrong: "
            f"{len(wrong_answers)} of {len(answers)} answers, {len(wrong_states)} of {len(states)} states, "
            f"in {len(misled)} trials",
        )
        for wrong in (wrong_answers, wrong_states):
            by_place = {re.sub(r"\d+", "", each["difference"].partition(" is ")[0]): each for each in wrong}
            for each in list(by_place.values())[:EXAMPLES]:
                print(f"       {each['trial']}: {each['difference']}")
        for trial in broken[:EXAMPLES]:
            print(f"       {trial['task']}, trial {trial['index']}: {trial['cause']}: {trial.get('reason', '')}")

    def play_round(self, edits):
        """Record and replay with these edits, and count the advice of the trials that stay unresolved."""
        recording = self.sandbox("record", self.recorded, edits)
        self.report("record", recording, offline=False)
        replay = self.sandbox("eval", self.unseen, edits, "--replay")
        self.report("replay of unseen trials", replay, offline=True)
        unresolved = [trial for trial in recording.trials + replay.trials if trial["verdict"] == "unresolved"]
        return Counter(trial["advice"] for trial in unresolved if trial.get("advice"))

    def take_every_suggestion(self):
        """Play rounds until one suggests nothing new, and return the edits taken."""
        taken, new = set(), set()
        for number in itertools.count(1):
            print(f"Round {number}, {len(taken)} options taken. New: {', '.join(map(str, sorted(new))) or 'none'}")
            advice = self.play_round(taken)
            new = {edit for text in advice for edit in suggested_edits(text)} - taken
            if not new:
                break
            taken |= new
        # An edit in a wording that this script does not know would otherwise be skipped unnoticed.
        for text, count in advice.most_common():
            print(f"Advice {'already taken' if suggested_edits(text) else 'with no edit'}, {count} trials: {text}")
        return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that holds trials.jsonl.xz")
    parser.add_argument("--domain", choices=DOMAINS, help="play this domain only")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder to keep cassettes, runs and logs in")
    args = parser.parse_args()
    trials = args.folder.resolve() / "trials.jsonl.xz"
    if not trials.is_file():
        parser.error(f"{trials} does not exist. --help says what the folder must hold.")
    if not find_spec("agentdojo"):
        parser.error("agentdojo is not installed. --help says how to make an environment for it.")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists. Give --keep a new folder, so that the first round starts with no cassettes.")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.keep or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        bench = Bench(trials, [args.domain] if args.domain else DOMAINS, work)
        bench.take_every_suggestion()
    sys.exit(bool(bench.failures))


if __name__ == "__main__":
    main()
