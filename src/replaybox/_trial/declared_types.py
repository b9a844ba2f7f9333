"""Give the plain data of a trace the defaults and the types that its tool declares."""

import inspect
import json
from annotationlib import Format
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_type_hints
from weakref import WeakKeyDictionary

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from replaybox._cassette.lines import Line, value_in
from replaybox._cassette.lines import to_json as stored_json
from replaybox._trial.tool import Arguments, Tool
from replaybox._trial.tool_call import encode_arguments
from replaybox._values import Unstorable, decode, encode
from replaybox._values.reprs import data_in_repr

_adapters: WeakKeyDictionary[Tool, dict[str, TypeAdapter[Any] | None]] = WeakKeyDictionary()


class Misfit(ValueError):
    """A trace holds something that its tool, as it is declared, could not have taken or returned."""


def typed_arguments(tool: Tool, given: Arguments, *, strictly: bool = False) -> Arguments:
    """As a framework would pass them, defaults included. A loop of the user's own may pass on what does not fit."""
    arguments = dict(given)
    try:
        for name, adapter in _adapters_of(tool).items():
            if adapter and name in given:
                with suppress(*() if strictly else (ValidationError,)):
                    arguments[name] = adapter.validate_python(given[name])
        return tool.bind(arguments)
    except (TypeError, ValidationError) as error:
        raise Misfit(f"its arguments do not fit the tool: {str(error).partition('\n')[0]}") from None


def positional_by_name(tool: Tool, values: list[Any]) -> Arguments | None:
    """None if the tool does not take that many. A trace leaves out a method's object."""
    signatures = (inspect.signature(each, annotation_format=Format.FORWARDREF) for each in tool.functions[:1])
    parameters = (each for signature in signatures for each in signature.parameters.values())
    names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL and each.name not in ("self", "cls")]
    if len(values) > len(names):
        return None
    return {name: value for name, value in zip(names, values, strict=False) if name not in tool.hidden}


def typed_result(tool: Tool, value: Any, text: str) -> Any:
    """`value` is the likeliest reading of the `text` that the trace has, if it has any."""
    if not tool.rules.source or any(map(_yields, tool.functions)):
        raise Misfit("a trace does not hold what a generator or an endpoint gave, only what was made of it")
    if "return" not in (adapters := _adapters_of(tool)):
        return value
    if adapter := adapters["return"]:
        for is_strict in (True, False):
            for reading in _readings(value, text):
                with suppress(ValueError):
                    typed = adapter.validate_json(to_json(reading), strict=is_strict)
                    # Nothing checks what a function returns, so a mapping keeps the keys that its type does not list.
                    is_part = type(typed) is dict and is_strict and encode(typed) == _within(reading, typed)
                    return reading if is_part else typed
    raise Misfit("its result cannot be read as the type that the tool returns")


def retype(tool: Tool, line: Line) -> None:
    """Complete a line that was imported while its tool was not known."""
    with suppress(Misfit):  # Such a line answers no call, and the miss will show it.
        line.args = encode_arguments(tool, typed_arguments(tool, decode(line.args)))
    if line.result:
        try:
            typed = encode(typed_result(tool, value_in(line.result), line.traced or ""))
        except Unstorable as error:
            raise Misfit(str(error)) from None
        line.result = type(line.result)(stored_json(typed))
    line.traced = None


def _within(reading: Any, typed: dict[Any, Any]) -> Any:
    return {key: value for key, value in reading.items() if key in typed} if isinstance(reading, dict) else None


def _readings(value: Any, text: str) -> Iterator[Any]:
    yield value
    text = text or (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    yield text
    for read in (json.loads, data_in_repr):
        with suppress(ValueError, RecursionError):
            yield read(text)


def _yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _adapters_of(tool: Tool) -> dict[str, TypeAdapter[Any] | None]:
    """By parameter, and under "return". None stands for a type that cannot be made from JSON."""
    if tool not in _adapters:
        hints: dict[str, Any] = {}
        with suppress(NameError, TypeError, IndexError):
            hints = get_type_hints(tool.functions[0], format=Format.FORWARDREF, include_extras=True)
        _adapters[tool] = {name: _adapter(hint) for name, hint in hints.items() if name not in tool.hidden}
    return _adapters[tool]


def _adapter(hint: Any) -> TypeAdapter[Any] | None:
    with suppress(PydanticUserError, NameError):
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        return adapter if adapter.pydantic_complete else None
    return None
