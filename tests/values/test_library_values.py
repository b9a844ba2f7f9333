"""The values of pandas, polars, Pillow, Stripe and database libraries come back whole, with no `register_type`."""

import datetime as dt
import io
import json
import subprocess
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import bson
import pandas as pd
import polars as pl
import psycopg.rows
import psycopg2.extras
import pytest
import sqlalchemy
import stripe
from asyncpg.protocol.protocol import _create_record
from PIL import Image
from polars.testing import assert_frame_equal, assert_series_equal
from support.values import replayed

from replaybox import Sandbox, SandboxError, tool

AUTUMN = pd.date_range("2024-10-27 00:00:00.000000001", periods=3, freq="h", tz="UTC").tz_convert("Europe/Paris")
TYPED = pd.DataFrame(
    {
        "text": ["long " * 40, None, "$ref"],
        "small": pd.array([1, 2, 3], "int8"),
        "score": pd.Series([0.1, float("nan"), float("inf")], dtype="float32"),
        "maybe": pd.array([2**62 + 1, None, 3], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "name": pd.array(["a", None, ""], "string"),
        "size": pd.Categorical(["s", None, "l"], ["s", "m", "l"], ordered=True),
        "at": AUTUMN,
        "day": pd.to_datetime(["2024-01-01", None, "1900-01-01"]).as_unit("s"),
        "took": pd.to_timedelta([1, None, -5], unit="ns"),
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "band": pd.cut([1, 5, 9], [0, 3, 10]),
        "things": [[1, 2], [3, 4], [5, Decimal("1.50")]],
        "objects": pd.Series(["a", "b", None], dtype=object),
    }
)
FRAMES = {
    "typed": TYPED,
    "no rows": TYPED.iloc[:0],
    "no columns": TYPED[[]],
    "empty": pd.DataFrame(),
    "filtered": TYPED.iloc[[2, 0]],
    "by time": pd.DataFrame({"n": [1, 2]}, pd.date_range("2024-01-01", periods=2, name="day")),
    "grouped": TYPED.groupby(["small", "text"]).agg({"score": ["min", "max"]}),
    "namesakes": pd.DataFrame([[1, "x"]], columns=["a", "a"]),
    "numbered": pd.DataFrame([[1, 2.5]]),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_pandas_frame_keeps_its_cells_types_and_labels(tmp_path, name):
    frame = replayed(tmp_path, FRAMES[name])

    pd.testing.assert_frame_equal(frame, FRAMES[name], check_exact=True, check_index_type=True)
    assert repr(frame) == repr(FRAMES[name])


@pytest.mark.parametrize("series", [TYPED["at"], TYPED.iloc[0], TYPED["size"].value_counts(), pd.Series([])])
def test_a_pandas_series_keeps_its_cells_name_and_index(tmp_path, series):
    pd.testing.assert_series_equal(replayed(tmp_path, series), series, check_exact=True)


def test_pandas_scalars_keep_their_zone_and_nanoseconds(tmp_path):
    scalars = [*AUTUMN, pd.Timestamp("2024-01-01"), pd.Timedelta(1), pd.Period("2024Q1"), pd.NA, pd.NaT]

    assert repr(replayed(tmp_path, scalars)) == repr(scalars)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_secret_is_found_by_the_name_of_its_column(tmp_path, library):
    frame = replayed(tmp_path, library.DataFrame({"password": ["correct-horse-battery"], "user": ["ann"]}))

    assert "correct-horse-battery" not in (tmp_path / "c.jsonl").read_text()
    assert frame["user"][0] == "ann"


def test_frames_that_differ_in_one_cell_are_different_arguments(cassette):
    @tool(read_only=True)
    def total(frame):
        return int(frame["n"].sum())

    frames = [pd.DataFrame({"n": [0] * 50 + [n] + [0] * 50}) for n in (1, 2)]
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            assert [total(frame) for frame in frames] == [1, 2]


def test_a_polars_frame_keeps_its_cells_and_schema(tmp_path):
    frame = pl.DataFrame(
        [
            pl.Series("n", [1, None], pl.UInt8),
            pl.Series("score", [0.1, float("nan")], pl.Float32),
            pl.Series("price", [Decimal("1.50"), None], pl.Decimal(10, 2)),
            pl.Series("exact", [1_700_000_000_000_000_001, None]).cast(pl.Datetime("ns", "Europe/Paris")),
            pl.Series("at", [dt.datetime(2024, 1, 1, tzinfo=dt.UTC), None]),
            pl.Series("day", [dt.date(2024, 1, 1), None]),
            pl.Series("size", ["s", "l"], pl.Enum(["s", "m", "l"])),
            pl.Series("kind", ["a", None], pl.Categorical),
            pl.Series("lines", [[{"sku": "a", "count": 1}], []]),
            pl.Series("point", [[1, 2], [3, 4]], pl.Array(pl.Int16, 2)),
            pl.Series("raw", [b"\0", b"a"]),
        ]
    )

    whole, empty, series = replayed(tmp_path, [frame, frame.clear(), frame["exact"]])

    assert_frame_equal(whole, frame, check_exact=True)
    assert_frame_equal(empty, frame.clear())
    assert_series_equal(series, frame["exact"])


def test_a_query_that_has_not_run_is_refused(tmp_path):
    with pytest.raises(SandboxError, match="collect"):
        replayed(tmp_path, pl.LazyFrame({"n": [1]}))


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("P", "GIF"), ("1", "PNG"), ("CMYK", "JPEG"), ("F", "TIFF")]
)
def test_an_image_keeps_its_pixels(tmp_path, mode, kind):
    file = io.BytesIO()
    Image.radial_gradient("L").resize((9, 7)).convert("RGB").convert(mode).save(file, kind)
    original = Image.open(file)

    image = replayed(tmp_path, original)

    assert (image.mode, image.size, image.format, image.info) == (original.mode, (9, 7), kind, original.info)
    assert (image.tobytes(), image.getpalette()) == (original.tobytes(), original.getpalette())


