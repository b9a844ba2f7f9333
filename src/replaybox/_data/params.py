"""A suite's parameters: plain values that a run can store, and that the command line can set."""

import json
from collections.abc import Mapping
from typing import Any

from replaybox._errors import SandboxError

type Params = dict[str, Any]


def check_params(params: object, label: str) -> Params:
    if not isinstance(params, Mapping):
        raise SandboxError(f'{label}: `params` maps names to values, as in {{"model": "a"}}.')
    for name, value in params.items():
        if not (isinstance(name, str) and name.strip() and name.isprintable()) or "=" in name:
            raise SandboxError(f"{label}: the parameter name {name!r} must be printable text with no '='.")
        if not _is_plain(value):
            raise SandboxError(
                f"{label}: the parameter {name!r} must be text, a number, a bool, None, or lists and dicts of them, "
                "because runs store it. Give it a name for the object, and look that up in the agent."
            )
    return dict(params)


def parse_param(name: str, text: str, default: Any) -> Any:
    """Text from the command line, as a value of the default's type."""
    if default is None or isinstance(default, str):
        return text
    try:
        value = json.loads(text.lower() if isinstance(default, bool) else text)
    except ValueError:
        value = text
    is_number = type(default) in (int, float)
    if not _is_plain(value) or type(value) not in ((int, float) if is_number else (type(default),)):
        wanted = "a number" if is_number else "true or false" if isinstance(default, bool) else "JSON of the same type"
        raise SandboxError(
            f"The parameter {name!r} is {json.dumps(default)} by default, so give {wanted}, not {text!r}."
        )
    return float(value) if type(default) is float else value


def params_text(params: Mapping[str, Any]) -> str:
    """One spelling for equal parameters, which tells `1` from `true`."""
    return json.dumps(dict(params), sort_keys=True, ensure_ascii=False)


def _is_plain(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode()) == value)
    except TypeError, ValueError:
        return False
