"""The harness benchmark's job in Inspect. Its tools are plain look-ups, and it logs each one."""

import json
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import transcript
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import match
from inspect_ai.solver import solver

ANSWERS = json.loads(Path("answers.json").read_text())


@solver
def agent():
    async def solve(state, generate):
        for call in range(5):
            transcript().info(order := ANSWERS[f"{state.input_text}-{call}"])
        state.output = ModelOutput.from_content("none", order["id"])
        return state

    return solve


samples = [Sample(input=str(n), target=ANSWERS[f"{n}-4"]["id"]) for n in range(200)]
[log] = eval(Task(dataset=samples, solver=agent(), scorer=match()), model="mockllm/model", epochs=8, display="none")
assert log.results.completed_samples == 1600
