"""Values that use what Python has lately gained: deferred annotations, frozendict and sentinel."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import attrs
import msgspec
import pytest
from support.values import replayed

from replaybox import Sandbox, SandboxError, tool
from replaybox._values import Unstorable, decode, encode, render

if TYPE_CHECKING:
    from decimal import Context

NOT_FOUND = sentinel("NOT_FOUND")


@dataclasses.dataclass
class Plain:
    context: Context


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    context: Context


class Pair(NamedTuple):
    context: Context


@attrs.define
class Defined:
    context: Context


class Packed(msgspec.Struct, kw_only=True):
    tags: list[Context] = msgspec.field(default_factory=list)
    context: Context
    size: int = 3


class Prices(frozendict):
    pass


@pytest.mark.parametrize("cls", [Plain, Slotted, Pair, Defined, Packed])
def test_an_annotation_may_name_something_that_is_not_defined(tmp_path, cls):
    assert replayed(tmp_path, cls(context=1)) == cls(context=1)


def test_a_struct_that_gained_fields_gets_their_defaults_and_no_others():
    name = encode(Packed(context=1))["$class"]

    assert decode({"$class": name, "context": 1}) == Packed(tags=[], context=1, size=3)
    with pytest.raises(SandboxError, match="no field 'context'"):
        decode({"$class": name, "size": 1})


@pytest.mark.parametrize(
    "value", [frozendict(), frozendict({"$ref": [1], "b": frozendict({1: 2})}), {frozendict(a=1)}, Prices(tea=2)]
)
def test_a_frozendict_comes_back_as_one(tmp_path, value):
    again = replayed(tmp_path, value)

    assert (type(again), again, repr(again)) == (type(value), value, repr(value))


def test_the_order_of_a_frozendict_argument_does_not_matter(cassette):
    total = tool(lambda prices: sum(prices.values()), name="total", read_only=True)
    with Sandbox(cassette, mode="record"):
        total(frozendict(tea=2, milk=1))

    with Sandbox(cassette, mode="replay"):
        assert total(frozendict(milk=1, tea=2)) == 3


def test_a_secret_in_a_frozendict_is_hidden(tmp_path):
    replayed(tmp_path, {"api_keys": frozendict(prod="a81Kd92mQx71"), "user": frozendict(password="hunter2-9x")})

    text = (tmp_path / "c.jsonl").read_text()
    assert "a81Kd92mQx71" not in text and "hunter2-9x" not in text


def test_a_sentinel_comes_back_as_the_same_object(tmp_path):
    assert replayed(tmp_path, [NOT_FOUND])[0] is NOT_FOUND
    assert render(encode([NOT_FOUND])) == "[NOT_FOUND]"


@pytest.mark.parametrize("name", ["NOT_FOUND", "UNASSIGNED"])
def test_a_sentinel_that_its_name_does_not_lead_to_is_refused(name):
    with pytest.raises(Unstorable, match=f"Assign it to the name {name}"):
        encode(sentinel(name))


def test_a_sentinel_of_another_module_is_not_taken_for_the_recorded_one():
    with pytest.raises(SandboxError, match="sentinel NOT_FOUND from elsewhere, which is not loaded"):
        decode({"$sentinel": "elsewhere:NOT_FOUND"})
