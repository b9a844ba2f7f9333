"""Read an attribute that may hold JSON, and tell whether all of it is there."""

import json
import re
from typing import Any

from replaybox._integrations.traces.model import Content

_STAND_IN = re.compile(
    r"""
    __REDACTED__ | <not\ (serializable|specified)> | <elided> | \[Scrubbed\ due\ to | @@@langfuseMedia:
    | <truncated\ due\ to | (\.\.\.|…)\s*[\[(<][^\n\])>]{0,30}truncated | [\[(<]truncated[^\n\])>]{0,40}[\])>]\W{0,4}$
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""What exporters write in the place of content."""
_OPEN_ENDED = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|-|[eE][-+]?|\\?u\w{0,4})?[.…\s]*")
_CUT_REPR = re.compile(r"\[?\{'.*[^\]}\s]\s*", re.DOTALL)


def parsed(value: Any) -> Any:
    """The data that a text spells in JSON, or else the value itself."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError, RecursionError:
        return value


def content_of(value: Any) -> Content:
    if not isinstance(value, str):
        return Content(value)
    data = parsed(value)
    # A text such as 1.10 or 1e5 is not how a number would have been written.
    return Content(data if not isinstance(data, int | float) or json.dumps(data) == value else value, value)


def is_cut_json(text: str) -> bool:
    """Whether it is the start of a JSON object or list, and no more."""
    if len(text) < 2 or text[0] not in "{[":
        return False
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        is_open = error.msg.startswith("Unterminated string") or _OPEN_ENDED.fullmatch(text, error.pos)
        return bool(is_open or _CUT_REPR.fullmatch(text))
    except ValueError, RecursionError:
        return False
    return False


def is_incomplete(value: Any) -> bool:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return bool(_STAND_IN.search(text)) or (isinstance(value, str) and is_cut_json(value))
