"""Sandbox the tools of the Anthropic SDK's tool runner."""

import copy
from typing import Any

import pydantic
from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool
from anthropic.lib.tools._beta_functions import BaseFunctionTool

from replaybox._integrations.frameworks.toolbox import Toolbox, unknown_target
from replaybox._trial import dispatch


def sandboxed(target: Any, box: Toolbox) -> Any:
    if isinstance(target, BaseFunctionTool):
        return _function_tool(target, box)
    if isinstance(target, BetaBuiltinFunctionTool | BetaAsyncBuiltinFunctionTool):
        return _builtin_tool(target, box)
    if hasattr(target, "toolset_name"):
        box.refuse(target.toolset_name, "a toolset that drives a live browser or desktop")
        return target
    raise unknown_target(target)


def _function_tool(original: BaseFunctionTool[Any], box: Toolbox) -> BaseFunctionTool[Any]:
    if getattr(original.func, "__module__", None) == "anthropic.lib.tools.mcp":
        box.mcp_tool(original.name)
        return original
    twin = copy.copy(original)
    twin.func = box.function(original.func, box.claim(original.name, original.func))
    # The runner calls this, not `func`.
    twin._func_with_validate = pydantic.validate_call(twin.func)
    return twin


def _builtin_tool(original: Any, box: Toolbox) -> Any:
    tool = box.opaque(box.claim(original.name, original))
    through = dispatch.acall if isinstance(original, BetaAsyncBuiltinFunctionTool) else dispatch.call
    twin = copy.copy(original)
    twin.call = lambda input: through(tool, input, original.call)
    return twin
