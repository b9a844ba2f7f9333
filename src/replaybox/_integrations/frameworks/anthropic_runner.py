"""Sandbox the tools of the Anthropic SDK's tool runner."""

import copy
from typing import Any

import pydantic
from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool
from anthropic.lib.tools._beta_functions import BaseFunctionTool

from replaybox._integrations.frameworks.inventory import Inventory, unknown_target
from replaybox._trial import dispatch


def sandboxed(target: Any, inventory: Inventory) -> Any:
    if isinstance(target, BaseFunctionTool):
        return _function_tool(target, inventory)
    if isinstance(target, BetaBuiltinFunctionTool | BetaAsyncBuiltinFunctionTool):
        return _builtin_tool(target, inventory)
    if hasattr(target, "toolset_name"):
        inventory.refuse(target.toolset_name, "a toolset that drives a live browser or desktop")
        return target
    raise unknown_target(target)


def _function_tool(original: BaseFunctionTool[Any], inventory: Inventory) -> BaseFunctionTool[Any]:
    clone = copy.copy(original)
    if getattr(original.func, "__module__", None) == "anthropic.lib.tools.mcp":
        clone.func = inventory.mcp_tool(original.name, original.func)
    else:
        clone.func = inventory.function(original.func, inventory.name_for(original.name, original.func))
    # The runner calls this, not `func`.
    clone._func_with_validate = pydantic.validate_call(clone.func)
    return clone


def _builtin_tool(original: Any, inventory: Inventory) -> Any:
    tool = inventory.opaque(inventory.name_for(original.name, original))
    through = dispatch.acall if isinstance(original, BetaAsyncBuiltinFunctionTool) else dispatch.call
    clone = copy.copy(original)
    clone.call = lambda input: through(tool, input, original.call)
    return clone
