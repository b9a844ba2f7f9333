"""Record an agent's tools once, then replay them under a frozen clock while the model stays live."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` for this would slow `sandbox --help`.
if TYPE_CHECKING:
    from replaybox import graders as graders
    from replaybox._adapters import wrap as wrap
    from replaybox._cassette.codec import register_type as register_type
    from replaybox._errors import CassetteMiss as CassetteMiss
    from replaybox._errors import SandboxError as SandboxError
    from replaybox._evaluation.scores.statistics import pass_at_k as pass_at_k
    from replaybox._evaluation.scores.statistics import pass_hat_k as pass_hat_k
    from replaybox._evaluation.suite import Suite as Suite
    from replaybox._mcp_proxy import mcp_config as mcp_config
    from replaybox._sandbox.box import Sandbox as Sandbox
    from replaybox._sandbox.clock import real_time as real_time
    from replaybox._sandbox.decorator import tool as tool
    from replaybox._sandbox.outcome import Outcome as Outcome
    from replaybox._sandbox.task import Task as Task
    from replaybox._sandbox.trial import Trial as Trial
    from replaybox._sandbox.trial import current_trial as current_trial
    from replaybox._task_files import load_tasks as load_tasks

# Loaded on first use, so that the command and the pytest plugin start quickly.
_HOMES = {
    "CassetteMiss": "_errors",
    "Outcome": "_sandbox.outcome",
    "Sandbox": "_sandbox.box",
    "SandboxError": "_errors",
    "Suite": "_evaluation.suite",
    "Task": "_sandbox.task",
    "Trial": "_sandbox.trial",
    "current_trial": "_sandbox.trial",
    "load_tasks": "_task_files",
    "mcp_config": "_mcp_proxy",
    "pass_at_k": "_evaluation.scores.statistics",
    "pass_hat_k": "_evaluation.scores.statistics",
    "real_time": "_sandbox.clock",
    "register_type": "_cassette.codec",
    "tool": "_sandbox.decorator",
    "wrap": "_adapters",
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
