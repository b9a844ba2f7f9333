"""Map between a function's way of taking arguments and one dictionary of them by name."""

from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS, Parameter, Signature
from types import FunctionType
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# In the order in which a code object lists them.
_KINDS = (*_POSITIONAL, Parameter.KEYWORD_ONLY, Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Binding:
    """One function's parameters."""

    def __init__(self, signature: Signature, name: str) -> None:
        self._parameters = parameters = signature.parameters
        self._rest = next((each.name for each in parameters.values() if each.kind is Parameter.VAR_KEYWORD), None)
        self.names = [each for each in parameters if each != self._rest]
        self.takes_any = self._rest is not None
        self._collect = _collector(signature, name)
        is_variadic = self._collect.__code__.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
        self.bind = self._bind_variadic if is_variadic else self._collect
        """Takes what the function takes, and returns the arguments by name with defaults filled in."""

    def _bind_variadic(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found = self._collect(*args, **kwargs)
        # A keyword may repeat the name of a parameter that cannot be given by keyword.
        rest = {f"**{key}" if key in self.names else key: value for key, value in found.get(self._rest, {}).items()}
        return {name: found[name] for name in self.names} | rest

    def unbind(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args: list[Any] = []
        kwargs = dict(arguments)
        has_rest = any(each.kind is each.VAR_POSITIONAL and kwargs.get(each.name) for each in self._parameters.values())
        for name, each in self._parameters.items():
            if each.kind is each.VAR_POSITIONAL:
                args += kwargs.pop(name, ())
            elif name in kwargs and (each.kind is each.POSITIONAL_ONLY or (has_rest and each.kind in _POSITIONAL)):
                args.append(kwargs.pop(name))
        return args, {name.removeprefix("**"): value for name, value in kwargs.items()}

    def is_default(self, name: str, value: Any) -> bool:
        return name in self._parameters and self._parameters[name].default is value


def _collector(signature: Signature, name: str) -> Callable[..., dict[Any, Any]]:
    """A function with this signature that returns its arguments.

    A bad call then raises the very TypeError that the real tool would, which a framework may show to the model.
    `Signature.bind` words it differently.
    """
    kinds = {kind: [each for each in signature.parameters.values() if each.kind is kind] for kind in _KINDS}
    only, either, keyword, rest, rest_by_name = kinds.values()
    code = (lambda: locals()).__code__
    code = code.replace(
        co_varnames=tuple(each.name for group in kinds.values() for each in group),
        co_nlocals=len(signature.parameters),
        co_posonlyargcount=len(only),
        co_argcount=len(only + either),
        co_kwonlyargcount=len(keyword),
        co_flags=code.co_flags | (CO_VARARGS if rest else 0) | (CO_VARKEYWORDS if rest_by_name else 0),
        co_qualname=name,
    )
    defaults = tuple(each.default for each in only + either if each.default is not each.empty)
    keyword_defaults = {each.name: each.default for each in keyword if each.default is not each.empty}
    return FunctionType(code, {}, argdefs=defaults, kwdefaults=keyword_defaults)
