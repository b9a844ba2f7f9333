"""Give threads, pool jobs and child processes their place, so that none of them runs a live tool by accident.

A job in a thread pool works for whoever submitted it. A bare thread or another process works for no trial, and is
*guarded*: its tool calls are errors. Whatever the backend starts is part of the backend.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any

from replaybox._isolation.callers import BareThread, Unintercepted, caller
from replaybox._isolation.control import TrialControl

_MARKER = "REPLAYBOX_GUARDED"
_POPEN_ENV_POSITION = 10

_lock = threading.Lock()
_holders: set[object] = set()
_executor: ContextVar[Any] = ContextVar("replaybox_executor", default=None)
_guarded_by_parent = bool(os.environ.get(_MARKER))
if not _guarded_by_parent:
    os.environ.pop(_MARKER, None)  # In a copy of this environment it would pass for the work of `child_environment`.


def is_guarded() -> bool:
    """Whether a tool call from no trial is an error: a sandbox is open here, or was where this process started."""
    return _guarded_by_parent or bool(_holders)


@contextmanager
def opened() -> Iterator[None]:
    """Guard this process and the children that it starts, until the last holder leaves."""
    holder = object()
    with _lock:
        _holders.add(holder)
        _publish()
    try:
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            _publish()


def child_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without the guard, for a process that opens sandboxes of its own."""
    # An empty value rather than none, so that the choice survives being copied on its way to `Popen`.
    return _with_marker(env, "")


def _with_marker(env: Mapping[str, str], value: str) -> dict[str, str]:
    return {**{name: text for name, text in env.items() if os.fsdecode(name) != _MARKER}, _MARKER: value}


def _publish() -> None:
    # The environment reaches children however they are started, also by ways that `install` does not know.
    if not is_guarded():
        os.environ.pop(_MARKER, None)
    elif not os.environ.get(_MARKER):
        os.environ[_MARKER] = "1"


def _guards_children() -> bool:
    here = caller.get()
    return is_guarded() if here is None else not isinstance(here, Unintercepted) or here.grading


@cache
def install() -> None:
    """Patch the standard library's ways to start work elsewhere, each when it is imported."""
    from wrapt import register_post_import_hook

    def patch(module: str, owner: str, names: str, wrapper: Callable[..., Any]) -> None:
        def apply(imported: Any) -> None:
            for name in names.split():
                _wrap(getattr(imported, owner), name, wrapper)

        register_post_import_hook(apply, module)

    _wrap(threading.Thread, "start", _start_thread)
    _wrap(os, "system", _run_shell)
    patch("concurrent.futures.thread", "ThreadPoolExecutor", "submit", _submit_to_thread)
    patch("concurrent.futures.process", "ProcessPoolExecutor", "submit", _submit_to_process)
    patch("multiprocessing.pool", "Pool", "apply_async _map_async imap imap_unordered", _submit_to_pool)
    patch("multiprocessing.pool", "ThreadPool", "__init__", _without_place)
    patch("multiprocessing.process", "BaseProcess", "start", _start_process)
    patch("subprocess", "Popen", "__init__", _open_subprocess)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)


def _inherited(here: TrialControl | Unintercepted | BareThread) -> Unintercepted | BareThread:
    if isinstance(here, Unintercepted):
        return Unintercepted(grading=here.grading)
    return here if isinstance(here, BareThread) else BareThread(here)


def _start_thread(start: Callable[..., None], thread: Any) -> None:
    here = caller.get()
    if here is not None and thread.ident is None:
        inherited = _inherited(here)
        run = thread.run

        def run_in_place() -> None:
            del thread.run  # Leave no cycle that would keep the thread and the trial alive.
            caller.set(inherited)
            run()

        thread.run = run_in_place
    start(thread)


def _without_place(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call something that may start a pool's workers, which go on to serve other callers."""
    token = caller.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        caller.reset(token)


def _run_in_copy(context: Context, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return context.copy().run(job, *args, **kwargs)  # `map` runs one job on many threads; a context has room for one.


def _for_thread(job: Callable[..., Any]) -> Callable[..., Any]:
    return job if caller.get() is None and not _holders else partial(_run_in_copy, copy_context(), job)


def _submit_to_thread(submit: Callable[..., Any], executor: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A pool that runs whole sandboxes keeps its size: none of them needs another of its threads to finish.
    token = _executor.set(None if caller.get() is None else executor)
    try:
        return _without_place(submit, executor, _for_thread(job), *args, **kwargs)
    finally:
        _executor.reset(token)


@contextmanager
def standing_aside() -> Iterator[None]:
    """While a job waits for the backend, its pool gets a thread in its place: the holder may need one to finish."""
    executor = _executor.get()
    if executor is None:
        yield
        return
    with executor._shutdown_lock:
        executor._max_workers += 1
        if not executor._shutdown:
            while executor._idle_semaphore.acquire(blocking=False):
                pass  # Before Python 3.12 it also counts threads that are busy again.
            _without_place(executor._adjust_thread_count)
    try:
        yield
    finally:
        with executor._shutdown_lock:
            executor._max_workers -= 1


def _set_guard(guarded: bool) -> None:
    global _guarded_by_parent
    _guarded_by_parent = guarded
    _publish()


def _run_with_guard(guarded: bool, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A worker process may be older than the sandbox, or outlive it, so each job brings its own guard.
    _set_guard(guarded)
    return _without_place(job, *args, **kwargs)


def _for_process(job: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_run_with_guard, _guards_children(), job)


def _submit_to_process(submit: Callable[..., Any], executor: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    return submit(executor, _for_process(job), *args, **kwargs)


def _submit_to_pool(submit: Callable[..., Any], pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    from multiprocessing.pool import ThreadPool

    return submit(pool, _for_thread(func) if isinstance(pool, ThreadPool) else _for_process(func), *args, **kwargs)


class _GuardOnArrival:
    """Sets the guard of the process that unpickles it. A fork server's children do not get today's environment."""

    def __init__(self, guarded: bool) -> None:
        self.guarded = guarded

    def __reduce__(self) -> tuple[Callable[[bool], None], tuple[bool]]:
        return _set_guard, (self.guarded,)


def _start_process(start: Callable[..., None], process: Any) -> None:
    process._replaybox_guard = _GuardOnArrival(_guards_children())
    start(process)


def _after_fork() -> None:
    global _lock
    guarded = _guards_children()
    _lock = threading.Lock()  # The thread that held it may not exist here.
    _holders.clear()
    here = caller.get()
    caller.set(_inherited(here) if isinstance(here, Unintercepted) else None)
    _set_guard(guarded)


def _environment_for_child(env: Mapping[str, str] | None) -> Mapping[str, str] | None:
    if caller.get() is None and (env is None or not is_guarded()):
        return env
    if env is not None and env.get(_MARKER) == "":
        return env
    return _with_marker(os.environ if env is None else env, "1" if _guards_children() else "")


def _open_subprocess(init: Callable[..., None], popen: Any, /, *args: Any, **kwargs: Any) -> None:
    if len(args) > _POPEN_ENV_POSITION:
        before, (env, *after) = args[:_POPEN_ENV_POSITION], args[_POPEN_ENV_POSITION:]
        init(popen, *before, _environment_for_child(env), *after, **kwargs)
    else:
        init(popen, *args, **{**kwargs, "env": _environment_for_child(kwargs.get("env"))})


def _run_shell(system: Callable[..., int], command: Any) -> int:
    if caller.get() is not None and not _guards_children():
        command = (f"set {_MARKER}=& " if os.name == "nt" else f"unset {_MARKER}; ") + os.fsdecode(command)
    return system(command)
