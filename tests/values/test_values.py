"""A replayed value is the value that the tool returned: same type, same repr, same behaviour."""

import collections
import contextlib
import dataclasses
import datetime as dt
import enum
import functools
import ipaddress
import json
import math
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import attrs
import msgspec
import numpy
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.values import caught, raised, replayed

from replaybox import Sandbox, SandboxError, register_type, tool
from replaybox._redaction.secrets import Secrets
from replaybox._values import MAX_DEPTH, Unstorable, canonical, decode, describe, encode, render

T = TypeVar("T")


class Status(enum.StrEnum):
    PAID = "paid"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)


class Point(NamedTuple):
    x: object
    y: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


@dataclasses.dataclass
class Doubled:
    number: int

    def __post_init__(self):
        self.number *= 2
        self.label = f"{self.number} in all"


@attrs.define
class Tagged:
    tag: str = attrs.field(converter=lambda tag: f"#{tag}")


class Reading(msgspec.Struct):
    celsius: float


class Sku(str):
    pass


class Order(pydantic.BaseModel, extra="allow", frozen=True):
    order_id: str = pydantic.Field(alias="orderId")
    cents: int = 0
    note: str | None = None
    placed: dt.datetime | None = None
    link: pydantic.HttpUrl | None = None
    _source: str = "nowhere"

    @pydantic.field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100

    @functools.cached_property
    def lock(self):
        return threading.Lock()


class Page(pydantic.BaseModel, Generic[T]):  # noqa: UP046
    items: list[T]


class Holder(pydantic.BaseModel):
    content: object


class Ids(pydantic.RootModel[list[int]]):
    pass


class OutOfStock(LookupError):
    def __init__(self, sku, *, left):
        super().__init__(f"{sku}: only {left} left")
        self.sku, self.left = sku, left


class Busy(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


VALUES = [
    *(10**40, -(2**63) - 1, 1.0, -0.0, math.inf, 1 + 2j, Decimal("1.50"), Fraction(1, 3), "\ud83d\ude00 é"),
    *(
        b"text",
        b"\xff\x00",
        bytearray(b"a"),
        uuid.UUID(int=7),
        Path("a/b"),
        PureWindowsPath("C:/a"),
    ),
    *(dt.date(2024, 2, 29), dt.time(1, 2, tzinfo=dt.UTC), dt.timedelta(days=-1, microseconds=5), ZoneInfo("UTC")),
    dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-5), "EST")),
    *(ipaddress.ip_address("::1"), ipaddress.ip_network("10.0.0.0/8"), time.gmtime(0)),
    *((), {1, 2}, frozenset({(1,)}), {1: "a", (2, 3): "b", None: "c", "1": "d"}, {"z": 1, "a": 2}),
    {"$class": "os:system", "$$ref": 1, "$": 2, "$bases": [(1,)], "a$": {"$tuple": [1]}},
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, {1: [2]})),
    *(collections.deque([1], maxlen=3), MappingProxyType({"a": 1}), SimpleNamespace(a=(1,))),
    *(Status.PAID, Access.READ | Access.WRITE, Access(0), Planet.EARTH, Point(1), Box(Box({Status.PAID: 1}))),
    *(Doubled(2), Tagged("a"), Reading(1.5), Sku("A-1"), Ids([1]), Page[int](items=[1]), numpy.float32(1.5)),
    Order(orderId="A", cents=3, placed="2024-01-01T00:00:00+02:00", link="https://example.com", colour="red"),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_equal_with_its_type_and_repr(tmp_path, value):
    again = replayed(tmp_path, value)
    assert (again, type(again), repr(again)) == (value, type(value), repr(value))


hashable = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.text(st.characters(exclude_categories=())),
    st.sampled_from(["$", "$class", "$$x", "$tuple", Status.PAID]),
    st.binary(),
    st.uuids(),
    st.dates(),
)
leaves = hashable | st.floats() | st.decimals() | st.timedeltas() | st.datetimes(timezones=st.none() | st.timezones())
nested = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(hashable, inner),
        st.frozensets(hashable, max_size=1),
        st.builds(Point, inner, inner),
        st.builds(Box, inner),
        st.builds(Holder, content=inner),
    ),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(nested)
def test_generated_values_survive_a_cassette(tmp_path_factory, value):
    assert repr(replayed(tmp_path_factory.mktemp("value"), value)) == repr(value)


