"""Write an HTTP call as its request and response, without the fields that only the recorder needs."""

import re

from replaybox._data.transcript import Call, call_text
from replaybox._reports.transcript import answer_text
from replaybox._values import Json, render
lazy from replaybox._integrations.http.bodies import BODY_FIELDS
lazy from replaybox._integrations.http.endpoints import INCIDENTAL, whole_url

_URL = re.compile(r"https?://")


def call_and_answer(call: Call) -> tuple[str, str]:
    """Any other call is written as in the terminal."""
    args = call.encoded_args
    method, url = args.get("method"), args.get("url")
    if isinstance(method, str) and isinstance(url, str) and _URL.match(url):
        result = call.answer.data().get("result") if call.answer else None
        response = result if isinstance(result, dict) and type(result.get("status")) is int else {}
        # A function may take a method and a URL too, but its name has no space and its answer no stored headers.
        if (" " in call.tool or "headers" in response) and isinstance(args.get("fields", {}), dict):
            sent = {name: args[name] for name in ("query", "headers", *BODY_FIELDS) if args.get(name, {}) != {}}
            request = f"{method} {whole_url(args)}{_parts(sent)}"
            named = request if " " in call.tool else f"{call.tool}: {request}"
            if not response:
                return named, answer_text(call.answer)
            got = {name: value for name, value in response.items() if name not in ("status", *INCIDENTAL)}
            return named, f"{response['status']}{_parts(got)}"
    return call_text(call.tool, args), answer_text(call.answer)


def _parts(fields: dict[str, Json]) -> str:
    return "".join(f" {name}={render(value)}" for name, value in fields.items())
