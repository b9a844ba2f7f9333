"""Write JSON text back the way it was laid out."""

import json
from typing import Any

_LAYOUTS: dict[str, dict[str, Any]] = {
    "spaced": {},
    "compact": {"separators": (",", ":")},
    "indent2": {"indent": 2},
    "indent4": {"indent": 4},
}


def style_of(text: str, parsed: object) -> str | None:
    """The style in which `dump` gives exactly this text, if there is one."""
    options = " unicode" * (not text.isascii()) + " newline" * text.endswith("\n")
    return next((layout + options for layout in _LAYOUTS if dump(parsed, layout + options) == text), None)


def dump(parsed: object, style: str | None) -> str:
    layout, *options = (style or "spaced").split()
    return json.dumps(parsed, ensure_ascii="unicode" not in options, **_LAYOUTS[layout]) + "\n" * ("newline" in options)
