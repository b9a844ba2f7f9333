"""`Task.state`, or what a trial has made of it: copied for whoever uses it, and serialised once."""

import marshal
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

from msgspec import Raw

from replaybox._cassette.lines import NOTHING, to_json
from replaybox._values import describe

_TAG = re.compile(rb'"\$\w+":')


class LocalState:
    """A mapping that is never changed here, so its stored text and the way to copy it are worked out once."""

    def __init__(self, values: Mapping[str, Any] | None) -> None:
        self.values = dict(values or {})

    def text(self) -> Raw:
        return Raw(self._text) if self.values else NOTHING

    def copy(self) -> dict[str, Any]:
        """A deep copy. Raises whatever an object in it does when it is copied."""
        if not self.values:
            return {}
        copy: dict[str, Any] = marshal.loads(self._if_plain) if self._if_plain else deepcopy(self.values)
        return copy

    @cached_property
    def _text(self) -> bytes:
        return to_json(describe(self.values))

    @cached_property
    def _if_plain(self) -> bytes | None:
        """marshal copies plain data ten times as fast as deepcopy, and also keeps a part that is shared as one."""
        return None if _TAG.search(self._text) else marshal.dumps(self.values)
