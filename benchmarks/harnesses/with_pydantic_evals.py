"""The harness benchmark's job in pydantic-evals. Its tools are plain look-ups, and it stores nothing."""

import json
from pathlib import Path

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected

ANSWERS = json.loads(Path("answers.json").read_text())


async def agent(prompt):
    return [ANSWERS[f"{prompt}-{call}"] for call in range(5)][-1]["id"]


cases = [Case(name=f"task-{n}", inputs=str(n), expected_output=ANSWERS[f"{n}-4"]["id"]) for n in range(200)]
report = Dataset(name="job", cases=cases, evaluators=[EqualsExpected()]).evaluate_sync(agent, repeat=8, progress=False)
assert (len(report.cases), report.averages().assertions) == (1600, 1)
