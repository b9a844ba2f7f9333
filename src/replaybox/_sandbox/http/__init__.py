"""Turn the HTTP that an agent makes outside its recorded tools into tool calls."""

from __future__ import annotations


def install() -> None:
    """Hook each HTTP client when it is imported, and guard every other connection."""
