"""`@tool`: make a Python function a `Tool`."""

import functools
import inspect
from annotationlib import Format
from collections.abc import AsyncIterator, Callable, Collection, Generator, Mapping, Sequence
from pathlib import PurePath
from types import FunctionType
from typing import Any, TypedDict, Unpack, overload

from replaybox._data.options import parse_options
from replaybox._errors import SandboxError
from replaybox._integrations.functions.binding import Binding
from replaybox._integrations.functions.injected import (
    attach,
    detach,
    injected_parameters,
    is_injected,
    why_unrecordable,
)
from replaybox._isolation import spawning
from replaybox._isolation.callers import Caller, caller, resumed_for
from replaybox._isolation.waiting import is_async, running_loop
from replaybox._trial import dispatch
from replaybox._trial.inputs.held import file_of
from replaybox._trial.inputs.identity import can_ignore
from replaybox._trial.known_tools import note_maker
from replaybox._trial.tool import Arguments, Invoke, Tool

_KINDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Options(TypedDict, total=False):
    """The keywords of `tool`, for type checkers. `ToolOptions` checks them at run time."""

    name: str
    read_only: bool | Callable[..., object]
    scope: str | Sequence[str] | Callable[..., str | Collection[str] | None]
    match: Mapping[str, Callable[[Any], Any]]
    ignore: str | Sequence[str]
    volatile: str | Sequence[str]
    unordered: str | Sequence[str]
    ids: Mapping[str, str | None]
    stub: Any
    always_run: bool
    simulate: Callable[..., Any]
    never_run: bool
    record_model: bool
    reports_outages: bool


