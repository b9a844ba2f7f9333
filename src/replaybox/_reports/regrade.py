"""Print what grading a run again changed, and how steady its graders are."""

from collections.abc import Sequence

from rich.console import Console

from replaybox._regrading.consistency import Consistency, Flip
from replaybox._regrading.regrade import Changed
from replaybox._reports.commands import trial_command
from replaybox._reports.numbers import count, number
from replaybox._reports.terminal import STYLES, one_line, print_table, say

_MOST_ROWS = 20


def print_changes(console: Console, changed: Sequence[Changed], redacted: int) -> None:
    say(console, f"Today's graders change {count(len(changed), 'verdict')}.", "bold")
    for each in changed[:_MOST_ROWS]:
        reason = f": {each.reason}" if each.reason else ""
        say(console, "  " + one_line(f"{each.task}, trial {each.trial}: {each.before} -> {each.after}{reason}"))
    _print_rest(console, len(changed))
    if redacted:
        say(
            console,
            f"In {count(redacted, 'trial')} the graders saw placeholders for secrets that this machine does not know. "
            "To grade a secret's value, run the suite again.",
        )


def print_consistency(console: Console, consistency: Consistency, k: int, run: str) -> None:
    """`run` names the run in the command that is offered."""
    graders = sorted(consistency.graders.items(), key=lambda item: (-item[1].disagreement, -item[1].ungraded))
    rows = [("grader", "trials", "flipped", "disagreement", f"ceiling on pass^{k}", "")]
    for name, record in graders[:_MOST_ROWS]:
        figures = f"{record.trials:,}", f"{len(record.flips):,}", number(record.disagreement, 3)
        silent = f"no verdict on {record.ungraded:,}" if record.ungraded else ""
        rows.append((name, *figures, number(record.ceiling(k)), silent))
    print_table(console, rows, "<>>>><")
    _print_rest(console, len(graders))

    flipping = [(name, sorted(record.flips)) for name, record in graders if record.flips]
    for name, flips in flipping:
        say(console, f"\n{one_line(name)} flips on:")
        say(console, "\n".join(f"  {f.task}, trial {f.trial}: {_votes(f)}" for f in flips[:_MOST_ROWS]))
        _print_rest(console, len(flips))
    if flipping:
        first = flipping[0][1][0]
        show = trial_command("show", run, first.task, first.trial)
        ceiling = f"They cap a perfect agent's pass^{k} at {number(consistency.ceiling(k))}."
        ending = f"Graders disagree with themselves. {ceiling} Read a flip: {show}"
    elif consistency.gate == "unresolved":
        ending = "Not every grader gave a verdict, so their steadiness is not known."
    else:
        ending = f"No grader flipped in {consistency.times} gradings of each trial."
    say(console, f"\n{ending}", STYLES[consistency.gate])


def _votes(flip: Flip) -> str:
    votes = {"pass": flip.passes, "fail": flip.failures, "error": flip.errors}
    return ", ".join(f"{times} {word}" for word, times in votes.items() if times)


def _print_rest(console: Console, total: int) -> None:
    if total > _MOST_ROWS:
        say(console, f"  and {total - _MOST_ROWS:,} more")
