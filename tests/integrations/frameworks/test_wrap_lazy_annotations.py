"""Tools whose annotations name something that is imported only for type checkers, and every kind of parameter."""

import asyncio
from typing import TYPE_CHECKING

import pytest
from agents import RunContextWrapper

from replaybox import Sandbox, tool, wrap

if TYPE_CHECKING:
    import decimal
    from decimal import Decimal

type Context = RunContextWrapper[Decimal]

sandboxing = pytest.mark.parametrize("sandboxed", [tool, lambda function: wrap([function])[0]], ids=["tool", "wrap"])


@sandboxing
def test_a_tool_with_such_annotations_is_recorded_and_replayed(sandboxed, tmp_path):
    ran = []

    def price(amount: Decimal | int, *, rate: decimal.Decimal = 2) -> Decimal:
        ran.append("price")
        return amount * rate

    async def total(amounts: list[Decimal]) -> Decimal:
        ran.append("total")
        return sum(amounts)

    for mode in ("record", "replay"):
        with Sandbox(tmp_path / "cassette.jsonl", mode=mode):
            assert (sandboxed(price)(21), asyncio.run(sandboxed(total)([1, 2]))) == (42, 3)
    assert ran == ["price", "total"]


@sandboxing
def test_a_frameworks_context_is_still_left_out_of_the_call(sandboxed, tmp_path):
    def look(direct: RunContextWrapper[Decimal], aliased: Context, order_id: Decimal) -> str:
        return "paid"

    with Sandbox(tmp_path / "cassette.jsonl", mode="record") as box:
        sandboxed(look)(RunContextWrapper(1), RunContextWrapper(2), "A100")

    assert box.outcome.calls[0].args == {"order_id": "A100"}


def test_arguments_are_named_and_refused_as_by_the_function_itself(tmp_path):
    def search(text, /, page=1, *filters, exact, locals=None, **rest):
        return "found"

    with Sandbox(tmp_path / "cassette.jsonl", mode="record") as box:
        tool(search)("a", 2, "new", exact=True, text="b")
        for args, kwargs in [((), {}), (("a",), {}), (("a", 2), {"page": 3, "exact": True})]:
            with pytest.raises(TypeError) as own:
                search(*args, **kwargs)
            with pytest.raises(TypeError) as sandboxed:
                tool(search)(*args, **kwargs)
            assert str(own.value).endswith(f".{sandboxed.value}")

    named = {"text": "a", "page": 2, "filters": ("new",), "exact": True, "locals": None, "**text": "b"}
    assert [call.args for call in box.outcome.calls] == [named]
