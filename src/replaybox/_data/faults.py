"""A way to break a tool on purpose, and how one is named on the command line."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, field_validator, model_validator

from replaybox._errors import SandboxError
from replaybox._validation import invalid, suggestion
from replaybox._values.diff import MISSING

FaultKind = Literal["timeout", "rate-limit", "lost-reply"]
_Count = Annotated[int, Field(ge=1, strict=True)]


class Fault(BaseModel):
    """A failure to put in place of a tool's answer. Give a `kind`, `returns` or `raises`.

    Args:
        kind: `timeout`, `rate-limit` or `lost-reply`, each in the form that the struck tool would give it.
        tool: The tool's name. With none, any tool; for a fault that comes after the effect, any write.
        call: Which of the matching calls, counting from 1. Default: the first, or with no `tool`, the seed's choice.
        times: How many matching calls in a row it strikes. None is all from then on.
        returns: The answer, written as a `stub` for that tool would be.
        raises: An exception, or its class.
        after_effect: The call takes effect first, and only its answer is replaced. True for `lost-reply`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    kind: FaultKind | None
    tool: Annotated[str, Field(min_length=1)] | None
    call: _Count | None
    times: _Count | None
    returns: Any
    raises: Any
    after_effect: StrictBool

    def __init__(
        self,
        kind: FaultKind | None = None,
        *,
        tool: str | None = None,
        call: int | None = None,
        times: int | None = 1,
        returns: Any = MISSING,
        raises: Exception | type[Exception] | None = None,
        after_effect: bool | None = None,
        **unknown: Any,
    ) -> None:
        given = {"kind": kind, "tool": tool, "call": call, "times": times, "returns": returns, "raises": raises}
        given["after_effect"] = kind == "lost-reply" if after_effect is None else after_effect
        try:
            super().__init__(**given, **unknown)
        except ValidationError as error:
            raise invalid("Fault", error, Fault.model_fields) from None

    @field_validator("raises")
    @classmethod
    def _make_exception(cls, raises: Any) -> Any:
        if isinstance(raises, type) and issubclass(raises, Exception):
            try:
                return raises()
            except TypeError:
                raise ValueError(f"{raises.__name__} needs arguments, so pass an instance of it") from None
        if not (raises is None or isinstance(raises, Exception)):
            raise ValueError("give an exception, such as ConnectionError('reset')")
        return raises

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if sum([self.kind is not None, self.returns is not MISSING, self.raises is not None]) != 1:
            raise ValueError('give exactly one of a kind such as "timeout", `returns` and `raises`')
        if self.kind == "lost-reply" and not self.after_effect:
            raise ValueError('a reply is lost only after the effect. For a call that has none, use "timeout"')
        return self

    @property
    def is_placed_by_seed(self) -> bool:
        return self.tool is None and self.call is None

    def matches(self, tool: str, *, is_write: bool) -> bool:
        return tool == self.tool if self.tool else is_write or not self.after_effect


class PlacedFault(NamedTuple):
    """A fault as one trial is to meet it."""

    name: str
    fault: Fault
    calls_spared: int
    """How many matching calls pass before it strikes."""


def find_fault(name: str, defined: Mapping[str, Fault]) -> Fault:
    """The fault that `NAME` or `NAME:TOOL` stands for."""
    base, colon, tool = name.partition(":")
    known = {kind: Fault(kind) for kind in ("timeout", "rate-limit", "lost-reply")} | dict(defined)
    if base not in known:
        raise SandboxError(f"There is no fault {base!r}. {suggestion(base, known)}")
    if colon and not tool:
        raise SandboxError(f"The fault {name!r} names no tool. Write {base}:TOOL, or just {base}.")
    return known[base].model_copy(update={"tool": tool}) if tool else known[base]


def check_faults(faults: object, label: str) -> dict[str, Fault]:
    if not (isinstance(faults, Mapping) and all(isinstance(each, Fault) for each in faults.values())):
        raise SandboxError(f'{label}: `faults` maps names to faults, as in {{"down": Fault("timeout", times=None)}}.')
    for name in faults:
        if not (isinstance(name, str) and name.strip() and name.isprintable()) or ":" in name:
            raise SandboxError(f"{label}: the fault name {name!r} must be printable text with no colon.")
    return dict(faults)
