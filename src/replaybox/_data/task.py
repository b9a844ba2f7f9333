"""A task: what the agent is asked, and how the outcome is judged."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationError, field_validator

from replaybox._copies.folder import check_files
from replaybox._copies.postgres.definition import Postgres, check_database
from replaybox._data.settings import Clock
from replaybox._validation import Names, invalid, takes_one_argument

Kind = Literal["critical", "regression", "capability"]
Grader = Callable[[Any], Any]

_PATH_LIKE = re.compile(r"^[/\\~]|^[A-Za-z]:[/\\]|(^|[/\\])\.\.?($|[/\\])")


def check_name(name: str) -> str:
    """Task ids and suite names become file names, and are typed on the command line."""
    if not name.strip() or not name.isprintable():
        raise ValueError("must be printable text, and not empty")
    if _PATH_LIKE.search(name):
        raise ValueError(f"{name!r} looks like a path. Use a plain name such as 'broken-order'")
    return name


def check_state(state: Any) -> Any:
    # A copy of one of these is the thing itself, so it could hold no trial's own changes.
    if isinstance(state, str | bytes | int | float | os.PathLike | type | FunctionType | ModuleType):
        raise ValueError(f"must be a mapping or an object that can be deep-copied, not a {type(state).__name__}")
    return state


def anchor_files(files: Any) -> Any:
    """Checked, and safe from an agent that changes the working folder."""
    check_files(files)
    return Path(files).absolute() if isinstance(files, str | os.PathLike) else files


class Task(BaseModel):
    """One job for the agent, tried several times.

    A failure of a `critical` or `regression` task fails the gate; `capability` tasks are only reported. `trials`,
    `clock` and `database` override the run's and the suite's. Each trial gets a fresh copy of `state`, `files` and
    `database`. Tasks of one `world` start in the same state of the backend, and share one cassette.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    prompt: Any
    graders: tuple[Grader, ...]
    kind: Kind = "regression"
    tags: Names = ()
    world: Annotated[str, AfterValidator(check_name)] | None = None
    trials: Annotated[int, Field(ge=1)] | None = None
    clock: Clock | None = None
    state: Any = None
    files: Any = None
    database: Annotated[Postgres | None, PlainValidator(check_database)] = None
    metadata: dict[str, Any] = {}

    def __init__(
        self,
        id: str,
        prompt: Any,
        graders: Grader | Iterable[Grader] = (),
        *,
        kind: Kind = "regression",
        tags: str | Iterable[str] = (),
        world: str | None = None,
        trials: int | None = None,
        clock: str | datetime | None = None,
        state: Any = None,
        files: str | os.PathLike[str] | Mapping[str, str | bytes | Path] | None = None,
        database: Postgres | None = None,
        metadata: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> None:
        given: dict[str, Any]
        given = {"kind": kind, "tags": tags, "trials": trials, "clock": clock, "state": state, "files": files}
        given |= {"database": database, "world": world}
        graders = [graders] if callable(graders) else graders
        try:
            super().__init__(id=id, prompt=prompt, graders=graders, metadata=metadata or {}, **given, **unknown)
        except ValidationError as error:
            raise invalid(f"Task {id!r}", error, Task.model_fields) from None

    def __hash__(self) -> int:
        return hash(self.id)

    _check_id = field_validator("id")(check_name)
    _check_state = field_validator("state")(check_state)
    _anchor_files = field_validator("files")(anchor_files)

    @field_validator("graders")
    @classmethod
    def _check_graders(cls, graders: tuple[Grader, ...]) -> tuple[Grader, ...]:
        if not graders:
            raise ValueError("a task with no graders would always pass. Give it at least one")
        if unfit := [getattr(each, "__name__", "it") for each in graders if not takes_one_argument(each)]:
            raise ValueError(f"{unfit[0]} must take one argument, the outcome")
        return graders


def cassette_name(task: Task) -> str:
    return task.world or task.id


def by_cassette(tasks: Iterable[Task]) -> dict[str, list[Task]]:
    """Tasks by the cassette that they share. A task with no `world` is a group of its own."""
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        groups.setdefault(cassette_name(task), []).append(task)
    return groups


def own_copy(task: Task) -> Task:
    """With a copy of its prompt and metadata, so that what one trial changes in them does not reach the next."""
    if isinstance(task.prompt, str) and not task.metadata:
        return task.model_copy(update={"metadata": {}})
    copies: dict[int, Any] = {}
    prompt = _copy(task.prompt, copies, shares_handles=False)
    return task.model_copy(update={"prompt": prompt, "metadata": _copy(task.metadata, copies, shares_handles=True)})


def _copy(value: Any, copies: dict[int, Any], *, shares_handles: bool) -> Any:
    """A deep copy, in which whatever cannot be copied is shared.

    A handle is an object that equals only itself, such as a client. `setup` and `snapshot` get the task itself, so a
    copy of a backend in its metadata would hide the agent's changes from them.
    """
    kind = type(value)
    if id(value) in copies:
        return copies[id(value)]
    if kind is dict:
        mapping = copies[id(value)] = {}
        mapping.update({key: _copy(item, copies, shares_handles=shares_handles) for key, item in value.items()})
        return mapping
    if kind in (list, tuple):
        items = copies[id(value)] = []
        items += [_copy(item, copies, shares_handles=shares_handles) for item in value]
        copies[id(value)] = items if kind is list else tuple(items)
        return copies[id(value)]
    if kind in (str, int, float) or (shares_handles and not any("__eq__" in vars(each) for each in kind.__mro__[:-1])):
        return value
    try:
        return copies.setdefault(id(value), deepcopy(value))
    except Exception:
        return value
