"""Sandbox the tools of an existing agent. Each framework's module is imported only for a target of its own."""

from replaybox._integrations.frameworks.targets import wrap

__all__ = ["wrap"]
