"""The options of a tool, as `@tool`, `wrap`, `http` and `mcp` all take them."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)

from replaybox._cassette.rules import SCOPE_FIELD
from replaybox._data.simulator_parameters import SimulatorParameters
from replaybox._errors import SandboxError
from replaybox._validation import Names, invalid, suggestion


def _check_place(place: str) -> str:
    if not place or place.count("{}") > 1:
        raise ValueError(f"{place!r} is neither a name such as 'ticket' nor a pattern such as '/tickets/{{}}'")
    return place


Ids = dict[Annotated[str, AfterValidator(_check_place)], Annotated[str, Field(min_length=1)] | None]


class ToolOptions(BaseModel):
    """Checked options. `tool` documents each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = Field(default=None, min_length=1)
    read_only: StrictBool = False
    scope: Names | None = None
    ignore: Names = ()
    volatile: Names = ()
    unordered: Names = ()
    ids: Ids = {}
    stub: Any = None
    always_run: StrictBool = False
    simulate: Callable[..., Any] | None = None
    never_run: StrictBool = False
    record_model: StrictBool = False
    reports_outages: StrictBool = False

    @property
    def is_stub(self) -> bool:
        return "stub" in self.model_fields_set  # None is a fine answer.

    @field_validator("scope")
    @classmethod
    def _check_braces(cls, scope: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for path in scope or ():
            if {"{", "}"} & set(SCOPE_FIELD.sub("", path)):
                raise ValueError(f"{path!r} has an unmatched brace. Write it like 'orders/{{order_id}}'")
        return scope

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.simulate:
            SimulatorParameters.of(self.simulate)
            if self.is_stub or self.always_run:
                raise ValueError("a stub or an always_run tool answers by itself, so it takes no `simulate`")
        elif self.never_run:
            raise ValueError("a never_run tool is answered by its simulator, so it needs `simulate=`")
        if self.is_stub and self.always_run:
            raise ValueError("a stub never runs, so it cannot also be always_run. Remove one of the two")
        if self.is_stub and self.scope is None and not self.read_only:
            raise ValueError(
                "a stub needs a `scope`, because the backend never sees its write. "
                "Use scope=() if no other tool can see the effect"
            )
        if ignored := set(self._scope_fields()) & set(self.ignore):
            raise ValueError(f"`{min(ignored)}` fills the scope, so it cannot be ignored")
        return self

    def check_arguments(self, parameters: Collection[str], label: str) -> None:
        """Refuse an `ignore` or a `scope` that names no argument."""
        for option, names in (("ignore", self.ignore), ("scope", self._scope_fields())):
            for name in names:
                if name not in parameters and name.partition(".")[0] not in parameters:
                    advice = suggestion(name, parameters)
                    raise SandboxError(f"{label}: `{option}` names {name!r}, which is not an argument. {advice}")

    def _scope_fields(self) -> list[str]:
        return [field for path in self.scope or () for field in SCOPE_FIELD.findall(path)]


def parse_options(options: Mapping[str, Any] | ToolOptions, label: str) -> ToolOptions:
    try:
        return ToolOptions.model_validate(options)
    except ValidationError as error:
        raise invalid(label, error, ToolOptions.model_fields) from None
