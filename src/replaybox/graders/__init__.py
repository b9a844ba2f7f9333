"""Ready graders. Each function here builds one, and each failure shows what was expected against what was found."""

from replaybox.graders._answer import answer_contains, answer_matches
from replaybox.graders._calls import at_most, expected_writes, never, only_writes
from replaybox.graders._combine import all_of, any_of, not_
from replaybox.graders._judge import anthropic_model, judge, openai_model
from replaybox.graders._state import close_to, equals, no_duplicates, only_changed, same_state_as, subset

__all__ = [
    "all_of",
    "answer_contains",
    "answer_matches",
    "anthropic_model",
    "any_of",
    "at_most",
    "close_to",
    "equals",
    "expected_writes",
    "judge",
    "never",
    "no_duplicates",
    "not_",
    "only_changed",
    "only_writes",
    "openai_model",
    "same_state_as",
    "subset",
]
