"""The suite behind the cassette and the run beside it, which use every kind of line. Never record them again."""

import uuid
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

from replaybox import Suite, Task, tool

backend = {}


@dataclass
class Receipt:
    receipt_id: str
    amount: Decimal
    day: date
    reason: str


def reset(task):
    Path("live.log").touch()
    backend.update(polls=0, receipts=[])


@tool(read_only=True)
def status():
    backend["polls"] += 1
    return "ready" if backend["polls"] > 1 else "busy"


@tool(ignore="reason", volatile="receipt_id")
def refund(amount, reason):
    if amount > 100:
        raise ValueError("too much")
    backend["receipts"].append(Receipt(uuid.uuid4().hex, amount, date.today(), reason))
    return backend["receipts"][-1]


@tool(read_only=True)
def history(password):
    yield from ((receipt.day, {1: b"\xff"}) for receipt in backend["receipts"])


def agent(trial):
    trial.note("starting")
    while status() != "ready":
        pass
    receipt = refund(Decimal("12.50"), f"wording number {trial.index}")
    assert (receipt.amount, receipt.reason) == (Decimal("12.50"), f"wording number {trial.index}")
    if trial.index == 1:
        assert list(history("correct-horse-9")) == [(date(2026, 3, 16), {1: b"\xff"})]
    if trial.index == 2:
        refund(Decimal(500), "more")
    return receipt


def refunded(outcome):
    return outcome["receipts"] == [outcome.output]


suite = Suite(
    "archive",
    agent,
    [Task("order", "Refund it.", refunded)],
    setup=reset,
    snapshot=lambda task: {"receipts": backend["receipts"]},
    clock="2026-03-16T10:00:00Z",
)
