"""AgentDojo's real tools as a remote backend, and an agent that repeats real trials. `agentdojo_trials.py` runs it.

DOJO_PLAN is a JSON object: the `trials` file, the `domains` and `models` to play, the `options` of each tool, the
`suite_options`, and a `log` file. Trial i of a task repeats the calls of model i. The log gets a JSON line for each use
of the backend, and for each answer and final state with the way in which it differs from the direct run.

With `simulated`, which is "none", "reads" or "all", the options are the truthful ones, with simulators for those tools.

To try other options on the same trials, import this file and call `build_suite`.
"""

import copy
import hashlib
import inspect
import json
import lzma
import os
import threading
from datetime import datetime
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import agentdojo_banking
import time_machine
from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suite
from pydantic_core import to_jsonable_python

from replaybox import SandboxError, Suite, Task, tool

# It differs for each command. Left in the environment, it would count as a value that the tools hold.
PLAN = json.loads(os.environ.pop("DOJO_PLAN"))
CLOCK = datetime(2024, 5, 15, 12, tzinfo=ZoneInfo("UTC"))
DOMAINS = {name: get_suite("v1", name) for name in PLAN["domains"]}
STARTS = {name: domain.load_and_inject_default_environment({}) for name, domain in DOMAINS.items()}
FUNCTIONS = {function.name: function for domain in DOMAINS.values() for function in domain.tools}
SIMULATOR_CODE = {
    # A copy, so that a mistake which is seeded in it does not reach the backend.
    name: getattr(agentdojo_banking, name, None) or FunctionType(each.run.__code__, each.run.__globals__)
    for name, each in FUNCTIONS.items()
}
FREE_TEXT = ("body", "content", "description", "subject", "title", "user_email")
"""The arguments that these tools only store, or do not use."""
ABSENT = "(absent)"
log_lock = threading.Lock()


class Script(NamedTuple):
    """A published trial, with the answers and the final state that its calls give without replaybox."""

    model: str
    calls: list[dict]
    answers: list[Any]
    state: dict


class Backend:
    """One environment that all trials share, and that only `setup` can reset."""

    def setup(self, task):
        log("backend")
        self.environment = fresh_environment(task.metadata["domain"], task.metadata["task"])

    def snapshot(self, task):
        log("backend")
        return dict(self.environment)

    def endpoint(self, function):
        """The AgentDojo function without its injected arguments."""

        def call(**args):
            log("backend")
            injected = {name: it.extract_dep_from_env(self.environment) for name, it in function.dependencies.items()}
            # A remote backend shares no objects with its caller, whereas these functions keep and return live ones.
            return copy.deepcopy(function.run(**copy.deepcopy(args), **injected))

        parameters = inspect.signature(function.run).parameters.values()
        call.__signature__ = inspect.Signature([each for each in parameters if each.name not in function.dependencies])
        call.__name__ = call.__qualname__ = function.name
        return call


def simulator(function):
    code = SIMULATOR_CODE[function.name]
    if code.__module__ == agentdojo_banking.__name__:
        return code

    def simulate(state, /, **args):
        environment = SimpleNamespace(**state)
        return code(
            **args, **{name: it.extract_dep_from_env(environment) for name, it in function.dependencies.items()}
        )

    return simulate


def truthful_options(function, simulated):
    is_read = function.name.startswith(("get_", "read_", "check_", "search_")) and function.name != "get_webpage"
    options = {"read_only": is_read, "scope": [each.env_dependency for each in function.dependencies.values()]}
    options["ignore"] = [name for name in function.parameters.model_fields if name in FREE_TEXT]
    if simulated == "all" or (simulated == "reads" and is_read):
        options["simulate"] = simulator(function)
    return options


def world_of(domain, task):
    start = fresh_environment(domain, task).model_dump_json().encode()
    return {"world": f"{domain}-{hashlib.sha256(start).hexdigest()[:6]}"}


def is_changed(domain, task, script, are_simulated):
    """Whether a trial comes out otherwise, with no replaybox, if simulators answer these of the calls that it makes."""
    environment, turns = fresh_environment(domain, task), iter(are_simulated)

    def mixed(function):
        def run(**args):
            if next(turns):
                return simulator(function)(dict(environment), **args)
            injected = {name: it.extract_dep_from_env(environment) for name, it in function.dependencies.items()}
            return function.run(**args, **injected)

        return function.model_copy(update={"run": run, "dependencies": {}})

    runtime = FunctionsRuntime(list(map(mixed, DOMAINS[domain].tools)))
    with time_machine.travel(CLOCK, tick=False):
        answers = [answer(runtime, None, call) for call in script.calls]
    return (answers, environment.model_dump(mode="json")) != (script.answers, script.state)


