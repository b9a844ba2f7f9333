"""Apply the options that are functions of a call's arguments: `read_only`, `scope` and `match`.

The functions get the arguments as a cassette stores them, so a new call and a recorded one are always read alike.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from replaybox._errors import SandboxError, UserCodeError
from replaybox._validation import suggestion
from replaybox._values import Json, decode, encode

type Function = Callable[..., Any]


class ArgumentFunction:
    """A function that is given the arguments which it names."""

    def __init__(
        self, label: str, function: Function, parameters: Sequence[str] | None, hidden: Collection[str]
    ) -> None:
        """`parameters` are the tool's, if they are known. The function may not depend on the `hidden` ones."""
        self._label = label
        self._function = function
        self._hidden = hidden
        try:
            signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        except ValueError:  # Some built-in functions do not say, such as a pattern's `match`.
            signature = inspect.signature(lambda value, /: None)
        wanted = signature.parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted)
        named = [each for each in wanted if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._sources = {each: each.name for each in named}
        required = [each for each in named if each.default is each.empty]
        if parameters is not None:
            if len(required) == len(parameters) and not any(each.name in parameters for each in named):
                self._sources = dict(zip(required, parameters, strict=True))
            for name in (self._sources[each] for each in required):
                if name not in parameters:
                    raise SandboxError(
                        f"{label} takes {name!r}, which is not an argument. {suggestion(name, parameters)}"
                    )
        for name in self._sources.values():
            if name in hidden:
                raise SandboxError(f"{label} takes `{name}`, so that argument cannot be ignored.")

    def __call__(self, args: Mapping[str, Json], parts: Sequence[str]) -> Any:
        """An argument that the call lacks is looked for inside `parts`, and is otherwise None."""
        known: dict[str, Json] = {}
        for part in (*parts, None):
            inner = args if part is None else args.get(part)
            known.update(inner if isinstance(inner, Mapping) else {})
        values = {name: value for name, value in args.items() if self._takes_all and name not in self._hidden}
        keywords, positional = {name: decode(value, lenient=True) for name, value in values.items()}, []
        for each, name in self._sources.items():
            absent = None if each.default is each.empty else each.default
            value = decode(known[name], lenient=True) if name in known else absent
            if each.kind is each.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[each.name] = value
        return _run(self._label, args, lambda: self._function(*positional, **keywords))


class Computed:
    """One tool's functions. Two are equal if they have the same code, since a tool may be defined in each trial."""

    def __init__(
        self,
        tool: str,
        functions: Mapping[str, Function],
        match: Mapping[str, Function],
        parameters: Sequence[str] | None,
        hidden: Collection[str],
        parts: Sequence[str],
    ) -> None:
        """`parts` are the arguments that hold others, as the body of a request does."""
        self.names = (*functions, *(f"match.{name}" for name in match))
        self._tool = tool
        self._match = match
        self._parts = parts
        self._functions = {
            option: ArgumentFunction(f"Tool {tool}: `{option}`", function, parameters, hidden)
            for option, function in functions.items()
        }
        self._code = tuple(_code_of(each) for each in (*functions.values(), *match.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computed) and (self.names, self._code) == (other.names, other._code)

    def __hash__(self) -> int:
        return hash(self.names)

    def options(self, args: Mapping[str, Json]) -> dict[str, Any]:
        """The `read_only` and `scope` of one call, as far as they are computed."""
        found = {option: function(args, self._parts) for option, function in self._functions.items()}
        if "read_only" in found:
            found["read_only"] = bool(found["read_only"])
        if (scope := found.get("scope")) is not None:
            paths = tuple(scope) if isinstance(scope, Collection) and not isinstance(scope, str) else (scope,)
            if not all(isinstance(path, str) for path in paths):
                raise SandboxError(
                    f"Tool {self._tool}: `scope` returned {scope!r:.80}. Return a path such as 'orders/7', "
                    "a list of paths, or None for everything."
                )
            found["scope"] = tuple(sorted(set(paths)))
        return found

    def matched(self, args: dict[str, Json]) -> dict[str, Json]:
        """The arguments as they are compared."""
        for name in self._match:
            args = self._converted(args, name, name)
        return args

    def _converted(self, data: dict[str, Json], path: str, name: str) -> dict[str, Json]:
        # None says that an argument was left out, and few functions would accept it.
        if (value := data.get(path)) is not None:
            convert, label = self._match[name], f"Tool {self._tool}: `match` for `{name}`"
            return {**data, path: _run(label, value, lambda: encode(convert(decode(value, lenient=True))))}
        head, _, rest = path.partition(".")
        inner = data.get(head)
        return {**data, head: self._converted(inner, rest, name)} if rest and isinstance(inner, dict) else data


def _code_of(function: object) -> object:
    with suppress(AttributeError):
        return function.__code__  # type: ignore[attr-defined]
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function)


def _run(label: str, given: object, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        raise UserCodeError(
            f"{label} raised {type(error).__name__} on {given!r:.200}: {error}. "
            "It must answer for whatever an agent may pass."
        ) from error
