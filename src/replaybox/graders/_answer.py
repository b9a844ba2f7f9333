"""Graders of the agent's final answer."""

import re

from replaybox._data.outcome import Outcome
from replaybox._errors import SandboxError
from replaybox.graders._wording import Check, Verdict, named, shown, spelled


def answer_contains(*texts: str, match_case: bool = False) -> Check:
    """The answer holds each of these texts, in any letter case unless `match_case`."""
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise SandboxError(f"answer_contains() takes one or more pieces of text, not {shown(list(texts))}.")
    fold = str if match_case else str.casefold

    @named(f"answer_contains({', '.join(map(repr, texts))})")
    def grade(outcome: Outcome) -> Verdict:
        answer = fold(_answer_text(outcome))
        if absent := [text for text in texts if fold(text) not in answer]:
            return False, f"expected {' and '.join(map(repr, absent))} in the answer, found {shown(outcome.output)}"
        return True, ""

    return grade


def answer_matches(pattern: str | re.Pattern[str]) -> Check:
    """The regular expression matches somewhere in the answer."""
    try:
        regex = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise SandboxError(f"answer_matches(): {pattern!r} is not a regular expression: {error}.") from None
    if not regex.pattern:
        raise SandboxError("answer_matches(): an empty pattern matches every answer.")

    @named(f"answer_matches({regex.pattern})")
    def grade(outcome: Outcome) -> Verdict:
        if regex.search(_answer_text(outcome)):
            return True, ""
        return False, f"expected a match of /{regex.pattern}/ in the answer, found {shown(outcome.output)}"

    return grade


def _answer_text(outcome: Outcome) -> str:
    """The answer as text. No answer is empty, so that it does not contain "no"."""
    output = outcome.output
    return "" if output is None else output if isinstance(output, str) else spelled(output)
