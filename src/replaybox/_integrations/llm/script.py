"""Hold a trial to the steps of a stored one, for `repro` and `--resume`.

Model requests are answered from the stored exchanges for as long as the agent retraces those steps.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable
from hashlib import blake2b
from itertools import islice
from typing import Any

import msgspec

from replaybox._cassette.rules import Query, Rules
from replaybox._data.transcript import Call
from replaybox._integrations.llm.log import Record, shared_length, whole_requests
from replaybox._redaction.secrets import PLACEHOLDER
from replaybox._trial.running_trial import RunningTrial
from replaybox._values.diff import differences, dotted

ONE_WAY = "one_way"
"""Marks an exchange in which a live host took something, and answered with no content."""
_CANDIDATES = 32
"""How far ahead in the script a request that arrives out of order, and not verbatim, is looked for."""
_DIFFERENCES_SHOWN = 5
_CONTEXT = 60


def fingerprint(request: Record) -> bytes:
    return blake2b(msgspec.json.encode(request, order="sorted"), digest_size=16).digest()


class Script:
    """The steps of a stored trial. With `then_live`, the new trial may go on live once it has retraced them."""

    def __init__(self, exchanges: list[Any], then_live: bool, calls: Iterable[Call] = ()) -> None:
        self.exchanges = exchanges
        """The model's requests and answers."""
        self.then_live = then_live
        self.played = 0
        self._calls = list(calls)

    def unretraced(self, made: list[Call], rules: dict[str, Rules]) -> Call | None:
        """The first stored call that the new trial did not make among its first ones.

        Parallel calls may arrive in another order, and ignored values (a fresh idempotency key) may differ.
        """

        def identity(call: Call) -> object:
            return Query(call.tool, call.encoded_args, rules.get(call.tool) or Rules()).identity

        # Calls that ran beside a missed one were never stored, and may now come before it.
        window = made if self.exchanges else made[: len(self._calls) + sum(not call.write for call in made)]
        available = Counter(map(identity, window))
        for call in self._calls:
            available[identity(call)] -= 1
            if available[identity(call)] < 0:
                return call
        return None


class Playback:
    """Finds the stored exchange for each model request of one trial."""

    def __init__(self, trial: RunningTrial, script: Script) -> None:
        self._trial = trial
        self._script = script
        self._unplayed = dict(enumerate(whole_requests(script.exchanges)))
        # A request that told the agent nothing, such as a log, may differ, and come more or less often.
        one_way = [index for index in self._unplayed if script.exchanges[index].get(ONE_WAY)]
        self._one_way = {_address(self._unplayed.pop(index)): script.exchanges[index] for index in one_way}
        script.played += len(one_way)
        self._by_request: dict[bytes, deque[int]] = {}
        for index, request in self._unplayed.items():
            self._by_request.setdefault(fingerprint(request), deque()).append(index)

    def take(self, request: Record) -> Record | None:
        """The stored exchange that answers a request, or None if it is to go live. Any other request is drift."""
        request = self._trial.secrets.conceal(request)
        index = self._find(request)
        if index is None:
            if (stored := self._one_way.get(_address(request))) is not None:
                return None if self._script.then_live else dict(stored)
            if self._script.then_live and all(map(self._goes_live, self._unplayed)):
                return None
            self._trial.stop("drift", self._explain(request))
        del self._unplayed[index]
        self._script.played += 1
        return None if self._goes_live(index) else self._script.exchanges[index]

    def _goes_live(self, index: int) -> bool:
        """What failed or was never answered in the end is what a resumed trial is there to ask again."""
        return self._script.then_live and bool(self._script.exchanges[index].get("unsettled"))

    def _find(self, request: Record) -> int | None:
        same = self._by_request.get(fingerprint(request), deque())
        while same:
            if (index := same.popleft()) in self._unplayed:
                return index
        for index, stored in islice(self._unplayed.items(), _CANDIDATES):
            if all(_differs_only_in_secrets(before, after) for _, before, after in differences(stored, request)):
                return index
        return None

    def _explain(self, request: Record) -> str:
        if not self._unplayed:
            count = len(self._script.exchanges)
            return f"the agent made model request {count + 1}, but the stored trial made only {count}"
        found = {
            index: list(differences(stored, request)) for index, stored in islice(self._unplayed.items(), _CANDIDATES)
        }
        index = min(found, key=lambda each: len(found[each]))
        lines = [
            f"  {dotted(path).removeprefix('json.')}: {_contrast(before, after)}"
            for path, before, after in found[index]
        ]
        if len(lines) > _DIFFERENCES_SHOWN:
            lines[_DIFFERENCES_SHOWN:] = [f"  and {len(lines) - _DIFFERENCES_SHOWN} more"]
        return "\n".join([f"model request {index + 1} differs from the stored trial's:", *lines])


def _address(request: Record) -> tuple[object, ...]:
    return request.get("method"), request.get("host"), request.get("path")


def _differs_only_in_secrets(stored: Any, now: Any) -> bool:
    """This run may lack a secret, or not yet know that a value is one."""
    if not (isinstance(stored, str) and isinstance(now, str)):
        return False
    return re.fullmatch(r"\S*".join(map(re.escape, PLACEHOLDER.split(stored))), now) is not None


def _contrast(stored: Any, now: Any) -> str:
    before, after = repr(stored), repr(now)
    first = shared_length(before, after)
    start = max(first - _CONTEXT, 0)

    def excerpt(text: str) -> str:
        end = first + 2 * _CONTEXT
        return f"{'...' if start else ''}{text[start:end]}{'...' if len(text) > end else ''}"

    return f"was {excerpt(before)}, is now {excerpt(after)}"
