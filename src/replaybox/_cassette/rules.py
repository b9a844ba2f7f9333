"""Read a call under its tool's rules: which arguments count, and what it can see or change.

Pure. Turning that into a key is in `history`.
"""

import re
from functools import lru_cache
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from replaybox._values import Json, canonical
from replaybox._values.walk import replaced

Scope = tuple[str, ...]
"""Path segments under a root: "" for the shared world, or a tool's name for what only that tool sees."""

EVERYTHING: tuple[Scope, ...] = (("",),)
SCOPE_FIELD = re.compile(r"\{([^{}]*)\}")
_ABSENT = object()


class Rules(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options of a tool that bear on keys and on comparing answers."""

    read_only: bool = False
    scope: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    volatile: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()
    ids: tuple[tuple[str, str | None], ...] = ()
    """Places in its arguments and answers, each with the field whose generated values it holds, or None."""
    incidental: tuple[str, ...] = ()
    """Top-level fields of a result that are never compared, such as HTTP headers."""
    parameters: tuple[str, ...] | None = None
    source: str = ""
    """Where the tool is defined, to tell apart tools that share a name."""
    computed: tuple[str, ...] = ()
    """The options that are functions of the arguments."""
    functions: Any = None
    """Those functions, as a `Computed`. They are not stored, so they are known only once the tool is."""

    def stored(self) -> Rules:
        return replace(self, functions=None) if self.functions else self


class Query(msgspec.Struct, eq=False, gc=False):
    """A call as the cassette sees it. The fields after `rules` are worked out from those before."""

    tool: str
    args: dict[str, Json]
    rules: Rules
    free: dict[str, Json] = {}
    """The values of ignored arguments."""
    matched: Any = None
    identity: tuple[str, bytes] = ("", b"")
    scopes: tuple[Scope, ...] = EVERYTHING

    def __post_init__(self) -> None:
        matched, rules = self.args, self.rules
        for name in rules.ignore:
            matched = _without(matched, name, self.free, name)
        if rules.functions:
            matched = rules.functions.matched(matched)
            rules = self.rules = replace(rules, **rules.functions.options(self.args))
        self.matched = matched
        self.identity = (self.tool, canonical(matched))
        if rules.scope is not None:
            fill = _split if rules.computed and "scope" in rules.computed else _fill
            self.scopes = tuple([fill(path, self.args) for path in rules.scope]) or ((self.tool,),)

    def overlaps(self, other: Query) -> bool:
        """Whether a write by one could change the other's answer."""
        # Compare segments, not text: "orders/1" is not a prefix of "orders/10".
        return any(a[: len(b)] == b[: len(a)] for a in self.scopes for b in other.scopes)

    def with_free(self, values: dict[str, Json]) -> Query:
        """The same call with other values for its ignored arguments."""
        return Query(self.tool, with_arguments(self.args, values), self.rules)


def with_arguments(args: dict[str, Json], values: dict[str, Json]) -> dict[str, Json]:
    """A copy with new values for some arguments that it has, which are named as `ignore` names them."""
    changes = {(name,) if name in args else tuple(name.split(".")): new for name, new in values.items()}
    return dict(replaced(args, changes))


def _without(data: dict[str, Json], path: str, free: dict[str, Json], name: str) -> dict[str, Json]:
    if path in data:
        data = data.copy()
        free[name] = data.pop(path)
        return data
    head, _, rest = path.partition(".")
    inner = data.get(head)
    return {**data, head: _without(inner, rest, free, name)} if rest and isinstance(inner, dict) else data


@lru_cache(maxsize=1024)
def _parse(template: str) -> list[list[str]]:
    """For each segment, literal text and field names in turn."""
    return [SCOPE_FIELD.split(segment) for segment in template.split("/") if segment]


def _split(path: str, args: dict[str, Json]) -> Scope:
    """A computed path is no template: its braces are an argument's own text."""
    segments = [segment for segment in path.split("/") if segment not in ("", ".")]
    return ("",) if ".." in segments else ("", *takewhile(lambda segment: segment != "*", segments))


def _fill(template: str, args: dict[str, Json]) -> Scope:
    segments = [""]
    for parts in _parse(template):
        text = parts[0]
        for position in range(1, len(parts), 2):
            value = _as_segment(args, parts[position])
            if value is None:
                # No single thing is named (None, a list, ".."), so the call may touch anything from here down.
                return tuple(segments)
            text += value + parts[position + 1]
        segments += [segment for segment in text.split("/") if segment not in ("", ".")]
    return tuple(segments)


def _as_segment(args: dict[str, Json], field: str) -> str | None:
    value: Any = args
    for name in field.split("."):
        value = value.get(name, _ABSENT) if isinstance(value, dict) else _ABSENT
    if isinstance(value, dict) and all(key.startswith("$") for key in value):
        inner = [part for key, part in value.items() if key != "$class"]
        value = inner[0] if len(inner) == 1 else _ABSENT
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int | float) or value in ("", "*") or ".." in str(value).split("/"):
        return None
    return str(value)
