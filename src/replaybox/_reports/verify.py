"""Print what `sandbox verify` found: drift field by field, and whatever could not be checked."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console

from replaybox._cassette.entry import SNAPSHOT, Entry
from replaybox._cassette.generated.learning import Difference
from replaybox._cassette.lines import without_variant
from replaybox._data.transcript import call_text, difference_rows
from replaybox._files import shown
from replaybox._reports.numbers import count
from replaybox._reports.terminal import line_width, one_line, print_lines, say
from replaybox._upkeep.verify import Verification, exit_code

_MOST_LINES = 25
_MOST_FIELDS = 25
_WORDS = {"same": "as recorded", "drifted": "drifted", "unchecked": "unchecked", "fleeting": "passed over in a poll"}


def lines_text(entries: Sequence[Entry]) -> str:
    """The first entry, standing for all."""
    others = f" and {len(entries) - 1:,} more" * (len(entries) > 1)
    return f"line {entries[0].number}{others}: {subject_of(entries[0])}"


def subject_of(entry: Entry) -> str:
    query = entry.query
    return (
        "the snapshot" if query is SNAPSHOT else one_line(call_text(query.tool, without_variant(query.args), 80), 200)
    )


def print_verification(console: Console, found: Verification) -> None:
    age = "" if found.age is None else f", recorded {_ago(found.age.days)}"
    status = f"not checked: {found.problem}" if found.problem else _tally([found])
    style = {0: "green", 1: "red", 3: "magenta"}[exit_code([found])]
    task, where = f"{found.task}  ", f"  ({shown(found.path)}{age})"
    gap = "" if len(task + status + where) <= line_width(console) else "\n"
    print_lines(console, [[(task, "bold"), (status, style), (gap + where, "")]])
    if details := list(_details(found)):
        say(console, "\n".join(f"  {line}" for line in details))


def print_conclusion(console: Console, checked: Sequence[Verification], again: list[str], *, update: bool) -> None:
    """`again` is the arguments that name the same suite and cassettes."""
    say(console, f"\n{count(len(checked), 'task')}: {_tally(checked)}.", "bold")
    steps = []
    if any(each.remaining("drifted") for each in checked) and not update:
        command = shlex.join(["sandbox", "verify", *again, "--update"])
        findings = (finding for each in checked for finding in each.findings.values())
        edits = dict.fromkeys(each.reason for each in findings if each.status == "drifted" and each.reason)
        steps += list(edits)[:_MOST_LINES]
        steps.append(f"The backend has drifted. To take the new answers: {command}")
    if any(each.update.dropped for each in checked):
        steps.append(f"To record again what was dropped: {shlex.join(['sandbox', 'record', *again])}")
    if any(each.signatures for each in checked):
        command = shlex.join(["sandbox", "record", *again, "--fresh"])
        steps.append(f"Replay will miss the calls of a tool whose signature has changed. Record again: {command}")
    if any(each.problem or each.remaining("unchecked") for each in checked):
        steps.append("What is unchecked may or may not still be true.")
    if not steps:
        steps.append("Updated." if any(each.update.replaced for each in checked) else "No drift.")
    say(console, "\n".join(steps))


def _details(found: Verification) -> Iterator[str]:
    for tool, (then, today) in found.signatures.items():
        yield f"signature changed: recorded as {tool}({', '.join(then)}), now {tool}({', '.join(today)})"
    # One change in the backend shows in every state that the call was recorded in.
    differing: dict[tuple[str, ...], list[Entry]] = {}
    for entry, finding in found.findings.items():
        if finding.differences:
            mark = " (unchecked)" * (finding.status == "unchecked")
            differing.setdefault((subject_of(entry), mark, *_fields(finding.differences)), []).append(entry)
    for (_, mark, *fields), entries in list(differing.items())[:_MOST_LINES]:
        yield lines_text(entries) + mark
        yield from fields
    if len(differing) > _MOST_LINES:
        yield f"and {len(differing) - _MOST_LINES:,} more that differ"
    unchecked: dict[str, list[Entry]] = {}
    for entry, finding in found.findings.items():
        if finding.status == "unchecked":
            unchecked.setdefault(finding.reason, []).append(entry)
    for reason, entries in list(unchecked.items())[:_MOST_LINES]:
        yield f"unchecked, {lines_text(entries)}: {one_line(reason)}"
    replaced, dropped, obstacle = found.update
    if replaced or dropped:
        yield f"updated {count(len(replaced), 'answer')}, dropped {count(len(dropped), 'dependent line')}"
    if obstacle:
        yield f"not updated: {obstacle}"


def _fields(differences: Sequence[Difference]) -> list[str]:
    return [f"  {row}" for row in difference_rows(differences, "live", _MOST_FIELDS, 120)]


def _tally(checked: Sequence[Verification]) -> str:
    statuses = Counter[str](finding.status for each in checked for finding in each.findings.values())
    return ", ".join(f"{statuses[name]:,} {text}" for name, text in _WORDS.items() if statuses[name]) or "no calls"


def _ago(days: int) -> str:
    return f"{count(days, 'day')} ago" if days > 0 else "less than a day ago"
