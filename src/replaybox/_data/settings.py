"""The options that `Suite` and `Sandbox` share."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated, Any, Literal, TypedDict
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    ValidationError,
    field_validator,
)

from replaybox._copies.postgres.definition import Postgres, check_database
from replaybox._data.endpoint_patterns import Endpoint, parse_patterns
from replaybox._data.options import Ids, ToolOptions, parse_options
from replaybox._redaction.names import Exempt
from replaybox._validation import Names, Timestamp, invalid

Mode = Literal["replay", "record", "record-reads", "live"]
MODES: tuple[Mode, ...] = ("replay", "record", "record-reads", "live")
RECORDING: tuple[Mode, ...] = ("record", "record-reads")
EVERY_LOCAL_TOOL = "*"
"""In `mcp`, stands for every tool of a server that is started on `trial.dir`."""


def _parse_clock(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return datetime.fromisoformat(value.strip())
    except ValueError:
        raise ValueError(f"{value!r} is not an ISO time such as '2026-03-01T09:00:00Z'") from None


def _check_year(clock: datetime) -> datetime:
    if clock.year in (MINYEAR, MAXYEAR):  # In another time zone it may be no date at all.
        raise ValueError(f"the year must be from {MINYEAR + 1} to {MAXYEAR - 1}")
    return clock


Clock = Annotated[Timestamp, BeforeValidator(_parse_clock), AfterValidator(_check_year)]


class SharedOptions(TypedDict, total=False):
    """For type checkers. `Settings` documents and validates them."""

    database: Postgres | None
    isolated: bool
    volatile: str | Sequence[str]
    unordered: str | Sequence[str]
    ids: Mapping[str, str | None]
    clock: str | datetime | None
    timezone: str
    live_hosts: str | Sequence[str]
    allow: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    redact: str | re.Pattern[str] | Sequence[str | re.Pattern[str]] | Mapping[str | re.Pattern[str], bool]
    timeout: float | None
    max_calls: int | None
    http: Mapping[str, Mapping[str, Any]]
    mcp: Mapping[str, Mapping[str, Any]]


class Settings(BaseModel):
    """Checked options of a suite or a sandbox."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    setup: Callable[..., Any] | None = None
    snapshot: Callable[..., Any] | None = None
    database: Annotated[Postgres | None, PlainValidator(check_database)] = None
    isolated: StrictBool = False
    """`setup` gives each trial a backend of its own, so trials need not take turns."""
    volatile: Names = ()
    unordered: Names = ()
    ids: Ids = {}
    clock: Clock | None = None
    timezone: str = "UTC"
    live_hosts: Names = ()
    allow: Names = ()
    """The programs, SQLite files and provider-hosted tools that stay live in replay."""
    redact: tuple[Any, ...] = ()
    timeout: Annotated[float, Field(gt=0)] | None = 900
    max_calls: Annotated[int, Field(ge=0)] | None = 5000
    http: Annotated[tuple[Endpoint, ...], PlainValidator(parse_patterns)] = ()
    mcp: dict[str, ToolOptions] = {}
    record_model: StrictBool = False
    simulators: bool = True
    """False in a run that leaves their calls as misses."""
    model_limiter: Any = None
    """Set by a run that limits model requests per minute."""

    @field_validator("mcp", mode="before")
    @classmethod
    def _parse_mcp(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if value.get(EVERY_LOCAL_TOOL, only := {"always_run": True}) != only:
            raise ValueError(f"'*' is every tool of a server on trial.dir, and takes only {only}. Name the others")
        return {name: parse_options(options, f"mcp[{name!r}]") for name, options in value.items()}

    @field_validator("allow", mode="before")
    @classmethod
    def _parse_allow(cls, value: Any) -> Any:
        items = value if isinstance(value, list | tuple | set | frozenset) else (value,)
        if not all(isinstance(item, str | os.PathLike) and item for item in items):
            raise ValueError('give the names of programs, SQLite files or hosted tools, such as ["git", "cache.db"]')
        return [os.fspath(item) for item in items]

    @field_validator("redact", mode="before")
    @classmethod
    def _parse_redact(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            if not all(hide is True or (hide is False and isinstance(item, str)) for item, hide in value.items()):
                raise ValueError("map each entry to True to hide it, or a field's name to False to exempt it")
            value = [item if hide else Exempt(item) for item, hide in value.items()]
        items = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
        if not all(isinstance(item, str | re.Pattern | Exempt) for item in items):
            raise ValueError("give field names, secret values or compiled patterns")
        return items

    def aware(self, clock: datetime) -> datetime:
        """A clock with no offset is local time in `timezone`."""
        return clock if clock.tzinfo else clock.replace(tzinfo=ZoneInfo(self.timezone))


def parse_settings(options: Mapping[str, Any], label: str, own: Iterable[str] = ()) -> Settings:
    """`own` are the caller's other options, one of which a misspelt name may mean."""
    try:
        return Settings.model_validate(options)
    except ValidationError as error:
        raise invalid(label, error, [*own, *SharedOptions.__annotations__]) from None
