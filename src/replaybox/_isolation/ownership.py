"""Resume a tool's coroutine or generator for the trial that made it, whoever is driving it now."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from replaybox._errors import SandboxError
from replaybox._isolation.callers import BareThread, Caller, Unintercepted, caller

_UNCHANGED = nullcontext()


def resumed_for(maker: Caller, tool: str) -> AbstractContextManager[None]:
    """What no agent made belongs to whoever drives it, so that a trial never runs it live."""
    here = caller.get()
    if here is maker or maker is None or isinstance(maker, Unintercepted):
        return _UNCHANGED
    trial = maker.trial if isinstance(maker, BareThread) else maker
    if not trial.running:
        raise SandboxError(
            f"{tool} was called in a sandbox that has since closed, so it was not run. Await it, or read it to its "
            "end, inside the block."
        )
    # A live tool of the same trial holds the backend, which the trial would wait for.
    return _UNCHANGED if isinstance(here, Unintercepted) and here.trial is trial else _as_caller(maker, here)


@contextmanager
def _as_caller(maker: Caller, outer: Caller) -> Iterator[None]:
    caller.set(maker)
    try:
        yield
    finally:
        # A coroutine that is collected unfinished leaves in whichever context the collector runs in.
        if caller.get() is maker:
            caller.set(outer)
