"""Copy a task's prompt and metadata, so that what one trial changes in them does not reach the next."""

from copy import deepcopy
from typing import Any

from replaybox._data.task import Task


def own_copy(task: Task) -> Task:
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
