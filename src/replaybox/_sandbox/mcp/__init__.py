"""Sandbox the clients of the official MCP SDK. Importing this package does not import the SDK."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaybox._sandbox.options import ToolOptions

_overrides: dict[str, ToolOptions] = {}


def install() -> None:
    """Patch the SDK's client now, or when it is imported."""


def override(name: str, options: ToolOptions) -> None:
    """Set the user's options for the MCP tool of this name."""
    _overrides[name] = options
