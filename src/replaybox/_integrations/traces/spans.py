"""Recognise a span: in OTLP's JSON, as OpenTelemetry's Python SDK prints it, or as a Langfuse observation."""

import base64
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from replaybox._integrations.traces.content import parsed
from replaybox._integrations.traces.model import Span
from replaybox._isolation.freezing import EPOCH, MICROSECOND

KIND, INPUT, OUTPUT = "langfuse.observation.type", "langfuse.observation.input", "langfuse.observation.output"
_BASE64_ID = re.compile(r"[A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==")


def spans_in(record: dict[str, Any]) -> list[Span] | None:
    """None if the record is something else. Raises ValueError, LookupError or TypeError for a damaged one."""
    fields = _fields(record)
    if isinstance(fields.get("observations"), list):
        return list(_langfuse_trace(fields))
    if "traceid" in fields and "spanid" not in fields and {"id", "type"} <= fields.keys():
        return [_observation(fields, str(fields["traceid"]))]
    if isinstance(fields.get("context"), dict):
        fields |= _fields(fields["context"])
    return [_span(fields)] if {"traceid", "spanid"} <= fields.keys() else None


def moment(nanoseconds: int) -> datetime:
    return EPOCH + timedelta(microseconds=nanoseconds // 1000)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Exports spell one name as `traceId` or as `trace_id`."""
    return {name.replace("_", "").lower(): value for name, value in record.items()}


def _span(fields: dict[str, Any]) -> Span:
    attributes = _attributes(fields.get("attributes"))
    for event in fields.get("events") or ():
        found = _attributes(event.get("attributes"))
        if event.get("name") == "exception":
            attributes |= found
        elif event.get("name") == "gen_ai.user.message":
            attributes.setdefault("gen_ai.user.message", found.get("content"))
        else:  # The conventions allow content on an event in place of the span.
            attributes = {name: value for name, value in found.items() if name.startswith("gen_ai.")} | attributes
    status = _fields(fields["status"]) if isinstance(fields.get("status"), dict) else fields
    code = str(status.get("code", status.get("statuscode")))
    if not (fields["traceid"] and fields["spanid"]):
        raise ValueError("it has no id")
    return Span(
        trace=_id(fields["traceid"]),
        id=_id(fields["spanid"]),
        parent=_id(fields.get("parentspanid") or fields.get("parentid") or ""),
        name=str(fields.get("name") or ""),
        start=_time(fields.get("starttimeunixnano") or fields.get("starttime")),
        end=_time(fields.get("endtimeunixnano") or fields.get("endtime")),
        attributes=attributes,
        failed=code == "2" or code.upper().endswith("ERROR"),
        status=str(status.get("message") or status.get("description") or status.get("statusmessage") or ""),
    )


def _id(value: Any) -> str:
    """OTLP asks for hex, but protobuf's own JSON has base64."""
    text = str(value)
    return base64.b64decode(text).hex() if _BASE64_ID.fullmatch(text) else text.removeprefix("0x").lower()


def _time(value: Any) -> int:
    if not isinstance(value, str) or value.isdecimal() or not value:
        moment(nanoseconds := int(value or 0))
        return nanoseconds
    time = datetime.fromisoformat(value)
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - EPOCH) // MICROSECOND * 1000


def _attributes(given: Any) -> dict[str, Any]:
    if isinstance(given, dict):
        return dict(given)
    return {str(each["key"]): _any_value(each.get("value")) for each in given or ()}


def _any_value(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    match _fields(value):
        case {"intvalue": number}:
            return int(number)
        case {"arrayvalue": array}:
            return [_any_value(each) for each in array.get("values", ())]
        case {"kvlistvalue": pairs}:
            return _attributes(pairs.get("values"))
    return next(iter(value.values()), None)


def _langfuse_trace(fields: dict[str, Any]) -> Iterator[Span]:
    trace = _fields(fields["trace"]) if isinstance(fields.get("trace"), dict) else fields
    if not all(isinstance(each, dict) for each in fields["observations"]):
        raise ValueError("it lists only the ids of its observations. Fetch each trace by its id, or the observations")
    observations = [_fields(each) for each in fields["observations"]]
    id = str(trace["id"] if "id" in trace else observations[0]["traceid"])
    start = _time(trace.get("timestamp"))
    yield Span(id, f"trace {id}", "", str(trace.get("name") or ""), start, start, {INPUT: trace.get("input")})
    yield from (_observation(each, id) for each in observations)


def _observation(fields: dict[str, Any], trace: str) -> Span:
    metadata = parsed(fields.get("metadata"))
    original = parsed(metadata.get("attributes")) if isinstance(metadata, dict) else None
    attributes = {KIND: str(fields.get("type")).lower(), INPUT: fields.get("input"), OUTPUT: fields.get("output")}
    return Span(
        trace=trace,
        id=str(fields["id"]),
        parent=str(fields.get("parentobservationid") or ""),
        name=str(fields.get("name") or ""),
        start=_time(fields.get("starttime")),
        end=_time(fields.get("endtime")),
        attributes=(original if isinstance(original, dict) else {}) | attributes,
        failed=str(fields.get("level")).upper() == "ERROR",
        status=str(fields.get("statusmessage") or ""),
    )
