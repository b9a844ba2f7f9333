"""Measure the interval's coverage and the baseline gate's alarms on simulated agents with known pass rates.

python benchmarks/gate_simulation.py [--runs 2000]

Exits 1 if coverage is below 95%, or false alarms are above 5%, by more than the simulation's own noise.
"""

import argparse
import random
import time
from functools import cache
from itertools import product
from math import sqrt

from replaybox._scores.comparison import compare
from replaybox._scores.metrics import Tally
from replaybox._scores.scoring import score
from replaybox._scores.statistics import interval, mean_all_pass

dice = random.Random(0)
cached_interval = cache(interval)

SHAPES = {
    "all 0.99": lambda tasks: [0.99] * tasks,
    "all 0.95": lambda tasks: [0.95] * tasks,
    "all 0.875": lambda tasks: [0.875] * tasks,
    "all 0.5": lambda tasks: [0.5] * tasks,
    "spread": lambda tasks: [(i + 0.5) / tasks for i in range(tasks)],
    "solid or broken": lambda tasks: [0.0 if i % 8 == 1 else 1.0 for i in range(tasks)],
    "a few flaky": lambda tasks: [0.8 if i % 4 == 0 else 1.0 for i in range(tasks)],
}
SIZES = [(4, 4), (8, 1), (8, 4), (8, 8), (20, 3), (20, 8)]
TASKS = [1, 4, 16, 50]

# name, pass rates before, pass rates after, n, how many of the tasks are critical
GATES = [
    ("Identical, 0.99", [0.99] * 16, [0.99] * 16, 8, 0),
    ("Identical, 0.95", [0.95] * 16, [0.95] * 16, 8, 0),
    ("Identical, 0.7", [0.7] * 16, [0.7] * 16, 8, 0),
    ("Identical, 0.95, half critical", [0.95] * 16, [0.95] * 16, 8, 8),
    ("Identical, 0.8, half of 100 critical, n=20", [0.8] * 100, [0.8] * 100, 20, 50),
    ("14 at 1.0 and 2 at 0, then all at 0.875", [1.0] * 14 + [0.0] * 2, [0.875] * 16, 8, 0),
    ("One falls to 0, the rest stay at 0.95", [0.95] * 16, [0.0] + [0.95] * 15, 8, 0),
    ("One falls to 0.5, the rest stay at 1.0", [1.0] * 16, [0.5] + [1.0] * 15, 8, 0),
    ("One falls to 0.5, the rest stay at 1.0, n=20", [1.0] * 16, [0.5] + [1.0] * 15, 20, 0),
]


def passes(rate, n):
    return sum(dice.random() < rate for _ in range(n))


def run(rates, n, critical=0):
    counts = [passes(rate, n) for rate in rates]
    tallies = [Tally(f"t{i}", "critical" if i < critical else "regression", n, c, n - c) for i, c in enumerate(counts)]
    return score("simulated", "replay", tallies, k=8)


def coverage(rates, n, k, runs):
    truth = sum(rate**k for rate in rates) / len(rates)
    covered = 0
    for _ in range(runs):
        estimate = float(mean_all_pass([(n, passes(rate, n)) for rate in rates], k))
        low, high = cached_interval(estimate, estimate, (n,) * len(rates), k)
        covered += low <= truth <= high
    return covered / runs


def alarms(before, after, n, critical, runs):
    """The share of runs that fail the gate, and the share whose point value of pass^k is lower."""
    failed = lower = 0
    for _ in range(runs):
        old, new = run(before, n, critical), run(after, n, critical)
        failed += compare(old, new).gate == "failed"
        lower += new.pass_hat_k.low < old.pass_hat_k.low
    return failed / runs, lower / runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="simulated runs for each setting")
    runs = parser.parse_args().runs
    allowed = 0.05 + 3 * sqrt(0.05 * 0.95 / runs)

    covered = {
        f"{tasks} tasks, {shape}, n={n}, k={k}": coverage(SHAPES[shape](tasks), n, k, runs)
        for shape, tasks, (n, k) in product(SHAPES, TASKS, SIZES)
    }
    worst = min(covered, key=covered.get)
    print(f"Worst coverage of the 95% interval over {len(covered)} settings: {covered[worst]:.1%} ({worst})\n")
    sound = 1 - covered[worst] <= allowed

    print(f"{'16 tasks, n=k=8, true pass rates':48}{'alarms':>8}{'point value fell':>18}")
    for name, before, after, n, critical in GATES:
        failed, lower = alarms(before, after, n, critical, runs)
        print(f"{name:48}{failed:8.1%}{lower:18.1%}")
        sound &= before != after or failed <= allowed

    rates = [dice.random() ** 0.3 for _ in range(2000)]
    old, new = run(rates, 20, 500), run(rates, 20, 500)
    started = time.process_time()
    compare(old, new)
    print(f"\nComparing two runs of 2,000 tasks at n=20: {time.process_time() - started:.2f} s of CPU")
    return 0 if sound else 1


if __name__ == "__main__":
    raise SystemExit(main())
