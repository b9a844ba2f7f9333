"""Hold a trial to the steps of a stored one, for `repro` and `--resume`."""

from collections import Counter
from collections.abc import Iterable

from replaybox._cassette.rules import Query, Rules
from replaybox._data.transcript import Call
from replaybox._values import Json


class Script:
    def __init__(self, exchanges: list[Json], then_live: bool, calls: Iterable[Call] = ()) -> None:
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
