"""Time and memory of `sandbox import` on one OTLP file of 1,000 traces and of 10,000, each with five calls."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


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


def measure(traces: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "traces.json")).open("w") as file:
            file.write('{"resourceSpans": [{"scopeSpans": [{"spans": [')
            file.writelines(("," if trace else "") + ",".join(spans(trace)) for trace in range(traces))
            file.write("]}]}]}")
        began = time.perf_counter()
        command = [sys.executable, "-m", "replaybox", "import", path.name, "--into", "imported"]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        return (
            f"{traces:,} traces, {path.stat().st_size / 1e6:.0f} MB: {time.perf_counter() - began:.1f} s "
            f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {usage.ru_maxrss / 1000:.0f} MB of memory"
        )


if __name__ == "__main__":
    for count in (1_000, 10_000):
        print(measure(count), flush=True)
