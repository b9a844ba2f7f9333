"""Replay real agent trials, and count what is decided offline and what is answered wrongly.

    python benchmarks/airline.py SUITE_FOLDER

The folder holds the public tau-bench airline trials of gpt-4o (Sierra Research, MIT; 50 tasks, 4 trials each) as a
suite, which is not part of this project. Its `suite.py` plays the trials listed in TAU_PLAY, and logs to the file
TAU_LOG each `setup`, `snapshot` and `live` call, and `wrong` for each answer that differs from the real trial's.
Exits 1 if a figure is not what it must be.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

TRIALS = range(4)
PUBLISHED = [0.420, 0.273, 0.220, 0.200]
SCOPED = Path(__file__).with_name("airline_scoped.py")


class Bench:
    def __init__(self, folder, work):
        self.folder, self.work, self.failures = folder, work, 0

    def sandbox(self, verb, suite, cassettes, play, *flags, **env):
        """Run the real command, and return its scores and its log."""
        log, scores = self.work / "log", self.work / "scores.json"
        log.write_text("")
        scores.unlink(missing_ok=True)
        env |= {"TAU_PLAY": ",".join(map(str, play)), "TAU_LOG": str(log), "TAU_SUITE": str(self.folder)}
        command = [sys.executable, "-B", "-m", "replaybox", verb, suite, "-n", len(play), "--cassettes", cassettes]
        command += ["--json", scores, *flags]
        done = subprocess.run(map(str, command), cwd=self.work, env=os.environ | env, capture_output=True, text=True)
        if not scores.exists():
            sys.exit(done.stdout + done.stderr)
        self.printed = done.stdout
        return json.loads(scores.read_text()), Counter(log.read_text().split())

    def report(self, holds, text):
        self.failures += not holds
        print("ok  " if holds else "FAIL", text)

    def all_four(self):
        _, log = self.sandbox("record", self.folder, "all", TRIALS)
        self.report(not log["wrong"] and log["live"] <= 800, f"record all: {log['live']} live, {log['wrong']} wrong")
        _, log = self.sandbox("record", self.folder, "all", TRIALS)
        self.report(not log, f"record again: {log.total()} backend calls")
        scores, log = self.sandbox("eval", self.folder, "all", TRIALS, "--replay")
        curve = [[round(point["pass_hat_k"][end], 3) for point in scores["curve"]] for end in ("low", "high")]
        self.report(not log and curve == [PUBLISHED] * 2, f"replay: pass^1..4 {curve[0]}, {log.total()} backend calls")

    def held_out(self):
        totals = {"--replay": Counter(), "--record": Counter()}
        estimates = []
        for fourth in TRIALS:
            _, log = self.sandbox("record", self.folder, f"without{fourth}", [n for n in TRIALS if n != fourth])
            totals["--record"]["wrong"] += log["wrong"]
            estimates.append(int(re.search(r"about (\d+)%", self.printed)[1]))
            for mode, total in totals.items():
                scores, log = self.sandbox("eval", self.folder, f"without{fourth}", [fourth], mode)
                total.update(log, decided=scores["passed"] + scores["failed"], passed=scores["passed"], log=log.total())
        total = totals["--replay"]
        text = f"record three, replay the fourth: {total['decided']} of 200 decided, {total['log']} log lines"
        self.report(total["decided"] >= 103 and not total["log"], text)
        estimate, decided = sum(estimates) / len(estimates), total["decided"] / 2
        self.report(decided - 10 <= estimate <= decided, f"recording estimated {estimate:.1f}%, for {decided}%")
        total = totals["--record"]
        text = f"the same with --record: {total['decided']} decided, {total['passed']} passed, {total['wrong']} wrong"
        self.report((total["decided"], total["passed"], total["wrong"]) == (200, 84, 0), text)

    def scoped(self, size):
        """Every choice of `size` recorded trials, replaying the others. Counts are scaled to 200 trials."""
        totals, played = {"": Counter(), "guard": Counter()}, 0
        for recorded in itertools.combinations(TRIALS, size):
            listed, others = ",".join(map(str, recorded)), [n for n in TRIALS if n not in recorded]
            _, log = self.sandbox("record", SCOPED, f"scoped{listed}", recorded)
            totals[""]["wrong"] += log["wrong"]
            for guard, total in totals.items():
                scores, log = self.sandbox("eval", SCOPED, f"scoped{listed}", others, TAU_GUARD=guard and listed)
                total.update(log, decided=scores["passed"] + scores["failed"])
            played += scores["n"]
        alone, guarded = (round(total["decided"] * 200 / played) for total in totals.values())
        wrong, live = (sum(total[event] for total in totals.values()) for event in ("wrong", "live"))
        unfair = totals["guard"]["guard-failed-a-pass"] * 200 / played
        self.report(
            not wrong and not live and (size < 3 or alone >= 121),
            f"{size} recorded, of 200: scopes and stub decide {alone}, with the guard {guarded}; "
            f"{wrong} wrong; the guard fails {unfair:.1f} that really passed",
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(sys.argv[1]).resolve(), Path(work))
        bench.all_four()
        bench.held_out()
        for size in (1, 2, 3):
            bench.scoped(size)
    sys.exit(bool(bench.failures))
