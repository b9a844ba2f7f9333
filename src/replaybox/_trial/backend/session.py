"""One trial's use of the live backend: take it, run the user's code on it, and give it back."""

import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from replaybox._errors import SandboxError, UserCodeError
from replaybox._isolation.callers import LiveCall, Unintercepted, caller
from replaybox._isolation.control import TrialControl
from replaybox._isolation.deadlines import letting_deadlines_pass
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._trial.backend.held_objects import held_by
from replaybox._trial.backend.hold import BackendHold, Found
from replaybox._trial.backend.outage import causes, outage_in
from replaybox._trial.local_effects import LocalEffects
from replaybox._trial.task_context import TaskContext
from replaybox._trial.tool import STREAM, Arguments, Tool
from replaybox._trial.tool_call import ToolCall
from replaybox._trial.tool_result import ToolResult, drain, drain_async


class BackendSession:
    """Holds one trial's turn at the backend, and runs `setup`, `snapshot` and the real tools during it."""

    def __init__(self, trial: TrialControl, context: TaskContext, local: LocalEffects) -> None:
        self.trial = trial
        self.context = context
        self.local = local
        self.hold = BackendHold(trial, context)
        self._running = 0
        self._latest_start = 0.0
        self._leaving = False
        self._mutex = threading.Lock()
        self._hooks = trial.settings.setup, trial.settings.snapshot

    @property
    def is_busy(self) -> bool:
        return self._running > 0

    def seconds_unanswered(self) -> float:
        """How long the backend has been working on the latest call."""
        return now() - self._latest_start if self._running else 0

    async def take(self, wait: Waiter, name: Hashable | None = None, kind: Hashable | None = None) -> Found:
        found = await self.hold.take(wait, name, kind)
        if self._leaving:
            self.leave()
            self.trial.check()
        return found

    def leave(self) -> None:
        """Give the backend back for good, once no call is left that could change it under the next trial."""
        with self._mutex:
            self._leaving = True
            if self._running:
                self.hold.abandon()
                return
        self.hold.leave()

    async def setup(self, wait: Waiter) -> None:
        if self.context.setup:
            if self.hold.is_shared:
                await self.take(wait)
            hold, held, started = self.hold, held_by(self._hooks), now()
            for objects in (hold.held_before_setup, *(peer.held_before_setup for peer in hold.peers())):
                objects.update(held)
            hold.note_change()
            await self._run_hook("setup", self.context.setup, wait)
            hold.note_work(now() - started, is_setup=True)

    def holds(self, value: object) -> bool:
        """Whether an object is the backend's own, as far as `setup` and `snapshot` show."""
        return id(value) in held_by(self._hooks, breadth=10)

    def has_replaced(self, value: object) -> bool:
        return id(value) in self.hold.held_before_setup and not self.holds(value)

    async def snapshot(self, wait: Waiter) -> dict[str, Any]:
        assert self.context.snapshot
        state = await self._run_hook("snapshot", self.context.snapshot, wait)
        if not isinstance(state, Mapping):
            self.trial.fail(SandboxError(f"`snapshot` must return a mapping, not {type(state).__name__}."))
        return dict(state)

    async def perform(self, call: ToolCall, arguments: Arguments, seen: LiveCall, wait: Waiter) -> ToolResult:
        """Run the real tool. A generator is run to its end, since its effects belong to this call."""
        handled, started = sys.exception(), now()
        if call.record.write:
            self.hold.note_change()
        if is_from_server(call.tool):
            self.hold.keep()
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
        self.hold.note_work(now() - started, is_setup=False)
        if done.error:
            _detach(done.error, handled)
        elif type(done.result) is str:
            self.trial.secrets.note_bare_answer(call.tool.name, done.result)
        if done.excess:
            problem = f"yields more than {done.excess}, and a recorded generator is run to its end"
            self.trial.fail(SandboxError(f"Tool {call.tool.name} {problem}. Return a page at a time."))
        if inspect.iscoroutine(done.result):
            done.result.close()
            fix = "Put `tool` on an `async def` that awaits it, below any other decorator."
            self.trial.fail(SandboxError(f"Tool {call.tool.name} is sync, but returns a coroutine. {fix}"))
        return done

    async def _run_hook(self, name: str, hook: Callable[[], Any | Awaitable[Any]], wait: Waiter) -> Any:
        trial, handled = self.trial, sys.exception()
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
        try:
            self.trial.check()
            with caller.set(Unintercepted(self.trial, seen)), letting_deadlines_pass(self.trial), self.hold.in_use():
                yield
        finally:
            with self._mutex:
                self._running -= 1
            if self._leaving:
                self.leave()


def is_from_server(tool: Tool) -> bool:
    """An MCP server or an open stream is the trial's own, and no `setup` starts it anew."""
    return not (tool.rules.source or STREAM in tool.rules.incidental)


def _detach(error: BaseException, handled: BaseException | None) -> None:
    """An agent may call a tool while it handles a timeout of its own. That is no cause of the tool's error."""
    for cause in list(causes(error)) if handled else ():
        if cause.__context__ is handled:
            cause.__context__ = None
