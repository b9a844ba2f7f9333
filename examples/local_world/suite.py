"""A local world: each trial works on its own files, database and state. The agent is scripted; no model runs here.

sandbox eval examples/local_world
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from replaybox import Suite, Task, current_trial, tool


@tool(always_run=True, read_only=True)
def read_inbox() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted((current_trial().dir / "inbox").iterdir())}


@tool(always_run=True)
def book_expense(receipt: str, item: str, amount: float) -> None:
    trial = current_trial()
    with closing(sqlite3.connect(trial.dir / "books.db")) as books, books:
        books.execute("CREATE TABLE IF NOT EXISTS expenses (item TEXT, amount REAL)")
        books.execute("INSERT INTO expenses VALUES (?, ?)", (item, amount))
    (trial.dir / "inbox" / receipt).rename(trial.dir / f"booked-{receipt}")
    trial.state["budget"] -= amount


def agent(trial):
    for receipt, text in read_inbox().items():
        item, amount = text.split(",")
        book_expense(receipt, item, float(amount))
    return "The receipts are booked."


def booked(outcome):
    assert outcome["expenses"] == [{"item": "Paper", "amount": 12.5}, {"item": "Train ticket", "amount": 48.0}]
    return outcome["budget"] == 39.5, f"the budget is {outcome['budget']}"


def inbox_emptied(outcome):
    left = [name for name in outcome.files if name.startswith("inbox/")]
    return not left, f"still in the inbox: {left}"


suite = Suite(
    "local_world",
    agent,
    [
        Task(
            "book-receipts",
            "Book the receipts in my inbox.",
            [booked, inbox_emptied],
            state={"budget": 100.0},
            files=Path(__file__).parent / "workspace",
        )
    ],
)
