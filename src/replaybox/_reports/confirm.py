"""Print what `confirm` found: each difference, what went unchecked, the totals and the next step."""

from rich.console import Console

from replaybox._reports.commands import resume_command, run_argument
from replaybox._reports.numbers import count
from replaybox._reports.terminal import say
from replaybox._runs.records import TrialId
from replaybox._runs.store import Run
from replaybox._upkeep.confirm import Confirmation

_MOST_SHOWN = 10


def print_confirmation(console: Console, run: Run, found: Confirmation) -> None:
    for title, trials in (("", found.differing), ("unchecked: ", found.unchecked)):
        findings = _by_finding(trials)
        for (task, text), indexes in list(findings.items())[:_MOST_SHOWN]:
            others = f" and {len(indexes) - 1} more" if indexes[1:] else ""
            say(console, f"{task}, trial {indexes[0]}{others}: {title}{text}\n")
        if len(findings) > _MOST_SHOWN:
            say(console, f"and {len(findings) - _MOST_SHOWN} more\n")
    total = found.agreeing + len(found.differing) + len(found.unchecked)
    totals = [f"{found.agreeing:,} of {count(total, 'trial')} agree with the backend"]
    if found.differing:
        totals.append(f"{len(found.differing):,} differ")
    if found.unchecked:
        totals.append(f"{len(found.unchecked):,} unchecked")
    say(console, f"{', '.join(totals)}.", "bold")
    recorded = f", and recorded {count(found.new_calls, 'new call')}" if found.new_calls else ""
    say(console, f"Played {count(found.played, 'distinct trial')}{recorded}.")
    if found.differing:
        say(console, "\nThose that differ are now unresolved. To continue each from its difference, on the backend:")
        say(console, f"  {resume_command(run, run_argument(run), run.score(), mode='record')}")
        say(console, "Later runs get the same answers until you mend the option or simulator, or record with --fresh.")


def _by_finding(trials: dict[TrialId, str]) -> dict[tuple[str, str], list[int]]:
    findings: dict[tuple[str, str], list[int]] = {}
    for (task, index), text in sorted(trials.items()):
        findings.setdefault((task, text), []).append(index)
    return findings
