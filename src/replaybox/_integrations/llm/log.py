"""Keep a trial's model requests without repeating the conversation in each.

An exchange is `{"request", "answer"?, "failure"?, "unsettled"?}`. A request that carries on an earlier one has
`"extends": {"exchange": index, "shared": {field: length}}` in place of the start of each list that they share,
and of each long text (length -1; redaction changes a text's length).
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

type Record = dict[str, Any]

_CONVERSATIONS = 8
"""How many interleaved conversations (sub-agents, a simulated user) are each stored only once."""
_SHORTEST_SHARED_TEXT = 64


class RequestShortener:
    """Remembers the latest requests, so that a new one can refer to the start that it shares with one of them."""

    def __init__(self) -> None:
        self._latest: deque[tuple[int, Record]] = deque(maxlen=_CONVERSATIONS)

    def shorten(self, index: int, request: Record) -> Record:
        """The form in which to store the request of exchange number `index`."""
        body = request.get("json")
        if not isinstance(body, dict):
            return request
        options = [(_shared(earlier, body), number, earlier) for number, earlier in self._latest]
        shared, number, earlier = max(options, key=lambda option: _items(option[0], body), default=({}, 0, {}))
        if shared and all(shared.get(name) == len(value) for name, value in earlier.items() if isinstance(value, list)):
            self._latest.remove((number, earlier))  # Carried on whole, so the new request takes its place.
        self._latest.append((index, body))
        if not shared:
            return request
        rest = {**body, **{name: body[name][length:] if length > 0 else "" for name, length in shared.items()}}
        return {**request, "json": rest, "extends": {"exchange": number, "shared": shared}}


def _items(shared: dict[str, int], body: Record) -> int:
    return sum(length if isinstance(body[name], list) else 1 for name, length in shared.items())


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the start that two sequences have in common."""
    return sum(takewhile(bool, map(eq, a, b, strict=False)))


def _shared(earlier: Record, body: Record) -> dict[str, int]:
    shared = {}
    for name, value in body.items():
        other = earlier.get(name)
        if isinstance(value, list) and isinstance(other, list):
            if length := shared_length(value, other):
                shared[name] = length
        elif isinstance(value, str) and len(value) >= _SHORTEST_SHARED_TEXT and value == other:
            shared[name] = -1
    return shared


def whole_requests(exchanges: list[Any]) -> Iterator[Record]:
    requests: list[Record] = []
    for exchange in exchanges:
        request = dict(exchange["request"])
        if extends := request.pop("extends", None):
            earlier, body = requests[extends["exchange"]]["json"], dict(request["json"])
            for name, length in extends["shared"].items():
                body[name] = earlier[name] if length < 0 else earlier[name][:length] + body[name]
            request["json"] = body
        requests.append(request)
        yield request
