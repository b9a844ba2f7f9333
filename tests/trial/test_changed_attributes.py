"""A recorded tool does not run in replay, so the agent may not rely on what it did to an object."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
from agents import RunContextWrapper
from pydantic import BaseModel

from replaybox import Sandbox, SandboxError, tool

pytestmark = pytest.mark.usefixtures("project")


class Adding:
    __slots__ = ()

    def add(self, item):
        self.items.append(item)
        self.total += 5

    @property
    def is_empty(self):
        return not self.items


class Plain(Adding):
    total = 0

    def __init__(self):
        self.items = []


@dataclass(slots=True)
class Slotted(Adding):
    items: list = field(default_factory=list)
    total: int = 0


class Model(BaseModel, Adding):
    items: list = []
    total: int = 0


def in_a_context(cart):
    @tool
    def add(run: RunContextWrapper[Plain], item):
        run.context.add(item)

    return lambda item: add(RunContextWrapper(cart), item)


TOOLS = [lambda cart: tool(cart.add), lambda cart: tool(lambda item: cart.add(item), name="add"), in_a_context]


@pytest.mark.parametrize("read", [lambda cart: cart.total, lambda cart: cart.is_empty], ids=["rebound", "in-place"])
@pytest.mark.parametrize(("kind", "make"), list(zip((Plain, Slotted, Model), TOOLS, strict=True)))
def test_an_agent_may_not_read_what_a_tool_changed(cassette, kind, make, read):
    for mode in ("record", "replay"):
        cart = kind()
        with pytest.raises(SandboxError, match=r"reads \w+\.\w+, which the tool add"), Sandbox(cassette, mode=mode):
            read(cart)
            make(cart)("tea")
            read(cart)

        assert (cart.total, kind().total) == (5 if mode == "record" else 0, 0)


class Shop:
    def __init__(self):
        self.orders, self.prices = {"A100": {"status": "paid"}}, {"tea": {"amount": 3}}

    def refund(self):
        self.orders["A100"]["status"] = f"refunded {self.prices['tea']['amount']}"

    def cancel(self):
        order = self.orders.get("A100")
        order["status"] = "cancelled"


@pytest.mark.parametrize("write", ["refund", "cancel"])
def test_a_change_to_a_row_is_one_to_its_table(cassette, write):
    shop = Shop()
    with pytest.raises(SandboxError, match=r"Shop\.orders"), Sandbox(cassette, mode="record"):
        tool(getattr(shop, write))()
        len(shop.prices), len(shop.orders)


def test_an_agent_may_add_to_it_log_it_replace_it_or_read_another_object(cassette):
    for mode in ("record", "replay"):
        cart, other = Plain(), Plain()
        with Sandbox(cassette, mode=mode):
            tool(cart.add)("tea")
            cart.items.append("note")
            logging.getLogger("shop").info("Total: %s", cart.total)
            assert cart.total == (5 if mode == "record" else 0)
            cart.total = 1
            seen = cart.total, other.total, other.items, Plain.total

        assert seen == (1, 0, [], 0)


def test_ignore_lets_the_agent_read_it(cassette):
    with Sandbox(cassette, mode="record"):
        tool((cart := Plain()).add, ignore=["self.total"])("tea")
        total = cart.total

    assert total == 5


def test_the_agent_and_a_tool_may_share_a_cache_and_a_connection(cassette):
    class Desk:
        def __init__(self):
            self.cache, self.connection = {}, None

        def shout(self, word):
            self.connection = self.connection or object()
            if word not in self.cache:
                self.cache[word] = word.upper()
            return self.cache[word]

        def greet(self):
            return self.shout("hello")

    for mode in ("record", "replay"):
        desk = Desk()
        with Sandbox(cassette, mode=mode):
            said = tool(desk.greet, read_only=True)(), desk.shout("bye"), bool(desk.connection)

        assert said == ("HELLO", "BYE", True)


def test_deleting_a_watched_attribute_that_is_not_set_raises_as_it_always_does(cassette):
    cart = Plain()

    @tool
    def empty():
        cart.items = ["gift"]
        with suppress(AttributeError):
            del cart.total
        return "emptied"

    with Sandbox(cassette, mode="record"):
        tool(cart.add)("book")
        assert [empty(), empty()] == ["emptied", "emptied"]


def test_a_class_may_gain_an_attribute_while_its_code_is_being_read(cassette):
    class OtherTrial:
        """Adds to the class at the moment when its members are gone through, as another thread may."""

        def __getattr__(self, name):
            setattr(Shop, f"watched_{len(vars(Shop))}", None)
            raise AttributeError(name)

    class Shop:
        meanwhile = OtherTrial()

        def price(self):
            return 5

    price = tool(Shop().price, read_only=True)
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert price() == 5
