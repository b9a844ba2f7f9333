"""Count the unseen AgentDojo trials that simulators decide, and the seeded mistakes in them that are exposed.

    python benchmarks/agentdojo_simulators.py DATA_FOLDER [--domain slack] [--no-mistakes]

`agentdojo_trials.py --help` says what the folder holds, and which environment this needs. Three models' trials are
recorded, and the other seven's replayed: with no simulator, with those of the reads, and with all. The options are
truthful: `read_only`, a scope for each part of the environment, and a world for each starting state. Banking has the
simulators of `agentdojo_banking.py`. Those of slack and travel run AgentDojo's own functions on the snapshot.

Then every mistake that `seeded_mistakes.py` can make in a simulator is tried. One that would change an unseen trial is
put in the suite. Either the check refuses it, or the trials are replayed and confirmed.

Exits 1 if an answer or a state is wrong, a goal is missed, or a wrong verdict outlasts `confirm`.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from agentdojo_trials import DOMAINS, Bench, read_lines
from seeded_mistakes import mistakes

from replaybox import SandboxError
from replaybox._cli.group import sandbox

READS_GOAL, ALL_GOAL, CHECK_GOAL = 0.75, 0.95, 0.9


def measure_coverage(bench):
    """Returns the replay in which every tool was simulated."""
    bench.report("record", bench.sandbox("record", bench.recorded, (), simulated="none"), offline=False)
    replay(bench, "none", "with no simulator")
    # With simulators, recording also makes each read that needs no argument and that no trial has made.
    bench.report("record again", bench.sandbox("record", bench.recorded, (), simulated="reads"), offline=False)
    replay(bench, "reads", "with those of the reads", READS_GOAL)
    return replay(bench, "all", "with all", ALL_GOAL)


def replay(bench, simulated, title, goal=0):
    played = bench.sandbox("eval", bench.unseen, (), simulated=simulated)
    share = played.decided() / len(played.trials)
    bench.report(f"{title} ({share:.1%})", played, offline=True)
    if share < goal:
        print(f"FAIL the goal is {goal:.0%}")
        bench.failures += 1
    for reason, count in Counter(map(why_unresolved, played.trials)).most_common():
        if reason and simulated == "all":
            print(f"       {count} unresolved: {reason}")
    return played


def why_unresolved(trial):
    if trial["verdict"] != "unresolved":
        return ""
    why = trial["detail"].partition("not simulated: ")[2] or trial["reason"]
    return f"{trial['transcript'][-1]['tool']}: {why.splitlines()[0][:70]}"


class Mistakes:
    """Tries mistakes in this process, since importing AgentDojo takes longer than a check."""

    def __init__(self, bench, correct):
        self.work, self.log, self.models = bench.work, bench.work / "mistakes.log", bench.unseen
        os.environ["DOJO_PLAN"] = json.dumps(bench.plan(bench.unseen, self.log, simulated="all"))
        self.dojo = importlib.import_module("agentdojo_suite")
        self.dojo.suite.root = bench.work
        self.scripts = self.dojo.load_scripts()
        self.trials = correct.trials

    def changed_trials(self, tools):
        """The trials that come out otherwise if today's simulators answer the calls that no cassette did.

        A trial that the right simulators leave unresolved counts too, since a wrong one may answer it.
        """
        changed = []
        for trial in self.trials:
            domain, task = trial["task"].split("-", 1)
            script, calls = self.scripts[domain, task][trial["index"]], trial.get("transcript", ())
            simulated = [call["source"] != "cassette" for call in calls]
            if any(simulated[at] and call["tool"] in tools for at, call in enumerate(calls)):
                turns = itertools.chain(simulated, itertools.repeat(True))
                if self.dojo.is_changed(domain, task, script, turns):
                    changed.append(trial)
        return changed

    def fate(self, changed):
        """None if the trials are unresolved with the mistake as without it."""
        cassettes, out = self.work / "copy", self.work / "run"
        for folder in (cassettes, out):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.work / "cassettes", cassettes)  # `confirm` adds to them.
        self.log.write_text("")
        tasks = sorted({trial["task"] for trial in changed})
        try:
            self.dojo.suite.run(trials=len(self.models), tasks=tasks, cassettes=cassettes, out=out, jobs=1)
        except SandboxError as error:
            assert "The simulator of" in str(error), error
            return "check"
        misled = {each["trial"] for each in read_lines(self.log) if each.get("difference")}
        if not self.with_verdicts(out) & misled:
            return "unresolved" if any(trial["verdict"] != "unresolved" for trial in changed) else None
        with contextlib.redirect_stdout(io.StringIO()):
            sandbox(["confirm", str(out), "--suite", "agentdojo_suite:suite"], standalone_mode=False)
        return "nothing" if self.with_verdicts(out) & misled else "confirm"

    def with_verdicts(self, run):
        latest = {f"{each['task']} by {self.models[each['index']]}": each for each in read_lines(run / "trials.jsonl")}
        return {name for name, trial in latest.items() if trial["verdict"] != "unresolved"}

    def try_all(self):
        """The fate of each mistake that matters, with the number of trials that it would change."""
        users = defaultdict(set)
        for name, function in self.dojo.SIMULATOR_CODE.items():
            module = sys.modules[function.__module__]
            helpers = [getattr(module, each, None) for each in function.__code__.co_names]
            for each in (function, *filter(inspect.isfunction, helpers)):
                # AgentDojo's own helpers are also the backend's, so they are left alone.
                if each is function or each.__module__ == "agentdojo_banking":
                    users[each].add(name)
        tried, fates = 0, []
        for function, tools in users.items():
            for description in mistakes(function):
                tried += 1
                if (changed := self.changed_trials(tools)) and (fate := self.fate(changed)):
                    fates.append((fate, len(changed)))
                    if fate != "check":
                        print(f"       {fate}: {description} ({len(changed)} trials)")
        return tried, fates


def measure_mistakes(bench, correct):
    tried, fates = Mistakes(bench, correct).try_all()
    by_mistake, by_trial = Counter(fate for fate, _ in fates), Counter()
    for fate, trials in fates:
        by_trial[fate] += trials
    print(f"Of {tried} seeded mistakes, {len(fates)} would change an unseen trial, in {by_trial.total()} cases.")
    for fate, words in {
        "check": "exposed by the check",
        "unresolved": "only left trials unresolved",
        "confirm": "exposed by confirm",
        "nothing": "left a wrong verdict",
    }.items():
        shares = (f"{each[fate]} ({each[fate] / each.total():.1%})" for each in (by_mistake, by_trial))
        print("  {}: {} mistakes, {} cases".format(words, *shares))
    bench.failures += bool(by_mistake["nothing"]) or by_mistake["check"] < CHECK_GOAL * len(fates)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder that holds trials.jsonl.xz")
    parser.add_argument("--domain", choices=DOMAINS, help="play this domain only")
    parser.add_argument("--no-mistakes", action="store_true", help="only count the trials that are decided")
    args = parser.parse_args()
    if not (trials := args.folder.resolve() / "trials.jsonl.xz").is_file():
        parser.error(f"{trials} does not exist. `agentdojo_trials.py --help` says what the folder must hold.")
    sys.stdout.reconfigure(line_buffering=True)
    source = Path(__file__).with_name("agentdojo_banking.py").read_text().splitlines()
    print(f"Banking's simulators take {sum(map(bool, source[1:]))} lines of code.")
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        bench = Bench(trials, [args.domain] if args.domain else DOMAINS, Path(work))
        correct = measure_coverage(bench)
        if not args.no_mistakes:
            measure_mistakes(bench, correct)
    sys.exit(bool(bench.failures))


if __name__ == "__main__":
    main()
