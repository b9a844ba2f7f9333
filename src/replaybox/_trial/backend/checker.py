"""Make stored calls on the backend and compare the answers. Catching up and `verify` are both this one job."""

from collections.abc import Awaitable, Callable

from replaybox._cassette.cassette import Cassette
from replaybox._cassette.generated import subject_of
from replaybox._cassette.index import Entry, essentials
from replaybox._cassette.lines import to_json
from replaybox._cassette.rules import Query
from replaybox._cassette.volatile import Ambiguous, Difference, Translation
from replaybox._errors import SandboxError
from replaybox._isolation.control import TrialControl
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._redaction.secrets import MARK
from replaybox._trial.backend.capture import Capture, Captured
from replaybox._trial.local_effects import TRIAL_DIR
from replaybox._trial.task_context import CannotCall, TaskContext
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_call import ToolCall, encode_arguments
from replaybox._values import Json, decode

POLL_PATIENCE = 20
"""Seconds to wait for a polled answer to change as it did in the recording."""

type Data = dict[str, Json]


class Checker:
    """Speaks to the backend from one `setup` on, in the generated values that it has today."""

    def __init__(self, trial: TrialControl, context: TaskContext, cassette: Cassette, capture: Capture) -> None:
        self.translation = Translation()
        self._trial = trial
        self._context = context
        self._cassette = cassette
        self._capture = capture

    def rebuild(self, entry: Entry) -> ToolCall:
        """A stored call that can be made without the trial that made it. Raises `CannotCall` if there is none."""
        query, context = entry.query, self._context
        tool, invoke = context.tools.callable(context.settings, query, self._cassette.recorded_rules.get(query.tool))
        if not tool.recorded:
            raise CannotCall(f"{tool.name} is now {'a stub' if tool.is_stub else 'always_run'}, and is not replayed")
        if TRIAL_DIR in to_json(query.args):
            raise CannotCall(f"{tool.name} was given a path in a trial's own folder")
        try:
            arguments = tool.bind(decode(query.args))
        except TypeError as error:
            raise CannotCall(f"the recorded arguments do not fit: {error}") from None
        except SandboxError as error:
            raise CannotCall(str(error)) from None
        call = ToolCall(tool, arguments, query.args, invoke, not tool.blocks)
        call.query, call.loop = query, self._trial.loop
        return call

    async def ask(self, call: ToolCall, wait: Waiter) -> Captured:
        return await self._capture.answer(call, self.live_arguments(call), wait)

    def live_arguments(self, call: ToolCall) -> Arguments:
        """The arguments as the agent gave them, but with today's generated values and the real secrets."""
        given, about = call.record.encoded_args, subject_of(call.query) if self.translation.is_needed else ""
        wanted = self.translation.to_live(given, about)
        if MARK.encode() in to_json(call.query.args):
            try:
                # The first raises where the call was matched under a secret that this machine lacks.
                self._trial.secrets.reveal(self.translation.to_live(call.query.args, about))
                wanted = self._trial.secrets.reveal(wanted)
            except SandboxError as error:
                raise CannotCall(str(error)) from None
        if wanted is given and call.entry is None:
            return call.arguments
        # The agent may have changed its objects since a call that is only now caught up.
        current = encode_arguments(call.tool, call.arguments)
        stale = {name: value for name, value in wanted.items() if current.get(name) != value}
        return {**call.arguments, **decode(stale)} if stale else call.arguments

    def compare(self, query: Query, recorded: Data, live: Data) -> list[Difference]:
        """Learn today's generated values from two answers to one call, and return what else differs."""
        rules, translation = query.rules, self.translation
        try:
            about = translation.subject_of_answer(query)
        except Ambiguous:
            about = subject_of(query)
        if rules.incidental:
            # These are never compared, but a login that is made again sets a new session cookie.
            translation.reconcile(recorded, live, (), about)
        volatile = self._cassette.index.volatile_in(rules)
        return translation.reconcile(essentials(recorded, rules), essentials(live, rules), volatile, about)


async def poll(is_over: Callable[[], Awaitable[bool]], wait: Waiter) -> None:
    """Ask until the answer is there or patience runs out. How long a job takes is no part of its answer."""
    give_up_at, pause = now() + POLL_PATIENCE, 0.001
    while not await is_over() and now() < give_up_at:
        pause = min(pause * 1.5, 1)
        await wait.sleep(pause)
