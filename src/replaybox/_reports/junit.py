"""Write a run as JUnit XML: a suite for each variant, and a case for each task. It is red unless the gate passed."""

from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from replaybox._files import shown
from replaybox._reports.commands import repro_command
from replaybox._reports.divergence import divergence
from replaybox._reports.numbers import span, tally
from replaybox._reports.terminal import plain, printable
from replaybox._reports.transcript import trial_lines
from replaybox._reports.variants import variant_title, with_scores
from replaybox._runs.store import Run
from replaybox._scores.result import GATING_KINDS, Result, TaskResult, VariantResult
from replaybox._scores.variants import conditions

_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_MOST_TRIALS_LISTED = 50


def junit_xml(run: Run, result: Result) -> bytes:
    root = Element("testsuites")
    root.extend(_suite(part, scores) for part, scores in with_scores(run, result))
    _add_totals(root, result.suite)
    for element in root.iter():
        # XML has no way at all to write most control characters.
        element.attrib = {name: printable(value) for name, value in element.attrib.items()}
        element.text = element.text and printable(element.text)
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"


def _suite(run: Run, result: Result) -> Element:
    suite = Element("testsuite", timestamp=run.info.started.isoformat(timespec="seconds"))
    # CI servers tell cases apart by their class and name alone, so the class holds the variant.
    title = f"{result.suite} [{variant}]" if (variant := variant_title(result)) else result.suite
    properties = SubElement(suite, "properties")
    for name, value in _properties(result).items():
        SubElement(properties, "property", name=name, value=value)
    prompts = {task.id: task.prompt for task in run.info.tasks}
    for task in result.tasks:
        taken = sum(each.seconds for each in run.summaries(task.id))
        case = SubElement(suite, "testcase", classname=f"{title}.{task.kind}", name=task.id, time=f"{taken:.3f}")
        if task.passed < task.n:
            tag, why = _element_for(task, result)
            message = f"{why}{tally(task)}: {task.reason}"
            details = SubElement(case, tag, message=message, type=task.shape)
            details.text = "\n".join(_details(run, task, prompts[task.id]))
    red = "failure" if result.gate == "failed" else "error"
    if result.gate != "passed" and suite.find(f"testcase/{red}") is None:
        case = SubElement(suite, "testcase", classname=title, name="gate", time="0")
        SubElement(case, red, message=f"Gate {result.gate}: {result.gate_reason}", type=result.gate)
    _add_totals(suite, title)
    return suite


def _add_totals(element: Element, name: str) -> None:
    cases = element.findall(".//testcase")
    totals = {counter: str(len(element.findall(f".//testcase/{tag}"))) for counter, tag in _COUNTERS.items()}
    seconds = sum(float(case.attrib["time"]) for case in cases)
    element.attrib |= {"name": name, "tests": str(len(cases)), **totals, "time": f"{seconds:.3f}"}


def _element_for(task: TaskResult, result: Result) -> tuple[str, str]:
    """The element for a task that did not pass every trial, and the start of its message."""
    if task.kind not in GATING_KINDS:
        return "skipped", "capability task, which never gates: "
    if result.gate == "passed":
        return "skipped", "within what the gate allows: "
    return "failure" if task.failed else "error", ""


def _properties(result: Result) -> dict[str, str]:
    optional = {"label": result.label, "cost": result.usage.cost, "judge_cost": result.usage.judge_cost}
    variant: dict[str, str] = {}
    if isinstance(result, VariantResult):
        variant = {"variant": result.name, **conditions(result.params, result.fault)}
        variant |= {} if result.struck is None else {"struck": str(result.struck)}
    return {
        **variant,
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
