"""The options of a tool, as `@tool`, `wrap`, `http` and `mcp` all take them."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from replaybox._cassette.computed import Computed
from replaybox._cassette.rules import SCOPE_FIELD
from replaybox._data.simulator_parameters import SimulatorParameters
from replaybox._errors import SandboxError
from replaybox._validation import Names, invalid, suggestion, takes_one_argument


def _check_place(place: str) -> str:
    if not place or place.count("{}") > 1:
        raise ValueError(f"{place!r} is neither a name such as 'ticket' nor a pattern such as '/tickets/{{}}'")
    return place


Ids = dict[Annotated[str, AfterValidator(_check_place)], Annotated[str, Field(min_length=1)] | None]


def _check_function(function: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ValueError("give a plain function, which returns its answer at once")
    return function


def _check_conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    if not takes_one_argument(function):
        raise ValueError("the function must take one argument, the value")
    return _check_function(function)


def _or_function(value: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return _check_function(value) if callable(value) else check(value)
    except ValidationError as error:  # A union's own message would list every member.
        raise ValueError(f"{error.errors()[0]['msg']}, or a function of the arguments") from None


_OR_FUNCTION = WrapValidator(_or_function)


class ToolOptions(BaseModel):
    """Checked options. `tool` documents each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = Field(default=None, min_length=1)
    read_only: Annotated[StrictBool | Callable[..., Any], _OR_FUNCTION] = False
    scope: Annotated[Names | Callable[..., Any] | None, _OR_FUNCTION] = None
    match: dict[str, Annotated[Callable[..., Any], AfterValidator(_check_conversion)]] = {}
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

    @property
    def scope_paths(self) -> tuple[str, ...] | None:
        """The scope, unless it is a function."""
        return None if callable(self.scope) else self.scope

    def computed(
        self, tool: str, parameters: Sequence[str] | None = None, parts: Sequence[str] = ()
    ) -> Computed | None:
        """The options that are functions of the arguments, if any is."""
        given = {"read_only": self.read_only, "scope": self.scope}
        functions = {option: value for option, value in given.items() if callable(value)}
        return (
            Computed(tool, functions, self.match, parameters, self.ignore, parts) if functions or self.match else None
        )

    @field_validator("scope")
    @classmethod
    def _check_braces(cls, scope: Any) -> Any:
        for path in () if callable(scope) else scope or ():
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
        if self.is_stub and self.scope is None and self.read_only is not True:
            raise ValueError(
                "a stub needs a `scope`, because the backend never sees its write. "
                "Use scope=() if no other tool can see the effect"
            )
        if ignored := set(self._scope_fields()) & set(self.ignore):
            raise ValueError(f"`{min(ignored)}` fills the scope, so it cannot be ignored")
        if ignored := self.match.keys() & set(self.ignore):
            raise ValueError(f"`{min(ignored)}` is in both `match` and `ignore`. Take it out of one")
        return self

    def check_arguments(self, parameters: Collection[str], label: str, can_ignore: Callable[[str], bool]) -> None:
        """Refuse an `ignore`, a `match` or a `scope` that names no argument. `ignore` may also name a held value."""
        for option, names in (("ignore", self.ignore), ("match", self.match), ("scope", self._scope_fields())):
            for name in names:
                is_argument = name in parameters or name.partition(".")[0] in parameters
                if not (is_argument or (option == "ignore" and can_ignore(name))):
                    advice = suggestion(name, parameters)
                    raise SandboxError(f"{label}: `{option}` names {name!r}, which is not an argument. {advice}")

    def _scope_fields(self) -> list[str]:
        return [field for path in self.scope_paths or () for field in SCOPE_FIELD.findall(path)]


def parse_options(options: Mapping[str, Any] | ToolOptions, label: str) -> ToolOptions:
    try:
        return ToolOptions.model_validate(options)
    except ValidationError as error:
        raise invalid(label, error, ToolOptions.model_fields) from None
