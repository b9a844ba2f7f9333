"""Report on the graders: what grading again changed, how steady they are, and how they agree with labels."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from replaybox._files import replace_file
from replaybox._listing import some_of
from replaybox._regrading.calibration import Agreement, Calibration
from replaybox._regrading.consistency import Consistency, Flip
from replaybox._regrading.labels import COLUMNS, fingerprint
from replaybox._regrading.regrade import Changed
from replaybox._reports.commands import trial_command
from replaybox._reports.numbers import count, number
from replaybox._reports.spreadsheet import csv_bytes
from replaybox._reports.terminal import STYLES, one_line, plain, print_table, say
from replaybox._reports.transcript import Row, change_rows, event_rows, row_lines
from replaybox._runs.records import TrialRecord
from replaybox._runs.store import Run

_MOST_ROWS = 20
_LONGEST_CELL = 32_000  # A spreadsheet holds little more.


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


def ungraded_text(run: Run, trial: TrialRecord) -> str:
    """All that a grader was given, and nothing that it said."""
    rows = [Row("prompt", run.task(trial.task).prompt), *event_rows(trial), *change_rows(trial)]
    return plain(line for row in rows for line in row_lines(row))


def export_sheet(path: Path, run: Run, trials: Sequence[TrialRecord], grader: str) -> None:
    """A CSV whose empty `verdict` column a person fills in."""
    rows = []
    for trial in trials:
        text = ungraded_text(run, trial)
        if len(text) > _LONGEST_CELL:
            half = _LONGEST_CELL // 2
            text = f"{text[:half]}\n[too long for a cell: the middle is left out]\n{text[-half:]}"
        rows.append((trial.task, trial.index, "", grader, fingerprint(trial), text))
    replace_file(path, csv_bytes([(*COLUMNS, "transcript"), *rows]))


def print_calibration(console: Console, calibration: Calibration) -> None:
    named = list(calibration.graders.items())
    if calibration.verdict:
        named.append(("(the trial's verdict)", calibration.verdict))
    rows = [("grader", "trials", "agreement", "95%", "kappa", "false passes", "false fails", "")]
    print_table(console, rows + [(name, *_figures(each)) for name, each in named], "<>>>>>><")
    say(console)
    for name, each in named:
        for word, trials in (("passes", each.false_passes), ("fails", each.false_fails)):
            if trials:
                listed = some_of((f"{task} trial {index}" for task, index in trials), 10)
                say(console, f"False {word} of {one_line(name)}: {listed}")
    say(console, f"{count(calibration.labels, 'label')}. Read a trial with: sandbox show RUN TASK INDEX")
    if calibration.verdict and len(calibration.graders) > 1:
        say(
            console,
            "A grader may rightly pass a trial that is bad for a reason it does not look at. "
            "To judge one on its own question: sandbox label RUN --grader NAME",
        )


def _figures(each: Agreement) -> tuple[str, ...]:
    return (
        f"{each.trials:,}",
        "n/a" if each.agreement is None else number(each.agreement),
        "-".join(map(number, each.agreement_interval or ())),
        "n/a" if each.kappa is None else number(each.kappa) if each.kappa > 0 else f"{each.kappa:.2f}",
        f"{len(each.false_passes)} of {each.labelled_fail}",
        f"{len(each.false_fails)} of {each.labelled_pass}",
        f"no verdict on {each.undecided} more" if each.undecided else "",
    )
