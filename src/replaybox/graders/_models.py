"""Ready models for `judge`, over clients that the user has set up."""

from collections.abc import Callable
from inspect import iscoroutinefunction, unwrap
from typing import Any

from replaybox._errors import SandboxError


def openai_model(client: Any, model: str, **options: Any) -> Callable[[str], Any]:
    """A judge's model served by an OpenAI-compatible client, sync or async. `options` go into each request."""

    def text(reply: Any) -> str:
        choice = reply.choices[0]
        return _whole(choice.message.content or "", choice.finish_reason == "length")

    return _asking(client.chat.completions.create, {"model": model, **options}, text)


def anthropic_model(client: Any, model: str, **options: Any) -> Callable[[str], Any]:
    """A judge's model served by an Anthropic client, sync or async. `options` go into each request."""

    def text(reply: Any) -> str:
        written = "".join(block.text for block in reply.content if block.type == "text")
        return _whole(written, reply.stop_reason == "max_tokens")

    return _asking(client.messages.create, {"model": model, "max_tokens": 4096, **options}, text)


def _whole(text: str, cut_off: bool) -> str:
    if cut_off:
        raise SandboxError("The reply was cut off at the token limit. Raise the limit in the model's options.")
    return text


def _asking(create: Callable[..., Any], options: dict[str, Any], text: Callable[[Any], str]) -> Callable[[str], Any]:
    def request(prompt: str) -> Any:
        return create(messages=[{"role": "user", "content": prompt}], **options)

    async def ask(prompt: str) -> str:
        return text(await request(prompt))

    # Both SDKs hide an async `create` behind a plain wrapper that checks its arguments.
    return ask if iscoroutinefunction(unwrap(create)) else lambda prompt: text(request(prompt))
