"""See what `setup`, `snapshot` and the real tools read of their task."""

from collections.abc import Callable
from typing import Any

from replaybox._data.task import Task

_FIELDS = frozenset(Task.model_fields) - {"id", "graders"}
_WHOLE = ("__iter__", "__len__", "__eq__", "__or__", "__ror__", "__repr__", "keys", "values", "items", "copy")


def watched(task: Task, reads: set[str]) -> Task:
    """A copy that adds to `reads` each field that is read, as `prompt` or `metadata.days`."""
    metadata = _Metadata(_own_copy(task.metadata))
    metadata.reads = reads
    fields: dict[str, Any] = {**vars(task), "metadata": metadata, "state": _own_copy(task.state)}
    copy = _WatchedTask.model_construct(**fields)
    object.__setattr__(copy, "_reads", reads)
    return copy


def names_read(reads: set[str]) -> list[str]:
    """Metadata that was fetched, but of which no key was seen to be read, went to code that we cannot watch."""
    names = set(reads)
    if "metadata?" in names and not any(name.startswith("metadata.") for name in names):
        names.add("metadata")
    return sorted(names - {"metadata?"})


def value_read(task: Task, name: str) -> Any:
    field, is_inside, key = name.partition(".")
    return task.metadata.get(key) if is_inside else getattr(task, field, None)


def _own_copy(value: Any) -> Any:
    """The backend may keep and change what it is given. Objects stay as they are, since they may be handles."""
    if type(value) is dict:
        return {key: _own_copy(each) for key, each in value.items()}
    return [_own_copy(each) for each in value] if type(value) is list else value


class _WatchedTask(Task):
    """A task that notes which of its fields are read."""

    __slots__ = ("_reads",)

    def __getattribute__(self, name: str) -> Any:
        if name in _FIELDS or name in ("model_dump", "model_dump_json", "model_copy"):
            reads: set[str] = getattr(self, "_reads", set())
            reads.update(["metadata?" if name == "metadata" else name] if name in _FIELDS else _FIELDS)
        return super().__getattribute__(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and (self.id, self.graders) == (other.id, other.graders)

    __hash__ = Task.__hash__


class _Metadata(dict[str, Any]):
    """A task's metadata, which notes the keys that are read."""

    reads: set[str]

    def __getitem__(self, key: str) -> Any:
        self.reads.add(f"metadata.{key}")
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.reads.add(f"metadata.{key}")
        return super().__contains__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  # This is `get`.

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _reading_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(metadata: _Metadata, *args: Any) -> Any:
        metadata.reads.add("metadata")
        return method(metadata, *args)

    return read


for _name in _WHOLE:
    setattr(_Metadata, _name, _reading_all(getattr(dict, _name)))
