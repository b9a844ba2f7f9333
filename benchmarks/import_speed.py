"""Time and memory of `sandbox import` on one OTLP file of 1,000 traces and of 10,000, each with five calls."""

import json
from pathlib import Path

from workloads import LINEAR, SANDBOX, Row, process


def span(trace: int, number: int, attributes: dict[str, str]) -> str:
    start = 1_773_655_200 * 10**9 + number * 10**6
    ids = {"traceId": f"{trace:032x}", "spanId": f"{number + 1:016x}"}
    listed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return json.dumps({**ids, "startTimeUnixNano": start, "endTimeUnixNano": start + 1, "attributes": listed})


def spans(trace: int) -> list[str]:
    asked = [{"role": "user", "parts": [{"type": "text", "content": f"Order {trace} arrived broken."}]}]
    found = [span(trace, 0, {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(asked)})]
    for number in range(1, 6):
        call = {"name": "search", "call.arguments": json.dumps({"page": number})}
        call["call.result"] = json.dumps([{"order": trace, "item": f"item {row}"} for row in range(20)])
        found.append(span(trace, number, {f"gen_ai.tool.{key}": value for key, value in call.items()}))
    return found


def importing(count: int) -> tuple[float, float]:
    with Path("traces.json").open("w") as file:
        file.write('{"resourceSpans": [{"scopeSpans": [{"spans": [')
        file.writelines(("," if trace else "") + ",".join(spans(trace)) for trace in range(count))
        file.write("]}]}]}")
    return process(SANDBOX, "import", "traces.json", "--into", f"imported-{count}")


def traces():
    (few, little), (many, much) = importing(1000), importing(10_000)
    yield Row("`import` of 10,000 traces in one file", many, "10 times 1,000", 10 * few, LINEAR)
    yield Row("Its peak memory", much, "1,000 traces", little, unit="MB")
