"""Write a run as JUnit XML: a test case for each task. The file is red exactly when the gate did not pass."""

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from replaybox._files import shown
from replaybox._reports.commands import repro_command
from replaybox._reports.divergence import divergence
from replaybox._reports.numbers import span, tally
from replaybox._reports.terminal import plain, printable
from replaybox._reports.transcript import trial_lines
from replaybox._runs.store import Run
from replaybox._scores.result import GATING_KINDS, Result, TaskResult

_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_MOST_TRIALS_LISTED = 50


def junit_xml(run: Run, result: Result) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", timestamp=run.info.started.isoformat(timespec="seconds"))
    properties = SubElement(suite, "properties")
    for name, value in _properties(result).items():
        SubElement(properties, "property", name=name, value=value)
    prompts = {task.id: task.prompt for task in run.info.tasks}
    seconds = 0.0
    for task in result.tasks:
        seconds += (taken := sum(each.seconds for each in run.summaries(task.id)))
        case = SubElement(suite, "testcase", classname=f"{result.suite}.{task.kind}", name=task.id, time=f"{taken:.3f}")
        if task.passed < task.n:
            tag, why = _element_for(task, result)
            message = f"{why}{tally(task)}: {task.reason}"
            details = SubElement(case, tag, message=message, type=task.shape)
            details.text = "\n".join(_details(run, task, prompts[task.id]))
    red = "failure" if result.gate == "failed" else "error"
    if result.gate != "passed" and suite.find(f"testcase/{red}") is None:
        case = SubElement(suite, "testcase", classname=result.suite, name="gate", time="0")
        SubElement(case, red, message=f"Gate {result.gate}: {result.gate_reason}", type=result.gate)
    totals = {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in _COUNTERS.items()}
    for element in (root, suite):
        element.attrib |= {"name": result.suite, "tests": str(len(suite) - 1), **totals, "time": f"{seconds:.3f}"}
    for element in root.iter():
        # XML has no way at all to write most control characters.
        element.attrib = {name: printable(value) for name, value in element.attrib.items()}
        element.text = element.text and printable(element.text)
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _element_for(task: TaskResult, result: Result) -> tuple[str, str]:
    """The element for a task that did not pass every trial, and the start of its message."""
    if task.kind not in GATING_KINDS:
        return "skipped", "capability task, which never gates: "
    if result.gate == "passed":
        return "skipped", "within what the gate allows: "
    return "failure" if task.failed else "error", ""


def _properties(result: Result) -> dict[str, str]:
    optional = {"label": result.label, "cost": result.usage.cost, "judge_cost": result.usage.judge_cost}
    return {
        "gate": result.gate,
        "gate_reason": result.gate_reason,
        "mode": result.mode,
        "k": str(result.k),
        "simulated": str(result.simulated),
        "simulated_unchecked": str(result.simulated_unchecked),
        "pass_rate": span(result.pass_rate, 3),
        "pass_at_k": span(result.pass_at_k, 3),
        "pass_hat_k": span(result.pass_hat_k, 3),
    } | {name: str(value) for name, value in optional.items() if value not in (None, "")}


def _details(run: Run, task: TaskResult, prompt: str) -> Iterator[str]:
    not_passed = [each for each in run.summaries(task.id) if each.verdict != "passed"]
    yield from (f"trial {each.index} {each.verdict}: {each.reason}" for each in not_passed[:_MOST_TRIALS_LISTED])
    if len(not_passed) > _MOST_TRIALS_LISTED:
        yield f"and {len(not_passed) - _MOST_TRIALS_LISTED:,} more"
    if task.shape == "flaky":
        yield from ("", *divergence(run.trials(task.id), live=run.info.mode == "live"))
    if (index := task.first_failed if task.failed else task.first_unresolved) is not None:
        yield from ("", plain(trial_lines(run.trial(task.id, index), prompt, brief=True)))
        yield from ("", repro_command(run, shown(run.folder), task.id, index))
