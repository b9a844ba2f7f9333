"""Put a secret that a stream gave out a few letters at a time back together, so that redaction can find it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from replaybox._cassette.secrets import Secrets
from replaybox._sandbox.model.log import Record
from replaybox._sandbox.model.replies import EVENT, parse

_STREAMED = frozenset(
    {"arguments", "content", "delta", "partial_json", "reasoning", "reasoning_content", "response", "text", "thinking"}
)
_WHICH_TEXT = ("type", "index", "item_id", "content_index", "summary_index")


def rejoin_secrets(answer: Record, secrets: Secrets) -> Record:
    """The answer, with each streamed text that holds a secret moved whole into its first event."""
    if "text" not in answer:
        return answer
    events = {found.start(): parse(found[1]) for found in EVENT.finditer(answer["text"])}
    texts: dict[str, list[tuple[int, Record, str]]] = defaultdict(list)
    for start, event in events.items():
        for path, holder, name in _fragments(event, ""):
            texts[path].append((start, holder, name))
    changed = set()
    for fragments in texts.values():
        whole = "".join(holder[name] for _, holder, name in fragments)
        if len(fragments) > 1 and secrets.conceal(whole) != whole:
            for start, holder, name in fragments:
                holder[name], whole = whole, ""
                changed.add(start)
    if not changed:
        return answer

    def rewrite(found: Any) -> str:
        line: str = found[0]
        if found.start() not in changed:
            return line
        return line.replace(found[1].rstrip(), msgspec.json.encode(events[found.start()]).decode())

    return {**answer, "text": EVENT.sub(rewrite, answer["text"])}


def _fragments(value: Any, path: str) -> Iterator[tuple[str, Record, str]]:
    """Each piece of text in an event, under a path that the other pieces of that text share."""
    if isinstance(value, list):
        for item in value:
            yield from _fragments(item, path)
    elif isinstance(value, dict):
        # OpenAI gives a tool call's type only in its first event, where the arguments may begin.
        path += str([value[name] for name in _WHICH_TEXT if value.get(name, "function") not in ("function", None)])
        for name, item in value.items():
            if isinstance(item, str):
                if item and name in _STREAMED:
                    yield path + name, value, name
            else:
                yield from _fragments(item, path + name)
