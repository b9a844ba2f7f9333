"""Let a model's SDK start with no key where its answers are played back."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLES = ("OPENAI_API_KEY", "AZURE_OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY")


@contextmanager
def dummy_keys() -> Iterator[None]:
    """SDKs refuse to work without a key, though no request will leave the process."""
    lacking = {name: os.environ.get(name) for name in _VARIABLES if not os.environ.get(name)}
    os.environ.update(dict.fromkeys(lacking, "unused"))
    try:
        yield
    finally:
        for name, before in lacking.items():
            if before is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = before
