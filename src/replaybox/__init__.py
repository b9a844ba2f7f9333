"""Record an agent's tools once, then replay them under a frozen clock while the model stays live."""

# Each name is loaded on first use, so that the command and the pytest plugin start quickly.
lazy from replaybox import graders
lazy from replaybox._copies.postgres.definition import postgres
lazy from replaybox._data.faults import Fault
lazy from replaybox._data.outcome import Outcome
lazy from replaybox._data.task import Task
lazy from replaybox._errors import CassetteMiss, SandboxError
lazy from replaybox._integrations.frameworks import wrap
lazy from replaybox._integrations.functions.decorator import tool
lazy from replaybox._isolation.clock import real_time
lazy from replaybox._mcp_proxy import mcp_config
lazy from replaybox._running.loading import load_suite
lazy from replaybox._running.sandbox import Sandbox
lazy from replaybox._running.suite import Suite
lazy from replaybox._scores.statistics import pass_at_k, pass_hat_k
lazy from replaybox._task_files import load_tasks
lazy from replaybox._trial.dispatch import current_trial
lazy from replaybox._trial.view import Trial
lazy from replaybox._values import register_type

__all__ = [
    "CassetteMiss",
    "Fault",
    "Outcome",
    "Sandbox",
    "SandboxError",
    "Suite",
    "Task",
    "Trial",
    "current_trial",
    "graders",
    "load_suite",
    "load_tasks",
    "mcp_config",
    "pass_at_k",
    "pass_hat_k",
    "postgres",
    "real_time",
    "register_type",
    "tool",
    "wrap",
]