@overload
def tool[F: Callable[..., Any]](function: F, /, **options: Unpack[Options]) -> F: ...
@overload
def tool[F: Callable[..., Any]](**options: Unpack[Options]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Record and replay a function's answers inside a sandbox. Outside one, it is the plain function.

    Args:
        name: Its name in cassettes and transcripts. Default: the function's.
        read_only: It changes nothing, so it may be called in any order and any number of times. Or a function
            of its arguments that says so of each call.
        scope: The paths that it can see or change, filled from its arguments: `"orders/{order_id}"`.
            Default: everything. `()` is nothing that another tool can see. Or a function of its arguments.
        match: For each of these arguments, a function of its value by which calls are compared.
        ignore: Arguments whose value is free, such as wording or an idempotency key, and values that the function
            holds but that select no answer.
        volatile: Fields of its answer that the backend generates afresh, such as ids and timestamps.
        unordered: Fields of its answer that hold lists whose order the backend does not fix.
        ids: For each argument or pattern of text, the volatile field whose generated values it holds, or None if it
            holds none.
        stub: A value, or a function of its arguments, to answer with. The body never runs. Needs a `scope`.
        always_run: Run it in every mode and store nothing: for pure functions and tools that work on the trial's
            own `state` or `dir`.
        simulate: `fn(state, **arguments)` answers in replay what was never recorded, from a copy of the snapshot that
            it changes as the backend would. It is checked against the recordings first.
        never_run: The real tool is never called in any mode. Its simulator answers, unchecked.
        reports_outages: What it returns after a failed request is its answer, as for a health check.
        record_model: It asks a chat model that is part of the backend, not of the agent, so its answer may be stored.
    """
    if function is None:
        return functools.partial(tool, **options)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(tool(function.__func__, **options))
    if not callable(function):
        raise SandboxError(f"tool() takes a function, not {function!r}. To name a tool, write @tool(name=...).")
    if getattr(function, "__replaybox_wrapper__", None) is function:
        function = vars(function)["__wrapped__"]  # New options replace the old.
    sandboxed = _FunctionTool(function, dict(options))
    wrapper = functools.wraps(function)(sandboxed.wrapper())
    wrapper.__dict__.update(__replaybox_tool__=sandboxed.tool, __replaybox_wrapper__=wrapper)
    return wrapper


class _FunctionTool:
    """A function with its `Tool`, and the ways to call it."""

    def __init__(self, function: Callable[..., Any], given: dict[str, Any]) -> None:
        name = given.get("name") or getattr(function, "__name__", None)
        if not name or name == "<lambda>":
            raise SandboxError(f"{function!r} has no name to record it under. Give it one: tool(..., name=...).")
        options = parse_options(given, f"Tool {name}")
        # Its annotations may name something that is imported only for type checkers.
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        self._function = function
        self._binding = binding = Binding(signature, name)
        self._injected = injected_parameters(function, signature)
        self.tool = Tool(
            name,
            options,
            parameters=None if binding.takes_any else binding.names,
            source=_source(function),
            hidden=self._injected | ({"self", "cls"} & set(options.ignore)),
            functions=(function,),
            can_ignore=functools.partial(can_ignore, function=function),
        )
        self.tool.file = file_of(function)
        note_maker(self.tool)
        if "name" not in given:
            enclosing = getattr(function, "__qualname__", "").rpartition(".")[0]
            self.tool.owner = enclosing.rpartition(".")[2].removesuffix("<locals>")
        if inspect.ismethod(function):
            self.tool.receiver = function.__self__
            attributes = getattr(function.__self__, "__dict__", {}).items()
            self.tool.bound_to = {key: value for key, value in attributes if type(value) is str and key[0] != "_"}
        self.tool.blocks = not (is_async(inspect.unwrap(function)) or inspect.isasyncgenfunction(function))
        self.tool.may_omit = lambda name, value: binding.is_default(name, value) or is_injected(value)
        self.tool.why_unrecordable = why_unrecordable
        self.tool.bind = self._bind_by_name
        if not self.tool.hidden:
            self.tool.call_by_name = self._call_by_name

    def wrapper(self) -> Callable[..., Any]:
        """A function of the same kind, because frameworks choose how to call a tool by its kind."""
        function, bind, tool, prepare = self._function, self._binding.bind, self.tool, self._invoker
        wraps_async = is_async(inspect.unwrap(function))

        def call(*args: Any, **kwargs: Any) -> Any:
            if caller.get() is None and not spawning.is_guarded():
                return function(*args, **kwargs)
            # A sync decorator hands on the coroutine. One that runs it to its end could not do so on a running loop.
            if wraps_async and running_loop():
                return acall(caller.get(), *args, **kwargs)
            arguments = bind(*args, **kwargs)
            answer = dispatch.call(tool, arguments, prepare(arguments, args, kwargs))
            return attach(answer, self._contexts(arguments)) if self._injected else answer

        async def acall(maker: Caller, /, *args: Any, **kwargs: Any) -> Any:
            arguments = bind(*args, **kwargs)
            with resumed_for(maker, tool.name):
                answer = await dispatch.acall(tool, arguments, prepare(arguments, args, kwargs))
            return attach(answer, self._contexts(arguments)) if self._injected else answer

        def generate(maker: Caller, /, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with resumed_for(maker, tool.name):
                answer = call(*args, **kwargs)
            return (yield from answer)

        async def agenerate(maker: Caller, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            answer = await acall(maker, *args, **kwargs)
            if hasattr(answer, "__aiter__"):
                async for item in answer:
                    yield item
            else:  # A stub's list.
                for item in answer:
                    yield item

        if inspect.isasyncgenfunction(function):
            return _given_its_maker(agenerate)
        if inspect.isgeneratorfunction(function):
            return _given_its_maker(generate)
        return _given_its_maker(acall) if is_async(function) else call

    def _invoker(self, arguments: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invoke:
        invoke = functools.partial(self._invoke, arguments, args, kwargs)
        return self._detaching(invoke, arguments) if self._injected else invoke

    def _invoke(self, arguments: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any], given: Arguments) -> Any:
        return self._function(*args, **kwargs) if given is arguments else self._call_by_name(given)

    def _detaching(self, invoke: Invoke, arguments: Arguments) -> Invoke:
        if not is_async(self._function):
            return lambda given: detach(invoke(given), self._contexts(arguments))

        async def invoke_and_detach(given: Arguments) -> Any:
            return detach(await invoke(given), self._contexts(arguments))

        return invoke_and_detach

    def _contexts(self, arguments: Arguments) -> list[Any]:
        return [arguments[name] for name in self._injected]

    def _call_by_name(self, arguments: Arguments) -> Any:
        args, kwargs = self._binding.unbind(arguments)
        return self._function(*args, **kwargs)

    def _bind_by_name(self, arguments: Arguments) -> Arguments:
        args, kwargs = self._binding.unbind({**dict.fromkeys(self.tool.hidden), **arguments})
        return self._binding.bind(*args, **kwargs)


def _source(function: Callable[..., Any]) -> str:
    # By file name, not module name: a suite is `__main__` in one run and imported in the next.
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{PurePath(code.co_filename).stem}.{name}" if code else name


def _given_its_maker(body: Callable[..., Any]) -> Callable[..., Any]:
    """A function of the same kind as `body`, which hands it the caller at the time of the call as a first argument.

    This ties the coroutine or generator that a tool returns to the sandbox in which it was made. Its body starts later,
    perhaps after the sandbox has closed, where the tool would be the plain function and run live.
    """

    def start(*args: Any, **kwargs: Any) -> Any:
        return body(caller.get(), *args, **kwargs)

    # Frameworks and `inspect` read a function's kind from these flags, and a true generator function can do nothing
    # when it is called. The interpreter goes by the bytecode alone, so `start` still runs at once.
    code = start.__code__.replace(co_flags=start.__code__.co_flags | (body.__code__.co_flags & _KINDS))
    return FunctionType(code, start.__globals__, closure=start.__closure__)
