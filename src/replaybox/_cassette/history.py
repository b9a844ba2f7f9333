"""Key a call by the earlier writes that it can see.

Pure. A write's key is a 128-bit number, and what a call sees is the sum of the keys that overlap it. Sums do not
depend on order, so disjoint writes commute; overlapping ones do not, as the later key is made from the earlier.
A key costs the same however long the trial is.
"""

from collections.abc import Iterable
from hashlib import blake2b

from replaybox._cassette.rules import EVERYTHING, Query, Scope
from replaybox._redaction.names import Rule, rule_for
from replaybox._values import canonical

Identity = tuple[str, bytes]
ReadKey = tuple[Identity, int, int]
"""The call, what it sees, and how often this trial has asked it before."""
SnapshotKey = tuple[int]
Key = int | ReadKey | SnapshotKey

START: SnapshotKey = (0,)


class Ledger:
    """Sums of keys, filed by scope."""

    __slots__ = ("_at", "_under", "total")

    def __init__(self) -> None:
        self._at: dict[Scope, int] = {}
        self._under: dict[Scope, int] = {}
        self.total = 0

    @classmethod
    def of(cls, writes: Iterable[Query]) -> Ledger:
        """Counts these writes."""
        ledger = cls()
        for write in writes:
            ledger.add(write.scopes, 1)
        return ledger

    def add(self, scopes: tuple[Scope, ...], key: int) -> None:
        at, under = self._at, self._under
        self.total += key
        for scope in scopes:
            at[scope] = at.get(scope, 0) + key
            while scope:
                under[scope] = under.get(scope, 0) + key
                scope = scope[:-1]

    def seen(self, scopes: tuple[Scope, ...]) -> int:
        if scopes is EVERYTHING:
            return self._under.get(scopes[0], 0)
        total = 0
        for scope in scopes:
            total += self._under.get(scope, 0)
            while scope := scope[:-1]:
                total += self._at.get(scope, 0)
        return total


class History:
    """What one trial has done so far, as far as keys go."""

    __slots__ = ("_changes", "_first_uses", "_own_changes", "_repeats", "has_changes", "writes")

    def __init__(self) -> None:
        self.writes = Ledger()
        self.has_changes = False
        """Whether a read may see more than the writes."""
        self._changes = Ledger()
        self._own_changes: dict[Identity, int] = {}
        self._first_uses: dict[tuple[str, str, bytes], int] = {}
        self._repeats: dict[tuple[Identity, int], int] = {}

    def seen(self, query: Query) -> int:
        seen = self.writes.seen(query.scopes)
        if self.has_changes:
            # A poll does not see its own changes: they are the later answers under one key.
            seen += self._changes.seen(query.scopes) - self._own_changes.get(query.identity, 0)
        return seen

    def next_read(self, query: Query) -> ReadKey:
        seen = self.seen(query) if self.has_changes else self.writes.seen(query.scopes)
        asked = (query.identity, seen)
        repeat = self._repeats[asked] = self._repeats.get(asked, -1) + 1
        return (query.identity, seen, repeat)

    def forget_read(self, key: ReadKey) -> None:
        """Take back the latest read under `key`, which was cancelled before it had an answer."""
        if self._repeats[key[:2]] == key[2]:
            self._repeats[key[:2]] -= 1

    def write_key(self, query: Query) -> int:
        reuses = b""
        for use in _uses(query) if query.free else ():
            if first := self._first_uses.get(use):
                reuses += b"%b=%x," % (use[1].encode(), first)
        return _digest(query.identity, self.seen(query), reuses)

    def add_write(self, query: Query, key: int) -> None:
        self.writes.add(query.scopes, key)
        for use in _uses(query) if query.free else ():
            self._first_uses.setdefault(use, key)

    def add_change(self, query: Query, repeat: int) -> None:
        """A repeated read answered differently, so the world has moved as if written to."""
        key = _digest(query.identity, self.seen(query), b"changed at %d" % repeat)
        self.has_changes = True
        before = self._changes.seen(query.scopes)
        self._changes.add(query.scopes, key)
        own = self._own_changes.get(query.identity, 0)
        self._own_changes[query.identity] = own + self._changes.seen(query.scopes) - before

    def snapshot_key(self) -> SnapshotKey:
        return (self.writes.total + self._changes.total,)


def _uses(query: Query) -> list[tuple[str, str, bytes]]:
    # None is no value: two calls without an idempotency key do not share one.
    given = ((name, value) for name, value in sorted(query.free.items()) if value is not None)
    return [(query.tool, name, canonical(value)) for name, value in given if not is_credential(name)]


def is_credential(path: str) -> bool:
    """Every request repeats its credential, so that is no sign that one write is another's retry."""
    part, _, name = path.partition(".")
    return part in ("headers", "query") and (name == "authorization" or rule_for(name) is Rule.SECRET)


def _digest(identity: Identity, seen: int, detail: bytes) -> int:
    text = b"%b\0%b\0%x\0%b" % (identity[0].encode(), identity[1], seen, detail)
    return int.from_bytes(blake2b(text, digest_size=16).digest())
