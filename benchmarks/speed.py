"""Measure replaybox beside its peers and its targets, in one run of about five minutes on an idle machine.

    python benchmarks/speed.py [PART...]

A PART is a module or a function of those that are listed in this file, such as `http_speed` or `size_speed.passwords`.
Needs the `benchmark` dependency group. Times are CPU time unless a row says otherwise. With RELEASED_PYTHON set to an
interpreter that has the first release, peak memory is measured beside that too.
"""

import importlib
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir

ASLEEP = "waiting.slow"
"""This part sleeps for two minutes, so it runs beside the others."""
TABLES = {
    "Waiting": ["waiting.turns", ASLEEP, "waiting.tasks"],
    "Beside other tools": [
        "function_speed.beside_agenttape",
        "http_speed.beside_cassetter",
        "harness_speed.evaluation",
    ],
    "Size and growth": [
        "size_speed.growing_state",
        "size_speed.large_state",
        "command_speed.large_answers",
        "function_speed.reworded_writes",
        "size_speed.passwords",
        "adapter_speed.parallel_calls",
        "import_speed.traces",
    ],
    "Commands": ["command_speed.many_tasks"],
}
ONLY_BY_NAME = [
    "adapter_speed.frameworks",
    "command_speed.long_trials",
    "command_speed.large_states",
    "command_speed.plugin",
    "function_speed.large_cassettes",
    "harness_speed.beside_inspect",
    "harness_speed.slow_model",
    "harness_speed.memory",
    "http_speed.beside_vcrpy",
    "mcp_speed.calls",
    "report_speed.reports",  # Needs `chromium` on PATH.
]


def rows_of(part):
    module, function = part.split(".")
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rows = list(getattr(importlib.import_module(module), function)())
    print(f"{part}: {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return rows


def start(part):
    """In a process of its own, as no part may see what another has imported or patched."""
    pool = ProcessPoolExecutor(1)
    measured = pool.submit(rows_of, part)
    measured.add_done_callback(lambda _: pool.shutdown(wait=False))
    return measured


def amount(value, unit):
    if unit != "s":
        return f"{value:.3g} {unit}"
    size = abs(value)
    return f"{value:.2f} s" if size >= 1 else f"{value * 1e3:.2f} ms" if size >= 1e-3 else f"{value * 1e6:.1f} µs"


def print_table(title, rows):
    print(f"\n### {title}\n\n| Measure | replaybox | Beside | Its figure | Its figure ÷ ours | Target |")
    print("|---|--:|---|--:|--:|--:|")
    for name, ours, beside, theirs, target, unit in rows:
        ratio = f"{theirs / ours:.2f}" if ours > 0 else "-"
        if target and theirs < target * ours:
            ratio = f"**{ratio}**"
        cells = name, amount(ours, unit), beside, amount(theirs, unit), ratio, f"{target:.2f}" if target else ""
        print(f"| {' | '.join(cells)} |")


def main(names):
    tables = TABLES | {"Others": ONLY_BY_NAME} if names else TABLES
    parts = [part for listed in tables.values() for part in listed]
    if unknown := set(names) - {name for part in parts for name in (part, part.partition(".")[0])}:
        sys.exit(f"{__doc__}\nThere is no part {', '.join(unknown)}. Choose from: {', '.join(parts)}")
    parts = [part for part in parts if not names or part in names or part.partition(".")[0] in names]
    results = {ASLEEP: start(ASLEEP)} if ASLEEP in parts else {}
    for part in parts:
        if part != ASLEEP:
            results[part] = start(part)
            results[part].exception()  # This waits. A part that fails does not cost the others' figures.
    failed = {part: error for part, result in results.items() if (error := result.exception())}
    for title, listed in tables.items():
        if rows := [row for part in listed if part in results and part not in failed for row in results[part].result()]:
            print_table(title, rows)
    if failed:
        raise BaseExceptionGroup(f"{', '.join(failed)} failed", list(failed.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
