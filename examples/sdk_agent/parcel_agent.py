"""One agent, written with the OpenAI SDK and with Anthropic's. Its tools are plain HTTP, with no decorator."""

import json
import os
from urllib.parse import quote

import httpx2

SYSTEM = "You help with parcels. Look a parcel up first, and never redirect one that has been delivered."
TURNS = 8


class Parcels:
    def __init__(self, url):
        self.http = httpx2.Client(base_url=f"{url}/parcels")

    def look_up(self, parcel_id):
        return self.http.get(quote(parcel_id, safe="")).text

    def redirect(self, parcel_id, address):
        return self.http.patch(quote(parcel_id, safe=""), json={"address": address}).text


def _schema(*names):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": list(names)}


TOOLS = {
    "look_up": ("Get a parcel's status and address.", _schema("parcel_id")),
    "redirect": ("Send a parcel to another address.", _schema("parcel_id", "address")),
}


def run_with_openai(client, parcels, prompt):
    tools = [
        {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
        for name, (about, schema) in TOOLS.items()
    ]
    model = os.environ.get("OPENAI_MODEL", "gpt-5-mini")
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    for _ in range(TURNS):
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = getattr(parcels, call.function.name)(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError(f"No answer after {TURNS} turns.")


def run_with_anthropic(client, parcels, prompt):
    tools = [{"name": name, "description": about, "input_schema": schema} for name, (about, schema) in TOOLS.items()]
    model = os.environ.get("ANTHROPIC_MODEL", "claude-haiku-4-5")
    messages = [{"role": "user", "content": prompt}]
    for _ in range(TURNS):
        with client.messages.stream(
            model=model, system=SYSTEM, messages=messages, tools=tools, max_tokens=1000
        ) as stream:
            reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return "".join(block.text for block in reply.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": getattr(parcels, call.name)(**call.input)}
            for call in calls
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    raise RuntimeError(f"No answer after {TURNS} turns.")
