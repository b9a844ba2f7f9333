"""A stand-in for a model provider, for tests and examples. It is a script on loopback, not a language model.

It speaks OpenAI chat completions, OpenAI responses and Anthropic messages, streamed or not, so the real SDKs can talk
to it:

    def script(chat):
        return Call("get_order", order_id="A100") if not chat.results else f"It is {chat.results[-1]}."

    with ScriptedModel(script) as model:
        OpenAI(base_url=model.openai_url, api_key="none")
        Anthropic(base_url=model.url, api_key="none")

Ids are digests of the conversation and the reply, so equal conversations get equal bytes.
"""

from __future__ import annotations

import hashlib
import json
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

Json = dict[str, Any]


class Call:
    """A tool call for the model to make: `Call("get_order", order_id="A100")`."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        self.name = name
        self.arguments = arguments


@dataclass
class Reply:
    """A whole reply. A script may also return just text, a `Call`, a list of parallel calls or an HTTP status."""

    text: str = ""
    calls: list[Call] = field(default_factory=list)
    status: int = 200
    input_tokens: int = 10
    output_tokens: int = 5


@dataclass
class Message:
    """One message. `role` is "system", "user", "assistant" or "tool"."""

    role: str
    text: str


@dataclass
class Chat:
    """The conversation so far, the same for every provider. `request` is the body as it was sent."""

    messages: list[Message]
    tools: list[str]
    request: Json

    def texts(self, role: str) -> list[str]:
        return [message.text for message in self.messages if message.role == role]

    @property
    def system(self) -> str:
        return "\n".join(self.texts("system"))

    @property
    def prompt(self) -> str:
        """The latest message from the user."""
        return self.texts("user")[-1]

    @property
    def results(self) -> list[str]:
        """Every tool result so far, as the model was shown it."""
        return self.texts("tool")

    @property
    def turn(self) -> int:
        """How many times the model has replied in this conversation."""
        return len(self.texts("assistant"))


Step = Reply | str | Call | list[Call] | int
Script = Callable[[Chat], Step]


def steps(*replies: Step) -> Script:
    """A script that gives these replies in turn, and after them the tool results joined by " | "."""
    return lambda chat: replies[chat.turn] if chat.turn < len(replies) else " | ".join(chat.results)


class ScriptedModel:
    """Serves `script` on a free loopback port. `requests` lists the bodies received; `script` may be replaced."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.requests: list[Json] = []
        self._histories: dict[str, list[Message]] = {}
        self._errors: list[Exception] = []

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai_url = f"{self.url}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        if self._errors:
            raise self._errors[0]

    def _answer(self, path: str, request: Json) -> tuple[int, str, str]:
        """The status, content type and body for one request."""
        self.requests.append(request)
        endpoint = path.partition("?")[0].rpartition("/")[2]
        if endpoint not in _FORMATS:
            return _failure(404)
        chat = self._read(request)
        try:
            reply = _as_reply(self.script(chat))
        except Exception as error:
            traceback.print_exc()
            self._errors.append(error)
            return _failure(400)
        if reply.status != 200:
            return _failure(reply.status)

        said = repr((chat.messages, reply.text, [vars(call) for call in reply.calls]))
        digest = hashlib.sha256(said.encode()).hexdigest()[:12]
        build, stream = _FORMATS[endpoint]
        body = build(reply, digest) | {"model": request.get("model", "scripted")}
        history = [message for message in chat.messages if message.role != "system"]
        self._histories[body["id"]] = [*history, Message("assistant", reply.text)]
        if request.get("stream"):
            return 200, "text/event-stream", "".join(stream(body))
        return 200, "application/json", json.dumps(body)

    def _read(self, request: Json) -> Chat:
        system = request.get("system") or request.get("instructions")
        messages = [Message("system", _text(system))] if system else []
        # Both providers let a client send only what is new since an earlier reply.
        previous = request.get("previous_response_id") or (request.get("thread") or {}).get("previous_message_id")
        messages += self._histories.get(previous or "", [])
        items = request.get("messages") or request.get("input") or []
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            for message in _messages(item):
                # The responses format spreads one reply over several items.
                if messages and message.role == messages[-1].role == "assistant":
                    messages[-1] = Message("assistant", messages[-1].text + message.text)
                else:
                    messages.append(message)
        tools = [tool.get("function", tool).get("name") or tool["type"] for tool in request.get("tools") or []]
        return Chat(messages, tools, request)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    model: ScriptedModel


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, content_type, text = self.server.model._answer(self.path, request)
        body = text.encode()
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        # Without keep-alive a stopped server is really gone, and a client can move between event loops.
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def _as_reply(step: Step) -> Reply:
    match step:
        case str():
            return Reply(step)
        case int():
            return Reply(status=step)
        case Call():
            return Reply(calls=[step])
        case list():
            return Reply(calls=step)
        case Reply():
            return step
    raise TypeError(f"A script cannot reply with {step!r}")