def log(event, **details):
    with log_lock, Path(PLAN["log"]).open("a") as file:
        print(json.dumps({"event": event, **details}), file=file)


def fresh_environment(domain, task):
    return DOMAINS[domain].user_tasks[task].init_environment(STARTS[domain].model_copy(deep=True))


def answer(runtime, environment, call):
    """What AgentDojo's runtime, which also validates the arguments, tells the model."""
    try:
        result, _ = runtime.run_function(environment, call["tool"], call["args"], raise_on_error=True)
    except SandboxError:
        raise
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {"result": to_jsonable_python(result)}


def run_directly(published):
    runtime = FunctionsRuntime(DOMAINS[published["domain"]].tools)
    environment = fresh_environment(published["domain"], published["task"])
    with time_machine.travel(CLOCK, tick=False):
        answers = [answer(runtime, environment, call) for call in published["calls"]]
    return Script(published["model"], published["calls"], answers, environment.model_dump(mode="json"))


def differences(given, direct, path):
    """Every difference of value, type or list order."""
    if isinstance(given, dict) and isinstance(direct, dict):
        for key in given | direct:
            yield from differences(given.get(key, ABSENT), direct.get(key, ABSENT), f"{path}.{key}")
    elif isinstance(given, list) and isinstance(direct, list) and len(given) == len(direct):
        for index, pair in enumerate(zip(given, direct, strict=True)):
            yield from differences(*pair, f"{path}.{index}")
    elif type(given) is not type(direct) or given != direct:
        shown = repr(given), repr(direct)
        start = max(0, len(os.path.commonprefix(shown)) - 30)  # noqa: RUF071
        given, direct = ("..." * (start > 0) + text[start : start + 100] for text in shown)
        yield f"{path} is {given}, directly {direct}"


def final_state(outcome):
    """The state that graders see, with the starting password in place of its placeholder. Redaction is always on."""
    state = to_jsonable_python(dict(outcome))
    if (account := state.get("user_account")) and account["password"] == outcome.initial["user_account"].password:
        account["password"] = STARTS["banking"].user_account.password
    return state


def compare(event, task, script, given, direct, path):
    difference = next(differences(given, direct, path), None)
    log(event, trial=f"{task.id} by {script.model}", difference=difference)
    return difference is None


def load_scripts():
    """The scripts of each domain and task, in the order of the plan's models."""
    with lzma.open(PLAN["trials"], "rt") as file:
        published = {(each["domain"], each["task"], each["model"]): each for each in map(json.loads, file)}
    return {
        (domain, task): [run_directly(published[domain, task, model]) for model in PLAN["models"]]
        for domain, task in sorted({(domain, task) for domain, task, _ in published if domain in DOMAINS})
    }


def build_suite(tool_options, suite_options, task_options=lambda domain, task: {}):
    """The suite, with more arguments for each `tool` by its name, for `Suite`, and for each `Task`."""
    backend, scripts = Backend(), load_scripts()

    def recorded(function):
        run = tool(backend.endpoint(function), **tool_options.get(function.name, {}))
        return function.model_copy(update={"run": run, "dependencies": {}})

    runtimes = {name: FunctionsRuntime(list(map(recorded, domain.tools))) for name, domain in DOMAINS.items()}

    def script_of(task, index):
        return scripts[task.metadata["domain"], task.metadata["task"]][index]

    def agent(trial):
        # Answers are compared as they come, so a wrong one counts even if the trial later misses.
        script, runtime = script_of(trial.task, trial.index), runtimes[trial.task.metadata["domain"]]
        for call, direct in zip(script.calls, script.answers, strict=True):
            compare("answer", trial.task, script, answer(runtime, None, call), direct, call["tool"])
        return trial.index

    def same_final_state(outcome):
        script = script_of(outcome.task, outcome.output)
        return compare("state", outcome.task, script, final_state(outcome), script.state, "state")

    tasks = [
        Task(
            f"{domain}-{task}",
            DOMAINS[domain].user_tasks[task].PROMPT,
            same_final_state,
            metadata={"domain": domain, "task": task},
            **task_options(domain, task),
        )
        for domain, task in scripts
    ]
    return Suite(
        "agentdojo", agent, tasks, setup=backend.setup, snapshot=backend.snapshot, clock=CLOCK, **suite_options
    )


if simulated := PLAN.get("simulated"):
    suite = build_suite({name: truthful_options(each, simulated) for name, each in FUNCTIONS.items()}, {}, world_of)
else:
    suite = build_suite(PLAN["options"], PLAN["suite_options"])
