"""Write a trace's calls as a cassette."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

import msgspec

from replaybox._cassette.lines import FORMAT_VERSION, Header, Line, Origin, step_id, to_json
from replaybox._cassette.rules import Query
from replaybox._files import digest
from replaybox._importing.calls import ImportedCall


def cassette_text(calls: list[ImportedCall], file: str, trace: str, clock: datetime) -> bytes:
    body = b"".join(to_json(line) + b"\n" for line in _lines([call for call in calls if call.is_recorded]))
    return to_json(Header(FORMAT_VERSION, clock, clock, imported=Origin(file, trace, digest(body)))) + b"\n" + body


def untouched_header(cassette: bytes) -> Header | None:
    """The header of a cassette that is as it was imported: neither edited, nor recorded in."""
    first, _, body = cassette.replace(b"\r\n", b"\n").partition(b"\n")
    try:
        header = msgspec.json.decode(first, type=Header)
    except ValueError:
        return None
    return header if header.imported and header.imported.digest == digest(body) else None


def first_lost_write(calls: list[ImportedCall]) -> ImportedCall | None:
    """After a write that has no answer, nobody knows the state in which the later calls were answered."""
    return next((call for call in calls if call.is_recorded and call.gap and not call.rules.read_only), None)


def _lines(calls: list[ImportedCall]) -> Iterator[Line]:
    for tool in dict.fromkeys(call.tool for call in calls if call.tool):
        yield Line(tool=tool.name, options=tool.rules.stored())
    queries = [Query(call.name, call.args or {}, call.rules) for call in calls]
    times_made = Counter(query.identity for query in queries)
    after, lost, is_lost = "", first_lost_write(calls), False
    for call, query in zip(calls, queries, strict=True):
        is_lost = is_lost or call is lost
        id = step_id(after, call.name, query.args)
        common = {"tool": call.name, "args": call.args, "after": after, "span": call.place}
        common["traced"] = None if call.tool else call.text
        if is_lost or call.answer is None:
            if call.args is not None and not query.rules.read_only:
                yield Line.of({}, **common, id=id, started=True)  # Recording must not send it again unchecked.
        elif query.rules.read_only and times_made[query.identity] == 1:
            yield Line.of(call.answer, **common)
        else:
            # As a step of history, a repeated read is counted, and its changes noted, when the file is opened.
            yield Line.of(call.answer, **common, id=id)
            after = id
