"""Parcel tasks for both SDKs. An SDK whose API key is set talks to its provider; otherwise to a script on loopback."""

import os
import re
import sys
from pathlib import Path

import parcel_agent
import parcel_api
from anthropic import Anthropic
from openai import OpenAI

from replaybox import Suite, Task, graders

sys.path.append(str(Path(__file__).parents[1]))
from scripted_model import Call, ScriptedModel


def script(chat):
    parcel_id, address = re.match(r"Send (\w+) to (.+)\.", chat.prompt).groups()
    if not chat.results:
        return Call("look_up", parcel_id=parcel_id)
    if "delivered" in chat.results[0]:
        return f"{parcel_id} has already been delivered."
    return "Done." if chat.results[1:] else Call("redirect", parcel_id=parcel_id, address=address)


scripted = ScriptedModel(script).__enter__()
openai = OpenAI() if os.environ.get("OPENAI_API_KEY") else OpenAI(base_url=scripted.openai_url, api_key="none")
anthropic = Anthropic() if os.environ.get("ANTHROPIC_API_KEY") else Anthropic(base_url=scripted.url, api_key="none")
parcels = parcel_agent.Parcels(parcel_api.start())


def agent(trial):
    if "openai" in trial.task.tags:
        return parcel_agent.run_with_openai(openai, parcels, trial.prompt)
    return parcel_agent.run_with_anthropic(anthropic, parcels, trial.prompt)


CASES = {
    "redirect": ("Send P1 to 5 High Street.", graders.equals("P1.address", "5 High Street")),
    "too-late": ("Send P2 to 5 High Street.", graders.never("redirect")),
}

suite = Suite(
    "parcels",
    agent,
    [
        Task(f"{case}-{sdk}", prompt, [grader], tags=[sdk])
        for case, (prompt, grader) in CASES.items()
        for sdk in ("openai", "anthropic")
    ],
    cassettes="examples/sdk_agent/cassettes",
    setup=lambda task: parcel_api.reset(),
    snapshot=lambda task: parcel_api.parcels,
    http={
        "127.0.0.1:*": {},  # The API gets another port in every run.
        "GET /parcels/{id}": {"name": "look_up", "scope": "parcels/{id}"},
        "PATCH /parcels/{id}": {"name": "redirect", "scope": "parcels/{id}"},
    },
)
