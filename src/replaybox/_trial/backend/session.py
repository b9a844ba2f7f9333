"""One trial's use of the live backend: take it, run the user's code on it, and give it back."""

import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from replaybox._errors import SandboxError, UserCodeError
from replaybox._isolation.callers import LiveCall, Unintercepted, caller
from replaybox._isolation.control import TrialControl
from replaybox._isolation.deadlines import letting_deadlines_pass
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._trial.backend.held_objects import held_by
from replaybox._trial.backend.lock import Turn, Unavailable, lock_for
from replaybox._trial.backend.outage import causes, outage_in
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_call import ToolCall
from replaybox._trial.tool_result import ToolResult, drain, drain_async


class BackendSession:
    """Holds one trial's turn at the backend, and runs `setup`, `snapshot` and the real tools during it."""

    def __init__(self, trial: TrialControl, context: TaskContext) -> None:
        self._trial = trial
        self._context = context
        self._lock = lock_for(*context.shared_backend) if context.shared_backend else None
        self._turn: Turn | None = None
        self._running = 0
        self._latest_start = 0.0
        self._leaving = False
        self._mutex = threading.Lock()
        self._hooks = trial.settings.setup, trial.settings.snapshot
        self._held_before_setup: dict[int, object] = {}

    @property
    def holds_backend(self) -> bool:
        return self._turn is not None

    @property
    def is_busy(self) -> bool:
        return self._running > 0

    def seconds_unanswered(self) -> float:
        """How long the backend has been working on the latest call."""
        return now() - self._latest_start if self._running else 0

    async def take(self, wait: Waiter) -> None:
        if self._turn is not None:
            return
        trial, turn = self._trial, Turn(self._trial.thread)
        if self._lock is not None:
            try:
                with trial.waiting():
                    await self._lock.take(turn, wait, trial.check)
            except Unavailable as why:
                trial.stop("outage", f"the backend cannot be had: {why}")
        with self._mutex:
            self._turn = turn
        if self._leaving:
            self.leave()
            trial.check()

    def give_back(self) -> None:
        with self._mutex:
            turn, self._turn = self._turn, None
        if turn is not None and self._lock is not None:
            self._lock.release(turn)

    def leave(self) -> None:
        """Give the backend back for good, once no call is left that could change it under the next trial."""
        with self._mutex:
            self._leaving = True
            if self._running and self._turn:
                self._turn.abandoned_at = now()
                return
        self.give_back()

    async def setup(self, wait: Waiter) -> None:
        if self._context.setup:
            self._held_before_setup |= held_by(self._hooks)
            await self._run_hook("setup", self._context.setup, wait)

    def holds(self, value: object) -> bool:
        """Whether an object is the backend's own, as far as `setup` and `snapshot` show."""
        return id(value) in held_by(self._hooks, breadth=10)

    def has_replaced(self, value: object) -> bool:
        return id(value) in self._held_before_setup and not self.holds(value)

    async def snapshot(self, wait: Waiter) -> dict[str, Any]:
        assert self._context.snapshot
        state = await self._run_hook("snapshot", self._context.snapshot, wait)
        if not isinstance(state, Mapping):
            self._trial.fail(SandboxError(f"`snapshot` must return a mapping, not {type(state).__name__}."))
        return dict(state)

    async def perform(self, call: ToolCall, arguments: Arguments, seen: LiveCall, wait: Waiter) -> ToolResult:
        """Run the real tool. A generator is run to its end, since its effects belong to this call."""
        handled = sys.exception()
        with self._running_user_code(seen):
            try:
                result = call.invoke(arguments)
                if call.awaited:
                    result = await wait.settle(result, call.loop)
                if inspect.isasyncgen(result):
                    done: ToolResult = await wait.settle(drain_async(result), call.loop)
                else:
                    done = drain(result) if inspect.isgenerator(result) else ToolResult(result)
            except Exception as error:
                done = ToolResult(error=error)
        if done.error:
            _detach(done.error, handled)
        elif type(done.result) is str:
            self._trial.secrets.note_bare_answer(call.tool.name, done.result)
        if done.excess:
            problem = f"yields more than {done.excess}, and a recorded generator is run to its end"
            self._trial.fail(SandboxError(f"Tool {call.tool.name} {problem}. Return a page at a time."))
        if inspect.iscoroutine(done.result):
            done.result.close()
            fix = "Put `tool` on an `async def` that awaits it, below any other decorator."
            self._trial.fail(SandboxError(f"Tool {call.tool.name} is sync, but returns a coroutine. {fix}"))
        return done

    async def _run_hook(self, name: str, hook: Callable[[], Any | Awaitable[Any]], wait: Waiter) -> Any:
        trial, handled = self._trial, sys.exception()
        try:
            with self._running_user_code(None):
                return await wait.settle(hook(), trial.loop or "backend")
        except (Exception, SystemExit) as error:
            _detach(error, handled)
            if outage := outage_in(error):
                trial.stop("outage", f"`{name}` could not reach the backend ({outage})")
            fault = UserCodeError(f"`{name}` raised {type(error).__name__}: {error}")
            fault.__cause__ = error
            trial.fail(fault)

    @contextmanager
    def _running_user_code(self, seen: LiveCall | None) -> Iterator[None]:
        with self._mutex:
            self._running += 1
            self._latest_start = now()
        token = caller.set(Unintercepted(self._trial, seen))
        try:
            self._trial.check()
            with letting_deadlines_pass(self._trial):
                yield
        finally:
            caller.reset(token)
            with self._mutex:
                self._running -= 1
            if self._leaving:
                self.leave()


def _detach(error: BaseException, handled: BaseException | None) -> None:
    """An agent may call a tool while it handles a timeout of its own. That is no cause of the tool's error."""
    for cause in list(causes(error)) if handled else ():
        if cause.__context__ is handled:
            cause.__context__ = None
