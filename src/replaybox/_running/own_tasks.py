"""Show each trial on the shared loop only its own tasks: an agent that tidies up may cancel all that it sees."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from replaybox._isolation.callers import caller
from replaybox._isolation.control import TrialControl

_all_tasks = asyncio.all_tasks
_owners: WeakKeyDictionary[asyncio.Task[Any], int] = WeakKeyDictionary()
"""By id, since a trial can hold on to its tasks."""


def keep_tasks_apart(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_task_factory(_create_task)
    asyncio.all_tasks = _visible_tasks


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coroutine, loop=loop, **options)
    if trial := _trial():
        _owners[task] = id(trial)
    return task


def _visible_tasks(loop: asyncio.AbstractEventLoop | None = None) -> set[asyncio.Task[Any]]:
    loop, trial = loop or asyncio.get_running_loop(), _trial()
    if trial is None or loop.get_task_factory() is not _create_task:
        return _all_tasks(loop)
    return {task for task in _all_tasks(loop) if _owners.get(task) == id(trial) or task is asyncio.current_task(loop)}


def _trial() -> TrialControl | None:
    here = caller.get()
    return here if isinstance(here, TrialControl) else None
