"""Give threads, pool jobs and child processes their caller, so that none of them runs a live tool by accident.

A job in a thread pool works for whoever submitted it. A bare thread or another process works for no trial, and is
*guarded*: its tool calls are errors. Whatever the backend starts is part of the backend.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any
lazy from multiprocessing.pool import ThreadPool

from replaybox._data.settings import Settings
from replaybox._isolation import freezing, patches
from replaybox._isolation.always_running import always_running_for
from replaybox._isolation.callers import BareThread, Caller, Unintercepted, caller
from replaybox._isolation.patches import Patch

_MARKER = "REPLAYBOX_GUARDED"
_POPEN_ENV_POSITION = 10
_OUTLIVING_WORKERS = "a worker process or a fork server may outlive the sandbox, and must be told that it has closed"

_lock = threading.Lock()
_holders: dict[object, Settings] = {}
_executor: ContextVar[Any] = ContextVar("replaybox_executor", default=None)
_guarded_by_parent = bool(os.environ.get(_MARKER))
if not _guarded_by_parent:
    # An empty marker left here would be copied to children, as if `child_environment` had been asked for them.
    os.environ.pop(_MARKER, None)


def is_guarded() -> bool:
    """Whether a tool call from no trial is an error: a sandbox is open here, or was where this process started."""
    return _guarded_by_parent or bool(_holders)


def open_settings() -> list[Settings]:
    """Those of the open sandboxes, for work in a thread that belongs to none of them."""
    return list(_holders.values())


@contextmanager
def opened(settings: Settings) -> Iterator[None]:
    """Guard this process and the children that it starts, until the last holder leaves."""
    holder = object()
    with _lock:
        _holders[holder] = settings
        _update_environment()
    try:
        yield
    finally:
        with _lock:
            _holders.pop(holder, None)
            _update_environment()


def child_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without the guard, for a process that opens sandboxes of its own."""
    # An empty value rather than none, so that the choice survives being copied on its way to `Popen`.
    return _with_marker(env, "")


def _with_marker(env: Mapping[str, str], value: str) -> dict[str, str]:
    return {**{name: text for name, text in env.items() if os.fsdecode(name) != _MARKER}, _MARKER: value}


def _update_environment() -> None:
    # The environment reaches children however they are started, also by ways that `install` does not know.
    if not is_guarded():
        os.environ.pop(_MARKER, None)
    elif not os.environ.get(_MARKER):
        os.environ[_MARKER] = "1"


def _guards_children() -> bool:
    here = caller.get()
    return is_guarded() if here is None else not isinstance(here, Unintercepted) or here.grading


def install() -> None:
    """Patch the standard library's ways to start work elsewhere, each when it is imported."""

    def register(module: str, owner: str, names: str, wrapper: Callable[..., Any], stays_because: str = "") -> None:
        def list_patches(imported: Any) -> list[Patch]:
            return [Patch(getattr(imported, owner), name, wrapper, stays_because) for name in names.split()]

        patches.register(module, list_patches)

    patches.register("os", lambda os: [Patch(os, "system", _run_shell)])
    register("threading", "Thread", "start", _start_thread)
    register("subprocess", "Popen", "__init__", _open_subprocess)
    register("concurrent.futures.thread", "ThreadPoolExecutor", "submit", _submit_to_thread)
    register("concurrent.futures.process", "ProcessPoolExecutor", "submit", _submit_to_process, _OUTLIVING_WORKERS)
    register("multiprocessing.pool", "ThreadPool", "__init__", _without_caller)
    submitters = "apply_async _map_async imap imap_unordered"
    register("multiprocessing.pool", "Pool", submitters, _submit_to_pool, _OUTLIVING_WORKERS)
    register("multiprocessing.process", "BaseProcess", "start", _start_process, _OUTLIVING_WORKERS)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _inherited(here: Caller) -> Caller:
    if isinstance(here, Unintercepted):
        return Unintercepted(live_call=here.live_call, grading=here.grading, bill=here.bill)
    return here if here is None or isinstance(here, BareThread) else BareThread(here)


def _start_thread(start: Callable[..., None], thread: Any) -> None:
    here = caller.get()
    if thread.ident is None and (here is not None or patches.hold.get()):
        run = thread.run
        # What `setup` starts, such as a server, may go on to serve trials whose clocks differ.
        if here is not None and (not isinstance(here, Unintercepted) or here.live_call):
            run = freezing.at_this_time(run)
        thread.run = partial(_run_thread, thread, run, _inherited(here), patches.Hold(), always_running_for.get())
    start(thread)


def _run_thread(thread: Any, run: Callable[[], None], inherited: Caller, hold: patches.Hold, running_for: Any) -> None:
    vars(thread).pop("run", None)  # Leave no cycle that would keep the thread and the trial alive.
    if inherited is not None:
        caller.set(inherited)
    with patches.hold.set(hold), always_running_for.set(running_for):
        run()


def _without_caller(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call something that may start a pool's workers, which go on to serve other callers."""
    with caller.set(None), patches.hold.set(None), always_running_for.set(None):
        return function(*args, **kwargs)


def _run_in_copy(context: Context, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # `map` runs one job on many threads at once, and a context can be entered by only one.
    return context.copy().run(job, *args, **kwargs)


def _for_thread(job: Callable[..., Any]) -> Callable[..., Any]:
    return job if caller.get() is None and not _holders else partial(_run_in_copy, copy_context(), job)


def _submit_to_thread(submit: Callable[..., Any], executor: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A pool that runs whole sandboxes keeps its size: none of them needs another of its threads to finish.
    with _executor.set(None if caller.get() is None else executor):
        future = _without_caller(submit, executor, _for_thread(job), *args, **kwargs)
    here = caller.get()
    trial = here.trial if isinstance(here, Unintercepted | BareThread) else here
    if trial and trial.has_guards:
        trial.pool_jobs.add(future)
        future.add_done_callback(trial.pool_jobs.discard)
    return future


@contextmanager
def standing_aside() -> Iterator[None]:
    """While a job waits for the backend, its pool gets one more thread: the holder may need one to finish."""
    executor = _executor.get()
    if executor is None:
        yield
        return
    with executor._shutdown_lock:
        executor._max_workers += 1
        if not executor._shutdown:
            while executor._idle_semaphore.acquire(blocking=False):
                pass  # It may count a thread that found work just after it said that it was idle.
            _without_caller(executor._adjust_thread_count)
    try:
        yield
    finally:
        with executor._shutdown_lock:
            executor._max_workers -= 1


def _set_guard(guarded: bool) -> None:
    global _guarded_by_parent
    _guarded_by_parent = guarded
    _update_environment()


def _run_with_guard(guarded: bool, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A worker process may be older than the sandbox, or outlive it, so each job brings its own guard.
    _set_guard(guarded)
    return _without_caller(job, *args, **kwargs)


def _for_process(job: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_run_with_guard, _guards_children(), job)


def _submit_to_process(submit: Callable[..., Any], executor: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    return submit(executor, _for_process(job), *args, **kwargs)


def _submit_to_pool(submit: Callable[..., Any], pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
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