def test_a_model_keeps_what_was_set_its_aliases_and_private_attributes(tmp_path):
    order = Order(orderId="A", cents=3, colour="red")
    order._source = "shop"
    assert not order.lock.locked()

    again = replayed(tmp_path, order)

    assert again.model_dump(by_alias=True, exclude_unset=True) == {"orderId": "A", "cents": 300, "colour": "red"}
    assert again._source == "shop"
    assert not again.lock.locked()


def test_attributes_added_after_init_come_back(tmp_path):
    assert replayed(tmp_path, Doubled(2)).label == "4 in all"


def test_arrays_and_database_rows_come_back(tmp_path):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute('SELECT 1 AS id, 2.5 AS "a ""b"""').fetchone()
    connection.close()
    array = numpy.arange(6, dtype="int16").reshape(2, 3)

    again = replayed(tmp_path, [row, array])

    assert (again[0], again[0]["id"], repr(again[1])) == (row, 1, repr(array))


def test_changing_a_replayed_answer_affects_no_later_call(tmp_path):
    @tool(read_only=True)
    def basket():
        return Holder(content={"items": [1]})

    for mode in ("record", "replay"):
        with Sandbox(tmp_path / "c.jsonl", mode=mode):
            basket().content["items"].append(2)
            assert basket().content == {"items": [1]}


class Strict(pydantic.BaseModel):
    age: int = pydantic.Field(gt=0)
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def refuse(cls, name):
        raise ValueError("no such name")


