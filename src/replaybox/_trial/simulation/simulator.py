"""Run one tool's simulator on one state. Whether it may be believed is decided in `checks`."""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from opcode import opmap
from types import CodeType, TracebackType
from typing import Any, NamedTuple, cast

from replaybox._cassette.lines import Answer, from_json, to_json, without_variant
from replaybox._cassette.rules import Query
from replaybox._data.options import ToolOptions
from replaybox._data.settings import Settings
from replaybox._data.simulator_parameters import SimulatorParameters
from replaybox._errors import SandboxError, TrialStopped
from replaybox._isolation.callers import Simulating, caller
from replaybox._redaction.secrets import Secrets
from replaybox._trial.inputs.held import file_of, holdings
from replaybox._trial.inputs.plain import is_plain
from replaybox._trial.inputs.source import is_users
from replaybox._trial.simulation.states import BackendState
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_result import ToolResult, drain, drain_async
from replaybox._values import Json, decode, encode
from replaybox._values.read_only import ChangeRefused

type Data = dict[str, Json]
type Place = tuple[tuple[CodeType, int], ...]


class Broken(Exception):
    """A simulator did something that no tool's answer could be. The message says what."""


class Simulated(NamedTuple):
    """What a simulator did with a call."""

    data: Data
    """Its answer, in the form in which a recorded one is stored."""
    state: BackendState
    error: Exception | None
    """What it raised, which may be an answer or a crash."""


class Simulator:
    """A function tool's simulator. The integrations adapt `arguments` and `answer` to their own calls."""

    may_raise = True
    """Whether an exception can stand for the tool's refusal."""

    def __init__(self, name: str, options: ToolOptions, source: str = "") -> None:
        assert options.simulate
        self.name = name
        self.source = source
        """Where its tool is defined. Empty for a server's."""
        self.function = function = options.simulate
        self.never_runs = options.never_run
        self.identity = name, source, _identity(function)
        """The same for a closure that an agent makes anew in each trial, unless it holds other values."""
        self.examples: Sequence[Answer] = ()
        """Recorded answers, which show how the server wraps a value."""
        self._parameters = SimulatorParameters.of(function)

    def run(
        self, state: BackendState, query: Query, settings: Settings, secrets: Secrets, own: Any = None
    ) -> Simulated | None:
        """None if it declines. `own` is a copy for reads, of a state that cannot be `shared`. Raises `Broken`."""
        with caller.set(Simulating("replay", settings, secrets)):
            try:
                return self._run(state, query, own)
            except (SandboxError, TrialStopped) as error:
                raise Broken(str(error).partition("\n")[0]) from None

    def arguments(self, given: Arguments) -> Arguments:
        """The keywords to call it with."""
        return {name: value for name, value in given.items() if self._parameters.takes(name)}

    def misfit(self, query: Query) -> str | None:
        """Why the server would refuse the call before its tool ran, if it might."""
        return None

    def unshown(self, query: Query) -> Arguments:
        """The parts of a call that may select its answer, and that the simulator is not given."""
        return {name: value for name, value in query.matched.items() if not self._parameters.takes(name)}

    def answer(self, done: ToolResult) -> ToolResult:
        """What the real tool gives where the simulator did this."""
        return done

    def means(self, error: Exception) -> bool:
        """Whether it raised this on purpose: by a `raise` statement in the user's code, or in its own file.

        Any other library's `raise` is a complaint about how it was called, as when a table has no such column.
        """
        steps = _steps(error)
        if not steps or isinstance(error, AssertionError | NotImplementedError):
            return False
        code, functions = steps[-1].tb_frame.f_code, [self.function, *holdings(self.function).values()]
        is_own = is_users(code.co_filename) or code.co_filename in map(file_of, filter(callable, functions))
        return is_own and code.co_code[steps[-1].tb_lasti] == opmap["RAISE_VARARGS"]

    def _run(self, state: BackendState, query: Query, own: Any) -> Simulated | None:
        if query.rules.read_only and (readable := state.shared or own) is not None:
            try:
                return self._simulated(self._call(readable, query), lambda: state)
            except ChangeRefused:
                pass  # It may only be sorting what it is about to return, so it gets a copy to work on.
        copy = state.copy()
        return self._simulated(self._call(copy, query), lambda: BackendState.of(copy))

    def _simulated(self, done: ToolResult, state: Callable[[], BackendState]) -> Simulated | None:
        if done.result is NotImplemented:
            return None
        return Simulated(self.answer(done).data(encode), state(), done.error)

    def _call(self, state: dict[str, Any], query: Query) -> ToolResult:
        # These are copies, since it may put them in the state.
        arguments = self.arguments(decode(from_json(to_json(without_variant(query.args)))))
        try:
            result = self.function(state, **arguments)
            if inspect.iscoroutine(result):
                result = _without_waiting(result)
            if inspect.isasyncgen(result):
                return _without_waiting(drain_async(result))._replace(awaited=False)
            return drain(result) if inspect.isgenerator(result) else ToolResult(result)
        except SandboxError:
            raise
        except Exception as error:
            return ToolResult(error=error)
        except SystemExit:
            raise SandboxError("it called sys.exit") from None


def _identity(function: object, depth: int = 3) -> object:
    if not depth:
        return None
    held = [
        (name, value if is_plain(value) else _identity(value, depth - 1) if inspect.isfunction(value) else None)
        for name, value in holdings(function).items()
    ]
    return getattr(function, "__code__", None) or id(function), *held


def _without_waiting[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    coroutine.close()
    raise SandboxError("it waits for something. A simulator works from its state and arguments alone")


def place_of(error: Exception) -> Place:
    """The instructions of the user's code that led to it."""
    steps = ((step.tb_frame.f_code, step.tb_lasti) for step in _steps(error))
    return tuple((code, at) for code, at in steps if is_users(code.co_filename))


def _steps(error: Exception) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    return steps
