"""Put a price on model requests, from the list that comes with genai-prices. Nothing here uses the network."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple
from urllib.parse import unquote

lazy from genai_prices import Usage
lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import Provider

from replaybox._integrations.llm.replies import Reply
from replaybox._isolation.clock import real_now
from replaybox._isolation.quick_imports import wrapt

_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/([^/]+?)(?::[a-z]\w+$|/)")
_FREE = re.compile(r"(count|compute)[-_]?tokens|/input_tokens|/moderations|/tokenize", re.IGNORECASE)
_OWNERS_OF_FORMATS = ("openai", "anthropic", "google", "aws")
"""A gateway may answer for any model in the format of one of these."""

# openai 2 takes httpx2 from `sys.modules` with no lock, and would fail a trial while another's price is importing it.
wrapt.register_post_import_hook(lambda _: import_module("httpx2"), "openai._httpx2")


class BilledRequest(NamedTuple):
    """A request that its provider charges for."""

    address: str
    model: str
    reply: Reply


class Price(NamedTuple):
    """What some requests cost."""

    dollars: float | None = None
    """None if there were no requests, or if any of them has no price."""
    unpriced: tuple[str, ...] = ()
    """The models of those that have none."""


def model_asked_for(path: str, body: Any) -> str | None:
    if isinstance(body, dict) and body.get("model"):
        return str(body["model"])
    in_path = _MODEL_IN_PATH.search(path)
    return unquote(in_path[1]) if in_path else None


def billed(address: str, body: Any, reply: Reply) -> list[BilledRequest]:
    """The answered request, unless it was free or used no model."""
    asked = model_asked_for(address, body) if body else None
    if _FREE.search(address) or not (asked or reply.input_tokens or reply.output_tokens):
        return []
    return [BilledRequest(address, reply.model or asked or "an unnamed model", reply)]


def price_of(requests: Iterable[BilledRequest]) -> Price:
    """Each request is priced by itself, since rates depend on its model and on the length of its input."""
    amounts, unpriced = [], set()
    for request in requests:
        if not (request.reply.input_tokens or request.reply.output_tokens):
            unpriced.add(f"{request.model} (no token counts)")
            continue
        try:
            amounts.append(_dollars(request))
        except LookupError, ValueError:
            unpriced.add(request.model)
    return Price(round(sum(amounts), 10) if amounts and not unpriced else None, tuple(sorted(unpriced)))


def _dollars(request: BilledRequest) -> float:
    prices, reply = get_snapshot(), request.reply
    try:
        host = prices.find_provider(None, None, request.address)
    except LookupError:
        host = None
    # Behind an unknown host the model's maker sets the price. As "litellm", a name may also be `maker/model`.
    provider, model = prices.find_provider_model(request.model, host, "litellm", None)
    readings = _readings(reply, [provider, *(prices.find_provider(None, id, None) for id in _OWNERS_OF_FORMATS)])
    usage = max(readings, key=lambda each: sum(map(bool, vars(each).values())))
    tier = {"service_tier": reply.service_tier} if reply.service_tier else None
    return float(model.calc_price(usage, provider, genai_request_timestamp=real_now(), price_context=tier).total_price)


def _readings(reply: Reply, providers: list[Provider]) -> Iterator[Usage]:
    """The ways to read the reply's counts that lose no token. The fullest tells cached and audio tokens apart."""
    yield Usage(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
    for provider in providers:
        for extractor in provider.extractors or ():
            with suppress(ValueError):
                _, usage = extractor.extract({"usage": reply.usage, "usageMetadata": reply.usage})
                if usage.input_tokens >= reply.input_tokens and usage.output_tokens >= reply.output_tokens:
                    yield usage
