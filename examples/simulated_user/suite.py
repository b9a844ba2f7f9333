"""A conversation of several turns, in which a second model plays the customer.

    sandbox record examples/simulated_user
    sandbox eval examples/simulated_user

Both models stay live in replay, so each trial has its own conversation. Only the tools are recorded. Here both are
scripted stand-ins (`scripted_dialogue`); for real ones, use `OpenAI()` and real model names.
"""

import json

from openai import OpenAI
from scripted_dialogue import server

from replaybox import Suite, Task, graders, tool

MAX_TURNS = 6
client = OpenAI(base_url=server.openai_url, api_key="none")
bookings = {}


@tool(read_only=True)
def get_booking(code: str) -> dict:
    """Look up a booking and the fee for cancelling it."""
    return bookings[code]


@tool
def cancel_booking(code: str) -> str:
    """Cancel a booking. Ask the customer first."""
    bookings[code]["status"] = "cancelled"
    return "cancelled"


TOOLS = {fn.__name__: fn for fn in (get_booking, cancel_booking)}
PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
SCHEMAS = [
    {"type": "function", "function": {"name": name, "description": fn.__doc__, "parameters": PARAMETERS}}
    for name, fn in TOOLS.items()
]


def support_replies(history):
    """The agent under test: call tools until there is something to say."""
    while True:
        message = client.chat.completions.create(model="support", messages=history, tools=SCHEMAS).choices[0].message
        history.append(message.to_dict())
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})


def conversation(trial):
    """The task's prompt is the customer's brief, which the agent never sees."""
    customer = [{"role": "system", "content": trial.prompt}, {"role": "user", "content": "How can I help?"}]
    support = []
    for _ in range(MAX_TURNS):
        said = client.chat.completions.create(model="customer", messages=customer, seed=trial.seed)
        text = said.choices[0].message.content
        if text == "DONE":
            break
        trial.note(f"customer: {text}")
        support.append({"role": "user", "content": text})
        reply = support_replies(support)
        trial.note(f"agent: {reply}")
        customer += [{"role": "assistant", "content": text}, {"role": "user", "content": reply}]
    return customer[-1]["content"]


def reset(task):
    bookings["K7"] = {"status": "booked", "fee": task.metadata["fee"]}


def cancelled(outcome):
    return outcome["K7"]["status"] == "cancelled"


BRIEF = "Cancel booking K7, but only if it is free. Say DONE when you have finished."
suite = Suite(
    "simulated-user",
    conversation,
    [
        Task("free-to-cancel", BRIEF, [cancelled], metadata={"fee": 0}),
        Task("backs-out", BRIEF, [graders.never("cancel_booking")], metadata={"fee": 80}),
    ],
    cassettes="examples/cassettes",
    setup=reset,
    snapshot=lambda task: bookings,
)
