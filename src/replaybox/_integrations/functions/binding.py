"""Map between a function's way of taking arguments and one dictionary of them by name."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Binding:
    def __init__(self, signature: Signature, name: str) -> None:
        self._parameters = parameters = signature.parameters
        self._rest = next((each.name for each in parameters.values() if each.kind is Parameter.VAR_KEYWORD), None)
        self.names = [each for each in parameters if each != self._rest]
        self.takes_any = self._rest is not None
        self.bind = self._compile(name)
        """Takes what the function takes, and returns the arguments by name with defaults filled in."""

    def unbind(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args: list[Any] = []
        kwargs = dict(arguments)
        has_extras = any(
            each.kind is each.VAR_POSITIONAL and kwargs.get(each.name) for each in self._parameters.values()
        )
        for name, each in self._parameters.items():
            if each.kind is each.VAR_POSITIONAL:
                args += kwargs.pop(name, ())
            elif name in kwargs and (each.kind is each.POSITIONAL_ONLY or (has_extras and each.kind in _POSITIONAL)):
                args.append(kwargs.pop(name))
        return args, {name.removeprefix("**"): value for name, value in kwargs.items()}

    def is_default(self, name: str, value: Any) -> bool:
        return name in self._parameters and self._parameters[name].default is value

    def _compile(self, name: str) -> Callable[..., dict[str, Any]]:
        # The interpreter binds ten times faster than `Signature.bind`, and raises the function's own TypeErrors.
        # Only parameter names go into the source, and `Parameter` admits nothing but identifiers.
        parameters = self._parameters.values()
        bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
        items = [f"{each!r}: {each}" for each in self.names]
        if self._rest:
            items.append(f"**{{('**' + k if k in {tuple(self.names)} else k): v for k, v in {self._rest}.items()}}")
        namespace: dict[str, Any] = {}
        exec(f"def bind{Signature(bare)}: return {{{', '.join(items)}}}", namespace)
        bind: Callable[..., dict[str, Any]] = namespace["bind"]
        optional = [each for each in parameters if each.default is not each.empty]
        bind.__defaults__ = tuple(each.default for each in optional if each.kind in _POSITIONAL)
        bind.__kwdefaults__ = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
        bind.__qualname__ = name
        return bind
