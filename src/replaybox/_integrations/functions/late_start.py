"""Tie the coroutine or generator that a tool returns to the sandbox in which it was made.

Its body starts later, perhaps after the sandbox has closed, where the tool would be the plain function and run live.
"""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from replaybox._isolation.callers import caller

_KINDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def given_its_maker(body: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the same kind as `body`, which hands it the caller at the time of the call as a first argument."""

    def start(*args: Any, **kwargs: Any) -> Any:
        return body(caller.get(), *args, **kwargs)

    # Frameworks and `inspect` read a function's kind from these flags, and a true generator function can do nothing
    # when it is called. The interpreter goes by the bytecode alone, so `start` still runs at once.
    code = start.__code__.replace(co_flags=start.__code__.co_flags | (body.__code__.co_flags & _KINDS))
    return FunctionType(code, start.__globals__, closure=start.__closure__)
