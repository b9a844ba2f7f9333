"""Read which arguments a simulator takes, and refuse one that does not fit its tool."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

from replaybox._errors import SandboxError


class SimulatorParameters(NamedTuple):
    """The parameters of `fn(state, **arguments)`."""

    state: str
    """The name of the first, or nothing if no keyword could clash with it."""
    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """Raises `ValueError` for a function that cannot be called that way."""
        first, *rest = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values() or [None]
        if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
            raise ValueError("a simulator takes the state first, and then the tool's arguments: fn(state, order_id)")
        others = [each for each in rest if each]
        if any(each.kind is each.POSITIONAL_ONLY for each in others):
            raise ValueError("a simulator is given the tool's arguments by name, so only its state may precede a `/`")
        named = [each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        return cls(
            first.name if first.kind is first.POSITIONAL_OR_KEYWORD else "",
            tuple(each.name for each in named),
            tuple(each.name for each in named if each.default is each.empty),
            any(each.kind is each.VAR_KEYWORD for each in others),
        )

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def check(self, arguments: Collection[str], optional: Collection[str], label: str) -> None:
        """`arguments` are those of the tool. The simulator may leave out the `optional` ones."""
        state = "backend" if "state" in arguments else "state"
        fix = f"Write it as fn({', '.join([state, *arguments])})."
        if self.state in arguments:
            raise SandboxError(f"{label}: its simulator's first parameter gets the state, not `{self.state}`. {fix}")
        if unknown := [name for name in self.required if name not in arguments]:
            raise SandboxError(f"{label}: its simulator takes `{unknown[0]}`, which is not an argument. {fix}")
        if missing := [name for name in arguments if not (self.takes(name) or name in optional)]:
            raise SandboxError(f"{label}: its simulator does not take the argument `{missing[0]}`. {fix}")
