"""Print each tool with what the recordings say of its simulator."""

from collections.abc import Mapping

from rich.console import Console

from replaybox._integrations.mcp import PROTOCOL_CALLS
from replaybox._reports.numbers import count
from replaybox._reports.terminal import one_line, print_table, say
from replaybox._trial.simulation.checks import Check
from replaybox._trial.tool import STREAM_PART


def print_checks(console: Console, checks: list[Check], recorded_calls: Mapping[str, int]) -> None:
    by_tool = {check.simulator.name: check for check in checks}
    rows = [("tool", "recorded", "checks", "simulator")]
    for name in sorted(by_tool.keys() | (recorded_calls.keys() - {*PROTOCOL_CALLS, STREAM_PART})):
        check = by_tool.get(name)
        made = f"{check.agreed + check.differed:,}" if check else "0"
        rows.append((one_line(name), f"{recorded_calls.get(name, 0):,}", made, _status(check) if check else "none"))
    print_table(console, rows, "<>><")
    agreeing = [check for check in checks if check.agreed and not check.differed]
    total = count(sum(check.agreed for check in agreeing), "check")
    say(console, f"\nSimulators that agree with the recordings: {len(agreeing)} of {len(checks)}, in {total}.")


def _status(check: Check) -> str:
    if check.differed:
        status = f"differs in {check.differed:,}"
    elif check.agreed:
        status = "agrees"
    else:
        status = "never run: it answers unchecked" if check.simulator.never_runs else "unchecked, so it does not answer"
    others = {"declined": check.declined, "with no snapshot": check.without_state}
    return "; ".join([status, *(f"{amount:,} {what}" for what, amount in others.items() if amount)])
