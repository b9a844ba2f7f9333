"""Put a secret that a stream gave out a few letters at a time back together, so that redaction can find it."""

import re
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from replaybox._integrations.llm.frames import parse, read_frames
from replaybox._integrations.llm.log import Record
from replaybox._integrations.llm.replies import EVENT
from replaybox._redaction.secrets import Secrets

_STREAMED = {
    *("arguments", "completion", "content", "delta", "generation", "input", "outputText", "partial_json"),
    *("reasoning", "reasoning_content", "response", "text", "thinking"),
}
_WHICH_TEXT = ("type", "index", "item_id", "content_index", "contentBlockIndex", "summary_index")


def rejoin_secrets(answer: Record, secrets: Secrets) -> Record:
    """The answer, with each streamed text that holds a secret moved whole into its first event."""
    if "base64" in answer:
        return _concealed_in_frames(answer, secrets)
    if "text" not in answer:
        return answer
    events = {found.start(): parse(found[1]) for found in EVENT.finditer(answer["text"])}
    changed = _rejoin(events, secrets)
    if not changed:
        return answer

    def rewrite(found: re.Match[str]) -> str:
        line = found[0]
        if found.start() not in changed:
            return line
        return line.replace(found[1].rstrip(), msgspec.json.encode(events[found.start()]).decode())

    return {**answer, "text": EVENT.sub(rewrite, answer["text"])}


def _concealed_in_frames(answer: Record, secrets: Secrets) -> Record:
    """Redaction cannot look into frames later, and would spoil their checksums."""
    frames = list(read_frames(b64decode(answer["base64"])))
    events = [frame.event for frame in frames]
    _rejoin(dict(enumerate(events)), secrets)
    if (concealed := secrets.conceal(events)) == events:
        return answer
    body = b"".join(frame._replace(event=event).written() for frame, event in zip(frames, concealed, strict=True))
    return {**answer, "base64": b64encode(body).decode()}


def _rejoin(events: dict[int, Any], secrets: Secrets) -> set[int]:
    """Change the events in place, and return the positions of those that changed."""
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
    return changed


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