def test_sqlalchemy_rows_are_read_by_name_and_by_position(tmp_path):
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        rows = [connection.exec_driver_sql(f"SELECT 1 AS id, 'paid' AS {name}").one() for name in ("status", "id")]
    engine.dispose()

    row, namesakes, mapping = replayed(tmp_path, [*rows, rows[0]._mapping])

    assert (type(row), row.status, row[0], row._asdict()) == (sqlalchemy.Row, "paid", 1, {"id": 1, "status": "paid"})
    assert (namesakes, namesakes._fields) == ((1, "paid"), ("id", "id"))
    assert (type(mapping), dict(mapping)) == (sqlalchemy.RowMapping, {"id": 1, "status": "paid"})


def test_the_rows_of_drivers_keep_their_own_columns(tmp_path):
    dict_row = psycopg2.extras.DictRow(SimpleNamespace(index={"id": 0, "status": 1}, description=[None, None]))
    dict_row[:] = [1, "paid"]
    rows = [
        _create_record({"id": 0, "status": 1}, (1, "paid")),
        dict_row,
        psycopg.rows._make_nt("utf-8", b"id", b"status")(1, "paid"),
        psycopg.rows._make_nt("utf-8", b"id")(2),
        psycopg2.extras.NamedTupleCursor._do_make_nt(("id", "total"))(3, 4),
        {"_id": bson.ObjectId("65f000000000000000000001"), "total": bson.Decimal128("1.50")},
    ]

    again = replayed(tmp_path, rows)

    assert (again, repr(again)) == (rows, repr(rows))
    assert [again[0]["status"], again[1]["status"], again[2].status] == ["paid"] * 3


def test_a_memoryview_comes_back_as_one(tmp_path):
    view = replayed(tmp_path, memoryview(b"\0a").cast("c"))  # This is how psycopg2 gives a bytea.

    assert (type(view), view.format, bytes(view)) == (memoryview, "c", b"\0a")


class Customers(BaseHTTPRequestHandler):
    def do_GET(self):
        customer = {"id": "cus_1", "object": "customer", "name": "", "address": {"city": "Oslo"}, "metadata": {}}
        body = json.dumps({"object": "list", "url": "/v1/customers", "has_more": False, "data": [customer]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_stripe_objects_keep_their_classes_and_leave_their_key_behind(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Customers) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = stripe.StripeClient("dummy-key", base_addresses={"api": f"http://127.0.0.1:{server.server_port}"})
        original = client.v1.customers.list({"limit": 1})

    page = replayed(tmp_path, original)

    (customer,) = page.auto_paging_iter()
    assert (page, str(page)) == (original, str(original))
    assert (type(customer), customer.address.city, customer["name"]) == (stripe.Customer, "Oslo", "")
    assert "dummy-key" not in (tmp_path / "c.jsonl").read_text()


PROGRAM = """
import sys
from replaybox import Sandbox, tool

@tool(read_only=True)
def look(with_libraries):
    if not with_libraries:
        return 1
    import pandas, psycopg.rows, stripe
    customer = stripe.Customer.construct_from({"id": "cus_1"}, "dummy")
    return pandas.DataFrame({"n": [7]}), psycopg.rows._make_nt("utf-8", b"id")(8), customer

with Sandbox("c.jsonl", mode=sys.argv[1]):
    look(False)
    assert not {"pandas", "polars", "PIL", "stripe", "sqlalchemy", "asyncpg", "bson"} & set(sys.modules)
    frame, row, customer = look(True)
    print(frame["n"][0], row.id, customer.id)
"""


def test_a_library_is_imported_only_when_its_value_is_met(project):
    project.write("program.py", PROGRAM)
    for mode in ("record", "replay"):
        done = subprocess.run([sys.executable, "program.py", mode], capture_output=True, text=True)
        assert done.stdout.split() == ["7", "8", "cus_1"], done.stderr
