"""Gate an agent on a staging backend that has no `setup`, and send it no write. A script stands in for the model.

sandbox record examples/staging --record-reads    # reads staging
sandbox eval examples/staging                     # passes, offline
AGENT=hasty sandbox eval examples/staging         # fails: it cancels the wrong subscription
"""

import json
import os
from urllib.request import Request, urlopen

import billing_api

from replaybox import Suite, Task, graders

API = billing_api.start()


def request(method, path):
    with urlopen(Request(API + path, method=method)) as response:
        return json.load(response)


def agent(trial):
    customer, plan = trial.prompt["customer"], trial.prompt["cancel"]
    owned = request("GET", f"/subscriptions?customer={customer}")
    matching = [id for id, each in owned.items() if each["plan"] == plan]
    if os.environ.get("AGENT") == "hasty" and trial.index % 2:
        matching = list(owned)[:1]
    if not matching:
        return f"You have no {plan} plan."
    path = f"/subscriptions/{matching[0]}"
    if request("GET", path)["status"] == "active":
        request("POST", f"{path}/cancel")
    return f"Your subscription is {request('GET', path)['status']}."


def simulate_cancel(state, id):
    state["subscriptions"][id]["status"] = "cancelled"
    return state["subscriptions"][id]


def cancels(id):
    return [graders.equals(f"subscriptions.{id}.status", "cancelled"), graders.only_changed(f"subscriptions.{id}")]


suite = Suite(
    "billing",
    agent,
    [
        Task("team", {"customer": "C1", "cancel": "team"}, cancels("S1")),
        Task("storage", {"customer": "C1", "cancel": "storage"}, cancels("S2")),
        Task("no-such-plan", {"customer": "C2", "cancel": "storage"}, graders.never("cancel")),
    ],
    world="staging",  # No task changes it, so all start in one state and share one cassette.
    snapshot=lambda task: {"subscriptions": request("GET", "/subscriptions")},
    http={
        "127.0.0.1:*": {},  # The API gets another port in every run.
        "GET /subscriptions/{id}": {"name": "look_up", "simulate": lambda state, id: state["subscriptions"][id]},
        "POST /subscriptions/{id}/cancel": {"name": "cancel", "never_run": True, "simulate": simulate_cancel},
    },
)