ERRORS = [
    KeyError("A100"),
    ValueError(),
    ValueError("held", threading.Lock()),
    OutOfStock("A-1", left=2),
    Busy(),
    FileNotFoundError(2, "No such file", "a.txt"),
    ExceptionGroup("two", [KeyError(1), OutOfStock("B", left=0)]),
    subprocess.CalledProcessError(3, ["git", "push"], output=b"no"),
    caught(lambda: json.loads("{")),
    caught(lambda: b"\xff".decode()),
    caught(lambda: compile("a b", "f.py", "exec")),
    caught(lambda: threading.Lock().nothing),
    caught(lambda: Strict(age=-1, name="x")),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_exception_comes_back_with_its_type_and_message(tmp_path, error):
    again = raised(tmp_path, error)
    assert isinstance(again, type(error))
    assert (type(again).__name__, str(again)) == (type(error).__name__, str(error))


def test_an_exception_keeps_its_attributes_notes_and_cause(tmp_path):
    error = OutOfStock("A-1", left=Decimal(2))
    error.add_note("try later")
    error.__cause__ = FileNotFoundError(2, "No such file", "stock.csv")

    again = raised(tmp_path, error)

    assert (type(again), again.sku, again.left, again.__notes__) == (OutOfStock, "A-1", Decimal(2), ["try later"])
    assert (again.__cause__.errno, again.__cause__.filename) == (2, "stock.csv")


def test_a_validation_error_still_lists_its_errors(tmp_path):
    errors = raised(tmp_path, caught(lambda: Strict(age=-1, name="x"))).errors()
    assert [(error["type"], error["loc"]) for error in errors] == [
        ("greater_than", ("age",)),
        ("value_error", ("name",)),
    ]


def test_a_registered_type_is_stored_by_its_own_functions(tmp_path):
    class Money:
        def __init__(self, amount):
            self.amount = amount

    with pytest.raises(SandboxError, match=r"Money \(at .*total\.0\).*register_type"):
        replayed(tmp_path / "before", {"total": [Money(Decimal(1))]})

    register_type(Money, encode=lambda money: money.amount, decode=Money)

    assert replayed(tmp_path / "after", {"total": [Money(Decimal(1))]})["total"][0].amount == Decimal(1)


def test_a_class_made_in_a_function_is_the_one_that_the_running_code_made(tmp_path):
    def shop():
        @dataclasses.dataclass
        class Receipt:
            total: int

        return Receipt, tool(lambda: Receipt(1), name="receipt", read_only=True)

    for mode in ("record", "replay"):
        receipt_class, receipt = shop()
        with Sandbox(tmp_path / "c.jsonl", mode=mode):
            assert type(receipt()) is receipt_class


def run(folder, source, mode, *, as_script=True):
    """Run shop.py, which defines `fetch`, in a process of its own; gives what a call to it returned or raised."""
    main = f"""
def main():
    try:
        with Sandbox("c.jsonl", mode="{mode}"):
            print(repr(fetch()))
    except Exception as error:
        print(type(error).__name__, error)
if __name__ == "__main__":
    main()
"""
    (folder / "shop.py").write_text(f"from replaybox import Sandbox, tool\n{textwrap.dedent(source)}{main}")
    command = ["shop.py"] if as_script else ["-c", "import shop; shop.main()"]
    done = subprocess.run([sys.executable, "-B", *command], cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout.strip()


def test_a_class_recorded_from_a_script_replays_when_the_file_is_imported(tmp_path):
    source = """
        import collections
        Pair = collections.namedtuple("Pair", "a b")
        @tool
        def fetch(): return Pair(1, 2)
    """
    assert run(tmp_path, source, "record") == run(tmp_path, source, "replay", as_script=False) == "Pair(a=1, b=2)"


def test_a_class_imported_only_inside_the_tool_is_not_imported_by_replay(tmp_path):
    (tmp_path / "parts.py").write_text("import enum\nprint('imported')\nSize = enum.Enum('Size', 'S M')\n")
    source = """
        @tool
        def fetch():
            from parts import Size
            return Size.M
    """
    assert run(tmp_path, source, "record") == "imported\n<Size.M: 2>"
    printed = run(tmp_path, source, "replay")
    assert printed.startswith("SandboxError")
    assert "add `import parts` at the top" in printed


def test_an_exception_class_defined_inside_the_tool_is_made_again(tmp_path):
    source = """
        @tool
        def fetch():
            class Gone(KeyError): pass
            raise Gone("A1")
    """
    assert run(tmp_path, source, "record") == run(tmp_path, source, "replay") == "Gone 'A1'"


def test_a_generic_model_that_no_code_has_spelled_out_yet_is_rebuilt():
    data = encode(Page[int](items=[1]))
    data["$class"], data["$generic"][1]["$class"] = "test_values:Page[bool]", "builtins:bool"
    assert repr(decode(data)) == "Page[bool](items=[1])"


def as_model(**fields):
    return pydantic.create_model("Item", __module__=__name__, **fields)


def as_dataclass(**fields):
    declared = [(name, *spec) if isinstance(spec, tuple) else (name, spec) for name, spec in fields.items()]
    return dataclasses.make_dataclass("Part", declared)


@pytest.mark.parametrize("define", [as_model, as_dataclass])
def test_a_class_that_changed_gives_the_right_value_or_says_what_to_do(tmp_path, define):
    def call(mode, cls):
        with Sandbox(tmp_path / "c.jsonl", mode=mode):
            return tool(lambda: cls(sku="A", count=2), name="item", read_only=True)()

    call("record", define(sku=str, count=int))

    assert vars(call("replay", define(sku=str, count=int, tax=(int, 7)))) == {"sku": "A", "count": 2, "tax": 7}
    assert vars(call("replay", define(sku=str))) == {"sku": "A"}
    with pytest.raises(SandboxError, match=r"no field 'tax'.*--fresh"):
        call("replay", define(sku=str, count=int, tax=int))
    with pytest.raises(SandboxError, match=r"no field 'quantity' \(it has 'count'"):
        call("replay", define(sku=str, quantity=(int, 0)))


def test_an_enum_that_was_renumbered_is_not_guessed_at():
    with pytest.raises(SandboxError, match="no member READ = 2"):
        decode(encode(Access.READ) | {"$value": 2})


@pytest.mark.parametrize(
    "data",
    [
        {"$class": "this:s"},
        {"$class": "subprocess:Popen", "args": ["true"]},
        {"$class": "os:system", "$value": "true"},
        {"$class": "builtins:type", "$value": 1},
        {"$class": "a:B", "$bases": [{"$class": "subprocess:Popen"}], "$args": []},
        {"$class": 3},
        {"$decimal": "many"},
        {"$bytearray": 10**12},
        {"$ref": "#/a"},
        {"$set": [[1]]},
        {"$zone": "../../etc"},
    ],
)
def test_data_that_names_no_storable_value_is_refused_and_imports_nothing(data):
    with pytest.raises(SandboxError):
        decode(data)
    assert "this" not in sys.modules
    assert repr(decode(data, lenient=True))
    assert render(data)


TAGS = """$class $args $bases $generic $value $member $dict $set $tuple $deque $int $base64 $bytes $datetime $repr
$secret $http $unset $private $attributes $message $str $uuid $mappingproxy value password x"""
tags = st.sampled_from(TAGS.split())
names = st.sampled_from(
    ["builtins:KeyError", "collections:Counter", *map("test_values:{}".format, ["Order", "Status"])]
)
junk = st.recursive(
    st.none() | st.integers(-5, 5) | st.sampled_from(["", "a:B", "2024"]) | names,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(tags, inner, max_size=3)
        | st.builds(lambda name, rest: {**rest, "$class": name}, names, st.dictionaries(tags, inner, max_size=3))
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(junk)
def test_damaged_data_gives_only_our_own_error_and_can_still_be_shown(data):
    with contextlib.suppress(SandboxError):
        decode(data)
    decode(data, lenient=True)
    secrets = Secrets()
    assert canonical(secrets.reveal(secrets.conceal(data))) == canonical(data)
    assert render(data).isprintable()


def test_arguments_match_when_equal_and_only_then():
    def key(value):
        return canonical(encode({"a": value}))

    same = [(42, 42.0), ([1e20], [10**20]), (Decimal("1.50"), Decimal("1.5")), ({1: 2, 3: 4}, {3: 4, 1: 2.0})]
    assert all(key(one) == key(other) for one, other in same)
    apart = [
        True,
        1,
        "1",
        b"1",
        1.5,
        [1],
        (1,),
        {1},
        None,
        Decimal(1),
        Decimal(10),
        {"$tuple": [1]},
        2**53 + 1,
        2.0**53,
    ]
    assert len(set(map(key, apart))) == len(apart)


def test_a_stored_object_is_readable_without_its_class():
    data = {"$class": "gone:Order", "items": [{"$class": "gone:Size", "$member": "S", "$value": "s"}], "id": "A\x1b"}
    order = decode(data, lenient=True)
    assert (order.id, order["id"], order.items) == ("A\x1b", "A\x1b", ["s"])
    assert render(data) == r"Order(items=[Size.S], id='A\x1b')"


def nest(depth, wrap=lambda inner: [inner]):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), 1)


def looped():
    loop = {"a": []}
    loop["a"] += [loop, loop]
    return loop


def test_large_and_deep_answers_within_the_limits_replay(tmp_path):
    answer = {"text": "x" * 20_000_000, "deep": nest(MAX_DEPTH - 8, Box)}
    assert replayed(tmp_path, answer) == answer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (looped, "contains itself"),
        (lambda: nest(50_000), "deeper than the limit of 128"),
        (lambda: ["x" * 1_000_000] * 1_000, "larger than the limit of 100 MB"),
    ],
)
def test_a_value_past_the_limits_is_refused_but_can_be_described(make, reason):
    with pytest.raises(Unstorable, match=reason):
        encode(make())
    assert '"$repr"' in json.dumps(describe(make()))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a working cap on memory")
def test_an_answer_that_doubles_sixty_times_is_refused_under_a_cap_on_memory(tmp_path):
    source = """
        import functools, resource
        resource.setrlimit(resource.RLIMIT_DATA, (600_000_000, 600_000_000))
        @tool
        def fetch(): return functools.reduce(lambda inner, _: [inner, inner], range(60), 1)
    """
    assert "larger than the limit of 100 MB" in run(tmp_path, source, "record")


@pytest.mark.parametrize(
    "value",
    [
        range(1, 9, 2),
        {"a": 1}.keys(),
        {"a": [1]}.values(),
        {"a": 1}.items(),
        subprocess.CompletedProcess("ls", 0, b"a"),
    ],
)
def test_views_ranges_and_finished_processes_come_back(cassette, value):
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert repr(tool(lambda: value, name="get")()) == repr(value)


def test_an_answer_that_could_not_be_read_back_is_not_stored(cassette):
    with pytest.raises(SandboxError, match="cannot be stored"), Sandbox(cassette, mode="record"):
        tool(lambda: dt.date(2024, 5, 1).isocalendar(), name="week", read_only=True)()
    assert "IsoCalendarDate" not in cassette.read_text()
