"""Ways to talk to a scripted model, and to read what a trial kept of the conversation."""

import asyncio
import json
import urllib.request
from pathlib import Path

import aiohttp
import httpx
import httpx2
import openai
import requests

from replaybox import Suite, Task
from replaybox._data.transcript import Message
from replaybox._runs.folders import find_run

KEY = "sk-test-Zq81xT7mW4pL0vB3Zq81xT7mW4pL0vB3"
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "m", "messages": HELLO}


def gpt(model, retries=0):
    return openai.OpenAI(
        base_url=model.openai_url, api_key=KEY, max_retries=retries, http_client=openai.DefaultHttpxClient(verify=False)
    )


def ask(client, text="Hello"):
    reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])
    return reply.choices[0].message.content


def said(outcome):
    return [(event.role, event.text) if isinstance(event, Message) else event.tool for event in outcome.transcript]


def _read_with_async_httpx(url, body, then):
    async def read():
        async with httpx2.AsyncClient(verify=False) as client, client.stream("POST", url, json=body) as response:
            return [then(line) async for line in response.aiter_lines()]

    return asyncio.run(read())


def _read_with_aiohttp(url, body, then):
    async def read():
        async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
            return [then(line) async for line in response.content]

    return asyncio.run(read())


def _read_with_httpx(url, body, then):
    with httpx.stream("POST", url, json=body, verify=False) as response:
        return list(map(then, response.iter_lines()))


STREAMERS = {
    "httpx": _read_with_httpx,
    "httpx2-async": _read_with_async_httpx,
    "aiohttp": _read_with_aiohttp,
    "requests": lambda url, body, then: list(map(then, requests.post(url, json=body, stream=True).iter_lines())),
    "urllib": lambda url, body, then: list(map(then, urllib.request.urlopen(url, json.dumps(body).encode()))),
}


def event(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


def suite_of(agent, grader=lambda outcome: outcome.output == "ok", **options):
    suite = Suite("s", agent, [Task("t", "Hello", [grader])], **options)
    suite.root = Path.cwd()
    return suite


def stored(result):
    """The trials of the run that was just stored with `out="run"`."""
    return sorted(find_run("run").trials(), key=lambda record: record.index)


def converse(client, prompt, tools):
    messages = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": prompt}]
    while (reply := client.chat.completions.create(model="m", messages=messages).choices[0].message).tool_calls:
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return reply.content
