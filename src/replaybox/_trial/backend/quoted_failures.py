"""Find a failure that a tool got past, but that is part of its answer all the same."""

import json
from collections.abc import Iterator
from contextlib import suppress

from replaybox._isolation.callers import Attempts
from replaybox._trial.backend.outage import outage_of, outage_response
from replaybox._trial.backend.refusals import Outage
from replaybox._trial.tool_call import ToolCall
from replaybox._trial.tool_result import ToolResult
from replaybox._values import describe
from replaybox._values.walk import leaves

_SHORTEST_QUOTE = 8
"""Shorter text could be in the answer by chance."""


def quoted_failure(attempts: Attempts, call: ToolCall, done: ToolResult) -> Outage | None:
    """A tool that makes several requests may pass on the error of one, though a later one succeeds."""
    failures: list[tuple[object, Outage]]
    failures = [(each, outage) for each in attempts.overcome if (outage := outage_of(each))]
    failures += [(each, outage) for each in attempts.earlier_responses if (outage := outage_response(each))]
    if not failures:
        return None
    # The agent may be reporting a failure of its own, which the tool only repeats.
    answer, given = json.dumps(describe(done.result)), json.dumps(call.record.encoded_args)
    answered = [each for each in (*attempts.earlier_responses, *attempts.endings) if not outage_response(each)]
    innocent = {quote for each in answered for quote in _quotes(each)}
    for failure, outage in failures:
        quotes = (quote for quote in set(_quotes(failure)) - innocent if len(quote) >= _SHORTEST_QUOTE)
        if any(quote in answer and quote not in given for quote in quotes):
            return outage
    return None


def _quotes(ending: object) -> Iterator[str]:
    """How an exception or the body of a response would show in an answer's JSON: whole, or by one of its sentences."""
    body = getattr(ending, "_content", None) or getattr(ending, "_body", None)
    texts = [body.decode(errors="replace")] if isinstance(body, bytes) else []
    with suppress(ValueError):
        if isinstance(parsed := json.loads(texts[0]) if texts else None, dict):
            yield json.dumps(parsed)
            texts += [leaf for _, leaf, _ in leaves(parsed) if isinstance(leaf, str) and " " in leaf]
    texts += [str(ending)] if isinstance(ending, BaseException) else []
    yield from (json.dumps(text)[1:-1] for text in texts)
