"""A suite: an agent, its tasks, and how to reach its backend."""

from typing import Unpack

from replaybox._data.settings import Mode
from replaybox._errors import SandboxError
from replaybox._running.evaluation import Evaluation
from replaybox._running.run_options import RunArguments, parse_run_options
from replaybox._running.suite_definition import SuiteDefinition
from replaybox._scores.result import Result


class Suite(SuiteDefinition):
    """An agent and the tasks to try it on.

    Args:
        name: Names the folder of cassettes.
        agent: Takes a `Trial` and returns the final answer; `def` or `async def`.
        tasks: At least one, with distinct ids.
        cassettes: The folder above the suite's own, relative to the project root.
        world: The `world` of every task that names none. Tasks of one world share a cassette.
        params: The default of each parameter. The agent reads `trial.params`, and a run may try several values.
        faults: Faults by name, which a run may ask for beside the built-in ones.
        setup: `setup(task)` puts the live backend in the task's starting state, undoing every recorded write.
        snapshot: `snapshot(task)` returns the backend's state as a mapping, for graders.
        options: `database`, `isolated`, `volatile`, `clock`, `timezone`, `live_hosts`, `allow`, `redact`,
            `timeout`, `max_calls`, `http` and `mcp`.
    """

    def run(self, mode: Mode | None = None, **options: Unpack[RunArguments]) -> Result:
        """Run the trials, store them, and return the scores that `sandbox eval` prints. The default mode is replay."""
        result = Evaluation(self, parse_run_options({"mode": mode, **options})).run()
        if result.error:
            raise SandboxError(f"{result.error} The run is in {result.run}.")
        return result
