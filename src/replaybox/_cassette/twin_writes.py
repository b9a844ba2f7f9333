"""Join two git branches' recordings of one write, whose answers differ only in generated values.

Trials get the first answer. The lines that followed the second hold its values, so they are given the first one's.
"""

import re

from msgspec import Raw

from replaybox._cassette.generated.alignment import Tolerance
from replaybox._cassette.generated.learning import Generated
from replaybox._cassette.generated.pairs import RECORDED
from replaybox._cassette.generated.shapes import is_unmistakable, whole
from replaybox._cassette.lines import Line, from_json, to_json
from replaybox._cassette.rules import Query


class TwinWrites:
    """The generated values of each second recording that one pass over a file has met."""

    def __init__(self) -> None:
        # By a step's id: each value that the lines after it must not hold, and what takes its place if that is known.
        self._values: dict[str, dict[str, str | None]] = {}
        self._left_out: set[str] = set()

    def add(self, query: Query, first: Line, second: Line, tolerance: Tolerance) -> None:
        generated = Generated()
        generated.compare(query, second.data(), first.data(), tolerance)
        for old, pairs in generated.sides[RECORDED].by_value.items():
            news = {pair.new for pair in pairs}
            if set(map(str, news)) != {old}:
                # A small number in a later line may be this id or anything else.
                is_sure = len(news) == 1 and None not in news and is_unmistakable(old)
                self._values.setdefault(first.id, {})[old] = str(news.pop()) if is_sure else None

    def adapt(self, line: Line) -> bool:
        """Give a line the values that trials get. False if that cannot be done, so that it must be left out."""
        if not self._values:
            return True
        values = self._values.get(line.after, {})
        is_kept = self._left_out.isdisjoint((line.after, line.same_as)) and _substitute(line, values)
        if line.id and not is_kept:
            self._left_out.add(line.id)
        elif line.id:
            self._left_out.discard(line.id)
            self._values[line.id] = values | self._values.get(line.id, {})
        return is_kept


def _substitute(line: Line, values: dict[str, str | None]) -> bool:
    parts = {"args": line.args, **line.data()}
    text = before = to_json(parts).decode()
    for old in sorted(values, key=len, reverse=True):
        new, pattern = values[old], whole(_in_json(old))
        if new is not None:
            text = re.sub(pattern, _in_json(new).replace("\\", "\\\\"), text)
        elif re.search(pattern, text):
            return False
    if text != before:
        parts = from_json(text)
        line.args = parts.pop("args")
        for part, value in parts.items():
            setattr(line, part, Raw(to_json(value)))
    return True


def _in_json(text: str) -> str:
    return to_json(text)[1:-1].decode()
