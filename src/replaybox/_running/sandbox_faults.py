"""A fault in a `Sandbox`, which has no suite to name faults and no clean variant to count calls in."""

from replaybox._data.faults import Fault, PlacedFault, find_fault
from replaybox._errors import SandboxError
from replaybox._trial.faults import calls_to_spare, first_recorded_calls
from replaybox._trial.known_tools import known_tools
from replaybox._trial.running_trial import RunningTrial
from replaybox._validation import suggestion


def named_fault(given: object) -> tuple[str, Fault]:
    if isinstance(given, Fault):
        return ":".join(filter(None, [given.kind or "custom", given.tool])), given
    if not isinstance(given, str):
        raise SandboxError('Sandbox: `fault` is one Fault, or a name such as "timeout" or "lost-reply:refund".')
    return given, find_fault(given, {})


def placed_alone(name: str, fault: Fault, trial: RunningTrial) -> PlacedFault:
    """The seed chooses among the cassette's calls. Trial 0 may be recording those, so it always takes the first."""
    view, cassette = trial.view, trial.cassette
    usual_calls = first_recorded_calls(fault, cassette) if cassette and view.index else 0
    return PlacedFault(name, fault, calls_to_spare(fault, view.seed, usual_calls))


def unstruck(trial: RunningTrial) -> SandboxError | None:
    """The error for a trial that was to meet a fault, and did not."""
    answerer = trial.answering.fault
    if answerer is None or answerer.has_struck:
        return None
    name, tool = answerer.placed.name, answerer.placed.fault.tool
    known = sorted({*trial.rules_in_use, *known_tools(trial.settings).names()})
    if tool and tool not in known:
        return SandboxError(f"The fault {name} names {tool!r}, which is not a tool. {suggestion(tool, known)}")
    return SandboxError(
        f"The fault {name} never struck, so it has tested nothing. Name a tool and a call that the agent makes; "
        "with no tool, a lost reply needs a write."
    )
