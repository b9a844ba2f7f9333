"""pandas frames, series, indexes and scalars."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from replaybox._values.forms import Fields, Refusal, Writer
from replaybox._values.libraries.tables import as_columns, as_rows


def writer_for(cls: type) -> Callable[[Any, Writer], Fields] | None:
    name = "Index" if issubclass(cls, pd.Index) else cls.__name__
    if name not in _FORMS:
        return None

    def write(value: Any, out: Writer) -> Fields:
        fields, tags = _FORMS[name][0](value)
        kept = {tag: out.value(part) for tag, part in tags.items() if part is not None}
        return {"$class": f"pandas:{name}", **out.fields(fields), **kept}

    return write


def build(name: str, fields: Fields, tags: Fields) -> Any:
    return _FORMS[name.partition(":")[2]][1](fields, tags)


type _Parts = tuple[Fields, Fields]
"""A value's fields and its "$" entries, not yet encoded."""


def _describe_dtype(dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        return [dtype.categories, dtype.ordered]
    name = f"string[{dtype.storage}]" if str(dtype) == "string" else str(dtype)
    with suppress(TypeError, ValueError, NotImplementedError):
        if pd.api.types.pandas_dtype(name) == dtype:
            return name
    raise Refusal(f"a pandas column of type {dtype}", "Convert it with `astype`.")


def _array(cells: list[Any], dtype: Any) -> Any:
    """Cells may differ from those recorded, where a secret was hidden or an id translated. None may be lost."""
    # Filled one by one, because numpy would take cells that are lists for another dimension.
    objects = np.fromiter(cells, dtype=object, count=len(cells))
    if type(dtype) is list:
        categories, ordered = dtype
        new = list(dict.fromkeys(cell for cell in objects[pd.notna(objects)] if cell not in categories))
        return pd.Categorical(cells, categories.append(pd.Index(new)) if new else categories, ordered)
    if dtype != "object":
        with suppress(TypeError, ValueError):
            return pd.array(cells, dtype=dtype)
    return objects


def _series(cells: list[Any], dtype: Any) -> Any:
    array = _array(cells, dtype)
    return pd.Series(array, dtype=object if type(array) is np.ndarray else None)


def _labels(table: Any) -> Fields:
    """The usual index, which counts the rows, is left out."""
    index = table.index
    counts = isinstance(index, pd.RangeIndex) and (index.start, index.step, index.name) == (0, 1, None)
    return {"$index": None if counts and not table.empty else index, "$attrs": table.attrs or None}


def _labelled(table: Any, tags: Fields) -> Any:
    if "$index" in tags:
        table.index = tags["$index"]
    table.attrs = tags.get("$attrs", {})
    return table


def _take_frame_apart(frame: Any) -> _Parts:
    columns = [column for _, column in frame.items()]
    rows = as_rows(frame.columns.tolist(), [column.tolist() for column in columns])
    dtypes = [_describe_dtype(column.dtype) for column in columns]
    return {"rows": rows}, {"$columns": frame.columns, "$dtypes": dtypes, **_labels(frame)}


def _build_frame(fields: Fields, tags: Fields) -> Any:
    columns = map(_series, as_columns(tags["$columns"].tolist(), fields["rows"]), tags["$dtypes"], strict=True)
    frame = pd.DataFrame(dict(enumerate(columns)) or None, index=None if tags["$dtypes"] else tags["$index"])
    frame.columns = tags["$columns"]
    return _labelled(frame, tags)


def _take_series_apart(series: Any) -> _Parts:
    tags = {"$name": series.name, "$dtype": _describe_dtype(series.dtype), **_labels(series)}
    labels = series.index.tolist()
    if labels and all(type(label) is str for label in labels):  # A row of a frame, whose labels name its fields.
        return {"values": as_rows(labels, [[cell] for cell in series.tolist()])[0]}, tags
    return {"values": series.tolist()}, tags


def _build_series(fields: Fields, tags: Fields) -> Any:
    cells = fields["values"]
    series = _series([cells[label] for label in tags["$index"]] if type(cells) is dict else cells, tags["$dtype"])
    series.name = tags.get("$name")
    return _labelled(series, tags)


def _take_index_apart(index: Any) -> _Parts:
    if isinstance(index, pd.MultiIndex):
        return {"levels": [index.get_level_values(level) for level in range(index.nlevels)]}, {}
    if isinstance(index, pd.RangeIndex):
        return {"values": range(index.start, index.stop, index.step)}, {"$name": index.name}
    frequency = index.freqstr if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    return {"values": index.tolist()}, {"$name": index.name, "$dtype": _describe_dtype(index.dtype), "$freq": frequency}


def _build_index(fields: Fields, tags: Fields) -> Any:
    if "levels" in fields:
        return pd.MultiIndex.from_arrays(fields["levels"])
    if type(fields["values"]) is range:
        return pd.RangeIndex.from_range(fields["values"], name=tags.get("$name"))
    values = _series(fields["values"], tags["$dtype"])
    index = pd.Index(values, dtype=values.dtype, name=tags.get("$name"), tupleize_cols=False)
    if "$freq" in tags:
        with suppress(ValueError):  # The name of a business calendar does not hold its holidays.
            index.freq = tags["$freq"]
    return index


def _take_timestamp_apart(stamp: Any) -> _Parts:
    return {"at": stamp.to_pydatetime(warn=False)}, {"$unit": stamp.unit, "$nanosecond": stamp.nanosecond or None}


def _build_timestamp(fields: Fields, tags: Fields) -> Any:
    stamp = pd.Timestamp(fields["at"]).as_unit(tags["$unit"])
    return stamp + pd.Timedelta(tags["$nanosecond"], "ns") if "$nanosecond" in tags else stamp


_FORMS: dict[str, tuple[Callable[[Any], _Parts], Callable[[Fields, Fields], Any]]] = {
    "DataFrame": (_take_frame_apart, _build_frame),
    "Series": (_take_series_apart, _build_series),
    "Index": (_take_index_apart, _build_index),
    "Timestamp": (_take_timestamp_apart, _build_timestamp),
    "Timedelta": (
        lambda span: ({span.unit: int(span.to_timedelta64().view("i8"))}, {"$unit": span.unit}),
        lambda fields, tags: pd.Timedelta(np.timedelta64(fields[tags["$unit"]], tags["$unit"])),
    ),
    "Period": (
        lambda period: ({"ordinal": period.ordinal, "freq": period.freqstr}, {}),
        lambda fields, _: pd.Period(ordinal=fields["ordinal"], freq=fields["freq"]),
    ),
    "Interval": (
        lambda interval: ({"left": interval.left, "right": interval.right, "closed": interval.closed}, {}),
        lambda fields, _: pd.Interval(fields["left"], fields["right"], fields["closed"]),
    ),
    "NAType": (lambda _: ({}, {}), lambda *_: pd.NA),
    "NaTType": (lambda _: ({}, {}), lambda *_: pd.NaT),
}
