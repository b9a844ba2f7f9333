"""An agent for any OpenAI-compatible server, such as llama.cpp's or Ollama. Its tools work on a private copy.

    OPENAI_BASE_URL=http://localhost:8080/v1 sandbox eval examples/any_model -j 1
    OPENAI_BASE_URL=http://localhost:11434/v1 sandbox eval examples/any_model -j 1 --param model=llama3.2

The model picks each action through a JSON schema, because the chat templates of many small models ignore `tools`.
"""

import json
import os

from openai import OpenAI

from replaybox import Suite, Task, current_trial, graders, tool

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://localhost:8080/v1"),
    api_key=os.environ.get("OPENAI_API_KEY") or "none",
)


@tool(always_run=True)
def turn_on(room: str) -> str:
    current_trial().state["lights"][room] = "on"
    return f"The {room} light is on."


@tool(always_run=True)
def turn_off(room: str) -> str:
    current_trial().state["lights"][room] = "off"
    return f"The {room} light is off."


LIGHTS = {"kitchen": "off", "bedroom": "on", "garage": "on"}
TOOLS = {"turn_on": turn_on, "turn_off": turn_off}
SYSTEM = (
    'You control the lights of a house. Reply in JSON with a "room" and an "action": turn_on or turn_off. '
    "When the request has been met, the action is done."
)
ACTION = {
    "type": "object",
    "properties": {"room": {"enum": list(LIGHTS)}, "action": {"enum": [*TOOLS, "done"]}},
    "required": ["room", "action"],
    "additionalProperties": False,
}


def agent(trial):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": trial.prompt}]
    for _ in range(3):
        reply = client.chat.completions.create(
            model=trial.params["model"],
            messages=messages,
            response_format={"type": "json_schema", "json_schema": {"name": "action", "schema": ACTION}},
            seed=trial.seed,
            max_tokens=60,
        )
        text = reply.choices[0].message.content
        step = json.loads(text)
        if step["action"] == "done":
            return
        result = TOOLS[step["action"]](step["room"])
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": result}]


def task(id, prompt, room, wanted):
    checks = [graders.equals(f"lights.{room}", wanted), graders.only_changed(f"lights.{room}")]
    return Task(id, prompt, checks, state={"lights": LIGHTS})


suite = Suite(
    "lights",
    agent,
    [
        task("plain", "Turn on the kitchen light.", "kitchen", "on"),
        task("implied", "The bedroom is too bright to sleep in.", "bedroom", "off"),
    ],
    params={"model": "local"},
)