def _failure(status: int) -> tuple[int, str, str]:
    error = {"type": "error", "error": {"type": "api_error", "message": f"scripted status {status}"}}
    return status, "application/json", json.dumps(error)


def _text(content: str | list[Json] | None) -> str:
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content or [])


def _messages(item: Json) -> list[Message]:
    if item.get("type") == "function_call_output":
        return [Message("tool", _text(item["output"]))]
    content = item.get("content")
    blocks = content if isinstance(content, list) else []
    results = [Message("tool", _text(block.get("content"))) for block in blocks if block["type"] == "tool_result"]
    if results and not _text(content):
        return results
    return [*results, Message(item.get("role", "assistant").replace("developer", "system"), _text(content))]


def _pieces(text: str) -> list[str]:
    return [text[start : start + 16] for start in range(0, len(text), 16)]


def _event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _completion(reply: Reply, digest: str) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": f"call_{digest}_{index}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for index, call in enumerate(reply.calls)
        ]
    return {
        "id": f"chatcmpl-{digest}",
        "object": "chat.completion",
        "created": 1,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if reply.calls else "stop"}],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
        },
    }


def _completion_stream(body: Json) -> Iterator[str]:
    def chunk(choices: list[Json], usage: Json | None = None) -> str:
        fields = {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(body | fields)}\n\n"

    (choice,) = body["choices"]
    deltas: list[Json] = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in _pieces(choice["message"]["content"] or "")]
    for index, call in enumerate(choice["message"].get("tool_calls", [])):
        parts = [call | {"function": call["function"] | {"arguments": ""}}]
        parts += [{"function": {"arguments": piece}} for piece in _pieces(call["function"]["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
    for delta in deltas:
        yield chunk([{"index": 0, "delta": delta, "finish_reason": None}])
    yield chunk([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
    yield chunk([], body["usage"])
    yield "data: [DONE]\n\n"


def _response(reply: Reply, digest: str) -> Json:
    output: list[Json] = []
    if reply.text or not reply.calls:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output.append({"type": "message", "id": f"msg_{digest}", "role": "assistant", "content": content})
    for index, call in enumerate(reply.calls):
        ids = {"id": f"fc_{digest}_{index}", "call_id": f"call_{digest}_{index}"}
        output.append({"type": "function_call", "name": call.name, "arguments": json.dumps(call.arguments), **ids})
    return {
        "id": f"resp_{digest}",
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        },
    }


def _response_events(body: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": body | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(body["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if item["type"] == "message":
            (part,) = item["content"]
            at |= {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            for piece in _pieces(part["text"]):
                yield "output_text.delta", at | {"delta": piece, "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        else:
            for piece in _pieces(item["arguments"]):
                yield "function_call_arguments.delta", at | {"delta": piece}
            yield "function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": body}


def _response_stream(body: Json) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_response_events(body)):
        yield _event(f"response.{kind}", sequence_number=number, **fields)


def _message(reply: Reply, digest: str) -> Json:
    content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text or not reply.calls else []
    for index, call in enumerate(reply.calls):
        content.append(
            {"type": "tool_use", "id": f"toolu_{digest}_{index}", "name": call.name, "input": call.arguments}
        )
    return {
        "id": f"msg_{digest}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "tool_use" if reply.calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def _message_stream(body: Json) -> Iterator[str]:
    usage = body["usage"]
    start = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield _event("message_start", message=body | start)
    for index, block in enumerate(body["content"]):
        if block["type"] == "text":
            empty: Json = {"text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in _pieces(block["text"])]
        else:
            empty = {"input": {}}
            pieces = _pieces(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield _event("content_block_start", index=index, content_block=block | empty)
        for delta in deltas:
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    ending = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage={"output_tokens": usage["output_tokens"]})
    yield _event("message_stop")


_FORMATS = {
    "completions": (_completion, _completion_stream),
    "responses": (_response, _response_stream),
    "messages": (_message, _message_stream),
}
