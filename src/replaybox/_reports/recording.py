"""Print what `sandbox record` did, so that a mistake in a tool's options shows at once."""

from collections import Counter
from pathlib import Path

from rich.console import Console

from replaybox._cassette.lines import from_json
from replaybox._data.transcript import Call
from replaybox._files import shown
from replaybox._reports.numbers import count
from replaybox._reports.terminal import one_line, say
from replaybox._reports.transcript import print_trial
from replaybox._running.evaluation import NOT_RECORDED
from replaybox._runs.store import Run
from replaybox._values import render

_MOST_ERRORS = 10


def print_recording(console: Console, run: Run, folder: Path, discarded: list[str]) -> None:
    """`discarded` names the tasks whose fresh recording was thrown away."""
    new = reused = 0
    recorded: Counter[str] = Counter()
    writes: dict[str, None] = {}
    errors: Counter[str] = Counter()
    notices: dict[str, None] = {}
    crashed = []
    for trial in run.trials():
        if trial.cause in ("agent-error", "timeout", "max-calls") and not trial.struck:
            crashed.append((trial.task, trial.index))
        if trial.task in discarded:
            continue
        # The calls that a stopped trial made before its stop are kept, but the trial is not recorded.
        if not (trial.cause in NOT_RECORDED or trial.stopped_by):
            recorded[trial.task] += 1
        new, reused = new + trial.new_calls, reused + trial.reused_calls
        notices.update(dict.fromkeys(trial.notices))
        calls = [call.effective for call in trial.calls if call.effective.source in ("live", "cassette")]
        writes.update(dict.fromkeys(call.tool for call in calls if call.write))
        for call in calls:
            if call.source == "live" and call.answer and call.answer.error:
                errors[f"{call.tool} raised {one_line(render(from_json(call.answer.error)), 120)}"] += 1
            elif call.source == "live" and (failure := _failure_in(call)):
                errors[f"{call.tool} answered {one_line(failure, 120)}"] += 1
    if crashed:
        part = run.part_to_show(*crashed[0])
        print_trial(console, part.trial(*crashed[0]), run.task(crashed[0][0]).prompt)
        say(console, f"\nThe agent did not finish {count(len(crashed), 'trial')}; the first is above.\n", "bold")
    lines = [
        f"Recorded {count(recorded.total(), 'trial')} of {count(len(recorded), 'task')} in {shown(folder)}.",
        f"Calls: {new:,} new, {reused:,} reused.",
        f"Taken for writes: {', '.join(writes)}. Mark any that changes nothing read_only=True."
        if writes
        else "Taken for writes: none.",
        "Errors stored as answers:" + ("" if errors else " none."),
        *(f"  {error} ({times})" for error, times in errors.most_common(_MOST_ERRORS)),
    ]
    if len(errors) > _MOST_ERRORS:
        lines.append(f"  and {len(errors) - _MOST_ERRORS} more")
    say(console, "\n".join([*lines, *list(notices)[:_MOST_ERRORS]]))
    for part in run.parts:
        if part.info.fault:
            struck = count(sum(each.struck for each in part.summaries()), "trial")
            say(console, f"With {part.info.variant_name}, the fault struck in {struck}.")
    print_unseen_model(console, run)


def _failure_in(call: Call) -> str | None:
    """An MCP server's error is a result, and not an exception."""
    if call.answer and b'"isError"' in bytes(call.answer.result) and isinstance(result := call.result, dict):
        return render(from_json(call.answer.result).get("content")) if result.get("isError") else None
    return None


def print_unseen_model(console: Console, run: Run) -> None:
    # Each trial that made a model request has a digest of its instructions, even if it had none.
    if (trials := list(run.summaries())) and not any(each.instructions for each in trials):
        say(console, "No model request was seen. If a recorded tool holds the model, every trial is the same.")


def print_kept_cassettes(console: Console, tasks: list[str]) -> None:
    if tasks:
        say(console, f"The fresh recording did not succeed, so the old cassette stays for: {', '.join(tasks)}.")
