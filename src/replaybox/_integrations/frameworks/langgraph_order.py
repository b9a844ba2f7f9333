"""Put the parallel calls of LangGraph's `ToolNode` in line. Importing this module does not import LangGraph."""

import functools
from typing import Any

import wrapt

from replaybox._integrations.frameworks.lineup import behind
from replaybox._isolation.waiting import AWAITING, BLOCKING, Waiter, run_blocking


@functools.cache
def keep_order() -> None:
    wrapt.register_post_import_hook(_hook, "langgraph.prebuilt.tool_node")


def _hook(module: Any) -> None:
    wrapt.wrap_function_wrapper(module.ToolNode, "_run_one", lambda *call: run_blocking(_in_line(BLOCKING, *call)))
    wrapt.wrap_function_wrapper(module.ToolNode, "_arun_one", functools.partial(_in_line, AWAITING))


async def _in_line(wait: Waiter, run: Any, node: Any, args: Any, kwargs: Any) -> Any:
    call, _, runtime = args
    reply, pending = _pending_calls(runtime.state, node._messages_key)
    if len(pending) < 2 or call["id"] not in pending:
        return await wait.settle(run(*args, **kwargs))
    position = pending.index(call["id"])
    ahead = (reply, pending[position - 1]) if position else None
    return await behind(ahead, (reply, call["id"]), wait, lambda: run(*args, **kwargs))


def _pending_calls(state: Any, key: str) -> tuple[str | None, list[str]]:
    """The id of the model's latest reply, and those of its calls that have no answer yet."""
    messages = (
        state if isinstance(state, list) else state.get(key) if isinstance(state, dict) else getattr(state, key, None)
    )
    answered = set()
    for message in reversed(messages or ()):
        if calls := getattr(message, "tool_calls", None):
            return message.id, [call["id"] for call in calls if call["id"] not in answered]
        answered.add(getattr(message, "tool_call_id", None))
    return None, []
