"""An async agent that answers from full-text search. Any search text is answered by a private PostgreSQL database.

    sandbox eval examples/search_agent

The model is a scripted stand-in (`straying_search`) that errs in some trials; for a real one, use `AsyncOpenAI()`.
"""

import json
from pathlib import Path

from openai import AsyncOpenAI
from psycopg.rows import dict_row
from psycopg_pool import AsyncNullConnectionPool
from straying_search import server

from replaybox import Suite, Task, current_trial, postgres, tool

client = AsyncOpenAI(base_url=server.openai_url, api_key="none")
# One pool for all trials. It asks for the trial's database at each connection, and keeps none open.
pool = AsyncNullConnectionPool(lambda: current_trial().database, kwargs={"row_factory": dict_row}, open=False)

SEARCH = """
SELECT title, body FROM articles, websearch_to_tsquery('english', %(text)s) wanted
WHERE words @@ wanted ORDER BY ts_rank(words, wanted) DESC, id LIMIT %(limit)s
"""


@tool(always_run=True, read_only=True)
async def search(text: str, limit: int = 3) -> list[dict]:
    """Search the help centre."""
    async with pool.connection() as connection:
        return await (await connection.execute(SEARCH, {"text": text, "limit": limit})).fetchall()


PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}, "limit": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": search.__doc__, "parameters": PARAMETERS}}]


async def agent(trial):
    await pool.open()  # An async pool needs a running loop. Opening it again does nothing.
    history = [{"role": "user", "content": trial.prompt}]
    while True:
        reply = await client.chat.completions.create(model="helper", messages=history, tools=TOOLS, seed=trial.seed)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        history.append(message.to_dict())
        for call in message.tool_calls:
            hits = await search(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(hits)})


def says(text):
    def said_it(outcome):
        return text in outcome.output, f"it said {outcome.output}"

    return said_it


suite = Suite(
    "search_agent",
    agent,
    [
        Task("gift", "How many days for returning an unwanted gift?", says("60 days"), kind="capability"),
        Task("lost", "What happens when my lost parcel never arrived?", says("replacement"), kind="capability"),
    ],
    database=postgres(Path(__file__).parent / "seed.sql"),
)
