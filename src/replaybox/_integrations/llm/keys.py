"""Let a model's SDK start with no key where its answers are played back.

Only the providers that had a key get a dummy one, because an agent may choose its model by which keys are set.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from replaybox._cassette.cassette import Cassette
from replaybox._isolation import patches, providers

PROVIDERS = "providers"
"""The field of a trial's first exchange, or of an answer in a cassette, that lists the providers that had a key."""
MODEL_TOOL = "model"

_DUMMY = "unused"
_VARIABLES = {each.name: each.keys for each in providers.PROVIDERS if each.keys}

_lock = threading.Lock()
_borrowers: Counter[str] = Counter()


def providers_with_keys() -> list[str]:
    return [name for name, (variable, *_) in _VARIABLES.items() if os.environ.get(variable, _DUMMY) not in ("", _DUMMY)]


def providers_of_trial(exchanges: list[Any]) -> Iterable[str]:
    """A trial that never reached its model cannot say, and its suite may still make a client."""
    names: Iterable[str] = (exchanges[0] if exchanges else {}).get(PROVIDERS, _VARIABLES)
    return names


def providers_of_cassette(cassette: Cassette) -> Iterable[str]:
    answers = (entry.line.data().get("result") for entry in cassette.index.entries if entry.line.tool == MODEL_TOOL)
    return [name for answer in answers if isinstance(answer, dict) for name in answer.get(PROVIDERS, ())]


@contextmanager
def dummy_keys(names: Iterable[str]) -> Iterator[None]:
    """SDKs refuse to work without a key, though no request will leave the process. Blocks may overlap."""
    variables = {variable for name in names for variable in _VARIABLES.get(name, ())}
    patches.register("agents.tracing.processors", _trace_exporter_patches)
    with _lock:
        lent = [name for name in variables if _borrowers[name] or not os.environ.get(name)]
        for name in lent:
            os.environ[name] = os.environ.get(name) or _DUMMY
            _borrowers[name] += 1
    try:
        yield
    finally:
        with _lock:
            for name in lent:
                _borrowers[name] -= 1
                if not _borrowers[name] and os.environ.get(name) == _DUMMY:
                    del os.environ[name]


def _trace_exporter_patches(processors: Any) -> Iterator[patches.Patch]:
    """Given any key, the OpenAI Agents SDK uploads each conversation, and it keeps the first key that it finds."""

    def api_key(original: Any, exporter: Any) -> Any:
        return None if os.environ.get("OPENAI_API_KEY") == _DUMMY else original(exporter)

    yield patches.Patch(processors.BackendSpanExporter, "api_key", api_key, "dummy keys are also set outside a sandbox")
