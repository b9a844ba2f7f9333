"""Turn pydantic's findings into one message that names the cause and the fix."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from datetime import datetime
from types import FunctionType
from typing import Annotated, Any
lazy from difflib import get_close_matches

from pydantic import BeforeValidator, GetPydanticSchema, ValidationError
from pydantic_core import core_schema

from replaybox._errors import SandboxError


def as_tuple(value: Any) -> Any:
    """`ignore="reason"` means one name, not six letters."""
    return (value,) if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(as_tuple)]
# pydantic does not recognise `datetime` in a model that is defined while freezegun runs.
Timestamp = Annotated[datetime, GetPydanticSchema(lambda *_: core_schema.datetime_schema())]


def takes_one_argument(function: Callable[..., Any]) -> bool:
    code = function.__code__ if isinstance(function, FunctionType) else None
    if code and code.co_argcount == 1 and not code.co_kwonlyargcount:
        return True  # This spares the usual case the cost of a signature, for each of thousands of tasks.
    try:
        # Annotations stay unevaluated, since they may name what is imported only for type checkers.
        inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING).bind(None)
    except ValueError:  # Some built-in functions do not say.
        return True
    except TypeError:
        return False
    return True


def suggestion(name: str, known: Iterable[str]) -> str:
    choices = list(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:30]) or '(none)'}{', ...' if len(choices) > 30 else ''}."


def invalid(label: str, error: ValidationError, known: Iterable[str] = ()) -> SandboxError:
    # The input is left out on purpose: it may be a secret.
    problem = error.errors(include_input=False)[0]
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return SandboxError(f"{label}: there is no option {where!r}. {suggestion(where, known)}")
    message = problem["msg"].removeprefix("Value error, ")
    return SandboxError(f"{label}: {f'`{where}`: ' if where else ''}{message.rstrip('.')}.")
