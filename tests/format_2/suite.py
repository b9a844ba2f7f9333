"""The suite behind the cassette and the run beside it, which use edits and shared values. Never record them again."""

from pathlib import Path

from replaybox import Suite, Task, tool

MANUAL = "Descale the kettle monthly. " * 150
backend = {}


def reset(task):
    Path("live.log").touch()
    backend.update(stock={f"sku-{number:02}": 2 for number in range(0, 80, 2)}, sold=[])


@tool(read_only=True)
def manual(model):
    return MANUAL


@tool(ignore="reason")
def swap(old, new, reason):
    del backend["stock"][old]
    backend["stock"] = dict(sorted({**backend["stock"], new: 1}.items()))
    backend["sold"].append(old)
    return f"swapped: {reason}"


def agent(trial):
    assert manual("steel") == manual("glass") == MANUAL
    for number in range(0, 2 * trial.index + 1, 2):
        reason = f"wording number {trial.index}"
        assert swap(f"sku-{number:02}", f"sku-{number + 41}", reason) == f"swapped: {reason}"


def swapped_few(outcome):
    stock, sold = outcome["stock"], outcome["sold"]
    return list(stock) == sorted(stock) and len(stock) == 40 and len(sold) == sum(map((1).__eq__, stock.values())) < 3


suite = Suite(
    "archive",
    agent,
    [Task("order", "Swap them.", swapped_few)],
    setup=reset,
    snapshot=lambda task: backend,
    clock="2026-03-16T10:00:00Z",
)
