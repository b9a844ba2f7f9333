"""Count the verdicts of a test's trials, and decide the test from them."""

from dataclasses import dataclass, field
from fractions import Fraction

import pytest
from pydantic import Field, ValidationError, validate_call

from replaybox._errors import SandboxError
from replaybox._scores.statistics import all_pass

_USAGE = "Write it as @pytest.mark.trials(8), or trials(8, k=4, min_pass_k=0.5)."


@dataclass
class Tally:
    """The arguments of a `trials` marker, and the verdicts so far. Errors are kept by the index of their trial."""

    n: int
    k: int
    min_pass_k: float | None
    passed: int = 0
    struck: int | None = None
    """In how many trials the fault struck, if there is one."""
    failed: dict[int, BaseException] = field(default_factory=dict)
    unresolved: dict[int, BaseException] = field(default_factory=dict)

    @property
    def done(self) -> int:
        return self.passed + len(self.failed) + len(self.unresolved)

    def _pass_hat_k(self) -> tuple[Fraction, Fraction]:
        """With the unresolved trials as failures, and as passes."""
        return all_pass(self.n, self.passed, self.k), all_pass(self.n, self.n - len(self.failed), self.k)

    def summary(self) -> str:
        low, high = (f"{float(value):.2f}" for value in self._pass_hat_k())
        unresolved = f", {len(self.unresolved)} unresolved" if self.unresolved else ""
        struck = "" if self.struck is None else f", the fault struck in {self.struck}"
        estimate = low if low == high else f"{low} to {high}"
        return f"{self.passed}/{self.n} passed{unresolved}, pass^{self.k} {estimate}{struck}"

    def failure(self) -> BaseException | None:
        """The error that the test fails with: that of the first trial to blame, with the counts as a note."""
        needed = Fraction(1 if self.min_pass_k is None else str(self.min_pass_k))
        low, high = self._pass_hat_k()
        if low >= needed:
            return None
        verdict, trials = ("Failed", self.failed) if high < needed else ("Unresolved", self.unresolved)
        index, error = next(iter(trials.items()))
        bar = "every trial must pass" if self.min_pass_k is None else f"min_pass_k is {self.min_pass_k}"
        error.add_note(f"{verdict}: {self.summary()}; {bar}. This is trial {index}, counting from 0.")
        return error


def read_marker(marker: pytest.Mark) -> Tally:
    @validate_call(config={"strict": True})
    def trials(
        n: int = Field(ge=1), k: int | None = Field(None, ge=1), min_pass_k: float | None = Field(None, ge=0, le=1)
    ) -> Tally:
        if k is not None and k > n:
            raise SandboxError(f"The trials marker has k={k} but only n={n} trials. Raise n or lower k.")
        return Tally(n, k or n, min_pass_k)

    try:
        return trials(*marker.args, **marker.kwargs)
    except ValidationError as error:
        problem = error.errors()[0]
        name = {0: "n", 1: "k", 2: "min_pass_k"}.get(problem["loc"][0], problem["loc"][0])  # type: ignore[arg-type]
        raise SandboxError(f"The trials marker's `{name}` is wrong: {problem['msg']}. {_USAGE}") from None
