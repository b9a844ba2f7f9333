"""HTTP responses that a tool returns or that its exception carries."""

from replaybox._cassette.values.forms import Form


def form_of(cls: type) -> Form | None:
    return None
