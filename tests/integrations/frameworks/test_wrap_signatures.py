"""Tools as people write them: postponed annotations, models as arguments, and each framework's own result types."""

from __future__ import annotations

import enum
from datetime import date
from typing import Annotated

import agents
import anthropic.lib.tools
import pydantic
import pydantic_ai
import pytest
from langchain.agents.middleware import TodoListMiddleware
from langchain_core.tools import ToolException
from langchain_core.tools import tool as langchain_tool
from scripted_model import Call, ScriptedModel, steps
from support.framework_drivers import FRAMEWORKS, AnthropicRunner, LangChain, OpenAIAgents, PydanticAI

from replaybox import Sandbox, tool, wrap

ran = []


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(pydantic.BaseModel):
    city: str
    since: date


def ship(to: Address, speed: Speed, parcels: Annotated[int, pydantic.Field(ge=1, description="How many.")] = 1) -> str:
    """Ship an order.

    Args:
        to: Where it goes.
        speed: How soon.
    """
    ran.append("ship")
    return f"{parcels} to {to.city} since {to.since.year}, {speed.name}"


def with_metadata() -> pydantic_ai.ToolReturn:
    ran.append("with_metadata")
    return pydantic_ai.ToolReturn("shipped", metadata={"carrier": "post"})


def with_blocks() -> list[agents.ToolOutputText]:
    ran.append("with_blocks")
    return [agents.ToolOutputText(text="shipped")]


@langchain_tool(response_format="content_and_artifact")
def with_artifact() -> tuple[str, dict]:
    """Ship."""
    ran.append("with_artifact")
    return "shipped", {"carrier": "post"}


@langchain_tool
def with_handled_error() -> str:
    """Ship."""
    ran.append("with_handled_error")
    raise ToolException("not shipped")


with_handled_error.handle_tool_error = True


def with_error_blocks() -> str:
    ran.append("with_error_blocks")
    raise anthropic.lib.tools.ToolError([{"type": "text", "text": "not shipped"}])


def requests_unwrapped_recorded_and_replayed(driver, build, sandbox, call, path):
    with ScriptedModel(steps(call)) as model:
        framework = driver(model)
        answer = framework.sync(build(framework))
        for mode in ("record", "replay"):
            ran.clear()
            with Sandbox(path / "cassette.jsonl", mode=mode) as box:
                framework.sync(sandbox(framework))
    assert ran == []
    assert model.requests[:2] == model.requests[2:4] == model.requests[4:]
    return answer, box.outcome.calls[0]


@pytest.mark.parametrize("driver", FRAMEWORKS)
@pytest.mark.parametrize("sandbox", [lambda on: wrap(on.build([ship])), lambda on: on.build([tool(ship)])])
def test_models_and_enums_in_postponed_annotations_keep_their_schema(driver, sandbox, tmp_path):
    shipping = Call("ship", to={"city": "Oslo", "since": "2020-01-02"}, speed="fast")

    answer, call = requests_unwrapped_recorded_and_replayed(
        driver, lambda on: on.build([ship]), sandbox, shipping, tmp_path
    )

    assert answer == "1 to Oslo since 2020, FAST"
    assert call.args == {"to": Address(city="Oslo", since=date(2020, 1, 2)), "speed": Speed.FAST, "parcels": 1}


@pytest.mark.parametrize(
    ("driver", "call", "build"),
    [
        (PydanticAI, Call("with_metadata"), lambda on: on.build([with_metadata])),
        (OpenAIAgents, Call("with_blocks"), lambda on: on.build([with_blocks])),
        (LangChain, Call("with_artifact"), lambda on: on.build([with_artifact])),
        (LangChain, Call("with_handled_error"), lambda on: on.build([with_handled_error])),
        (AnthropicRunner, Call("with_error_blocks"), lambda on: on.build([with_error_blocks])),
        (
            LangChain,
            Call("write_todos", todos=[{"content": "get it shipped", "status": "pending"}]),
            lambda on: on.build([], middleware=[TodoListMiddleware()]),
        ),
    ],
)
def test_a_frameworks_own_result_and_error_types_are_replayed(driver, call, build, tmp_path):
    answer, made = requests_unwrapped_recorded_and_replayed(driver, build, lambda on: wrap(build(on)), call, tmp_path)

    assert "shipped" in answer
    assert made.tool == call.name
