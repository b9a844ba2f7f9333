"""Measure replaybox beside its peers, in one run.

    python benchmarks/speed.py [adapter] [command] [function] [harness] [http] [mcp] [report] [size]

Needs the `benchmark` dependency group, and `chromium` on PATH. Times are CPU time unless a row
says otherwise.
"""

import importlib
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PARTS = sorted(path.stem.removesuffix("_speed") for path in Path(__file__).parent.glob("*_speed.py"))


def measure(part):
    return list(importlib.import_module(f"{part}_speed").measure())


def amount(name, value):
    if "MB" in name:
        return f"{value:.3g} MB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.2f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} µs"


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    print("| Measure | replaybox | Beside | Its figure | Its figure ÷ ours |\n|---|--:|---|--:|--:|")
    for part in sys.argv[1:] or PARTS:
        with ProcessPoolExecutor(1) as own_process:  # No part may see what another has imported or patched.
            rows = own_process.submit(measure, part).result()
        for name, ours, peer, theirs in rows:
            print(
                f"| {name} | {amount(name, ours)} | {peer} | {amount(name, theirs)} | {theirs / ours:.2f} |", flush=True
            )
