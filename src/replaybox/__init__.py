"""Record an agent's tools once, then replay them under a frozen clock while the model stays live."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` for this would slow `sandbox --help`.
if TYPE_CHECKING:
    from replaybox import graders as graders
    from replaybox._data.outcome import Outcome as Outcome
    from replaybox._data.task import Task as Task
    from replaybox._errors import CassetteMiss as CassetteMiss
    from replaybox._errors import SandboxError as SandboxError
    from replaybox._integrations.frameworks import wrap as wrap
    from replaybox._integrations.functions.decorator import tool as tool
    from replaybox._isolation.clock import real_time as real_time
    from replaybox._mcp_proxy import mcp_config as mcp_config
    from replaybox._running.sandbox import Sandbox as Sandbox
    from replaybox._running.suite import Suite as Suite
    from replaybox._scores.statistics import pass_at_k as pass_at_k
    from replaybox._scores.statistics import pass_hat_k as pass_hat_k
    from replaybox._task_files import load_tasks as load_tasks
    from replaybox._trial.dispatch import current_trial as current_trial
    from replaybox._trial.view import Trial as Trial
    from replaybox._values import register_type as register_type

# Loaded on first use, so that the command and the pytest plugin start quickly.
_HOMES = {
    "CassetteMiss": "_errors",
    "Outcome": "_data.outcome",
    "Sandbox": "_running.sandbox",
    "SandboxError": "_errors",
    "Suite": "_running.suite",
    "Task": "_data.task",
    "Trial": "_trial.view",
    "current_trial": "_trial.dispatch",
    "load_tasks": "_task_files",
    "mcp_config": "_mcp_proxy",
    "pass_at_k": "_scores.statistics",
    "pass_hat_k": "_scores.statistics",
    "real_time": "_isolation.clock",
    "register_type": "_values",
    "tool": "_integrations.functions.decorator",
    "wrap": "_integrations.frameworks",
}
__all__ = [*_HOMES, "graders"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "graders":
            return import_module("replaybox.graders")
        if name not in _HOMES:
            raise AttributeError(f"module 'replaybox' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"replaybox.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
