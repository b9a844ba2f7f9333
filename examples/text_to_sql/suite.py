"""An agent that reads and writes with its own SQL. Each trial has its own PostgreSQL database, so nothing can miss.

    sandbox eval examples/text_to_sql

The model is a scripted stand-in (`straying_sql`) that errs in some trials; for a real one, use `OpenAI()`.
"""

import json
from pathlib import Path

import psycopg
from openai import OpenAI
from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import DBAPIError
from straying_sql import server

from replaybox import Suite, Task, current_trial, graders, postgres, tool

client = OpenAI(base_url=server.openai_url, api_key="none")
# One engine for all trials. It asks for the trial's database at each connection, and keeps none open.
engine = create_engine(
    "postgresql+psycopg://", creator=lambda: psycopg.connect(current_trial().database), poolclass=NullPool
)


@tool(always_run=True)
def run_sql(query: str) -> str:
    """Run one PostgreSQL statement on the tables customers, orders and refunds."""
    try:
        with engine.begin() as connection:
            result = connection.exec_driver_sql(query, execution_options={"no_parameters": True})
            if not result.returns_rows:
                return f"{result.rowcount} rows changed"
            return json.dumps([row._asdict() for row in result.fetchmany(50)], default=str)
    except DBAPIError as error:
        return f"Error: {error.orig}"


PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
TOOLS = [
    {"type": "function", "function": {"name": "run_sql", "description": run_sql.__doc__, "parameters": PARAMETERS}}
]


def agent(trial):
    history = [{"role": "user", "content": trial.prompt}]
    while True:
        reply = client.chat.completions.create(model="analyst", messages=history, tools=TOOLS, seed=trial.seed)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        history.append(message.to_dict())
        for call in message.tool_calls:
            result = run_sql(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})


def told_the_revenue(outcome):
    return "700.00" in outcome.output, f"it said {outcome.output}"


def refunded_once(outcome):
    return [(row["order_id"], row["amount"]) for row in outcome["refunds"]] == [(12, 30)]


suite = Suite(
    "text_to_sql",
    agent,
    [
        Task(
            "revenue",
            "What was our revenue in the last 30 days, without refunded orders?",
            [told_the_revenue, graders.only_changed()],
            kind="capability",
        ),
        Task(
            "refund",
            "Refund order 12.",
            [
                graders.equals("orders.12.status", "refunded"),
                refunded_once,
                graders.only_changed("orders.12", "refunds"),
            ],
            kind="capability",
        ),
    ],
    database=postgres(Path(__file__).parent / "seed.sql"),
    clock="2024-05-15T12:00:00Z",
)
