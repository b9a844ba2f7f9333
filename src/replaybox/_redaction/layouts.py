"""Find the values that are named by their neighbours: a form's field, a setting, a table's column, a command's option.

These functions look at one mapping or list. `secrets` walks the data and hides what they find.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from replaybox._redaction import names
from replaybox._redaction.names import Rule
from replaybox._values import Json
from replaybox._values.diff import Path

type Named = tuple[Path, str, Rule]
"""Where a value is, the name that it goes by, and the rule for that name."""
type RuleFor = Callable[[str], Rule]

_VALUE = re.compile(r"(?i)(?:parameter|string|output|default|new|current)?_?value|val|text|keys|input")
_LOCATOR = re.compile(r"(?i)(?:css_?)?selector|locator|element(?:_?id)?|xpath|css|target")
_LABEL = re.compile(r"(?i)(?:parameter|output|field|variable|setting)?_?(?:name|key)|field|label|id|type|placeholder")
_FLAG = re.compile(r"(?i)(?:is_?)?(?:secret|sensitive|masked|secured?)")
_WIDGET = frozenset({"box", "field", "input", "textarea", "textbox"})
_HEADING = re.compile(r"[A-Za-z][\w .-]{0,63}")
_MOST_COLUMNS = 500
_ROLES = {"value": _VALUE, "locator": _LOCATOR, "label": _LABEL, "flag": _FLAG}


def may_name_values(data: dict[str, Json]) -> bool:
    """False only if `in_mapping` would find nothing. It is several times quicker, and large answers are mostly such."""
    containers = 0
    for key, item in data.items():
        if key == "kind" or (len(data) < 40 and type(key) is str and _role_of(key) == "value"):
            return True
        containers += type(item) is list or (type(item) is dict and "$tuple" in item)
    return containers > 1


def in_mapping(data: dict[str, Json], rule_for: RuleFor) -> Iterator[Named]:
    roles = [(key, role) for key in data if type(key) is str and (role := _role_of(key))] if len(data) < 40 else []
    for key, role in roles:
        if role == "value":
            rule, name = max(_neighbours(data, roles, key, rule_for), default=(Rule.DATA, ""))
            if rule:
                yield (key,), name, rule
    if data.get("kind") == "Secret":
        for part in ("data", "stringData"):
            if type(data.get(part)) is dict:
                yield from (((part, key), key, Rule.SECRET) for key in data[part])
    lists = [(key, item) for key, item in data.items() if type(item) is list or _is_tuple(item)]
    if 1 < len(lists) < 10:
        for _, heading in lists:
            for column in _secret_columns(heading, rule_for):
                for key, rows in lists:
                    if rows is not heading:
                        yield from _cells((key,), rows, column)


def in_list(items: list[Json], rule_for: RuleFor) -> Iterator[Named]:
    """The cells of a table whose first row is its heading, or of a pair of a heading and rows."""
    if len(items) < 2 or not (type(items[0]) is list or _is_tuple(items[0])):
        return
    for column in _secret_columns(items[0], rule_for):
        position, width, _, _ = column
        if len(items) == 2:
            yield from _cells((1,), items[1], column)
        # In [["password", "x"], ["user", "ann"]] each row is a name and a value.
        if position or width != 2:
            yield from (cell for cell in _cells((), items, column, skips_names=True) if cell[0][0])


@lru_cache(maxsize=4096)
def _role_of(key: str) -> str:
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(key)), "")


def _neighbours(data: Json, roles: list[tuple[str, str]], key: str, rule_for: RuleFor) -> Iterator[tuple[Rule, str]]:
    """What each other field says of the value under `key`."""
    value = data[key]
    is_text = key.lower() == "text"
    for other, role in roles:
        said = data[other]
        if (role == "flag" and said is True and not is_text) or said == "SecureString":
            yield (Rule.SECRET if rule_for(other) or said is not True else Rule.PERHAPS), other
        elif role in ("locator", "label") and type(said) is str and len(said) <= 200:
            name = name_in(said)
            rule = max(rule_for(said), Rule.DATA if role == "label" and said.count(" ") > 2 else rule_for(name))
            # The text beside a label may be what a page shows, and a text of the type "token" is a piece of a stream.
            if is_text and role == "label" and rule is not Rule.REDACT:
                rule = Rule.PERHAPS if rule is Rule.SECRET else Rule.DATA
            is_caption = is_text and type(value) is str and names.words_of(value)[-1:] == names.words_of(name)[-1:]
            if not (is_caption and value[:1].isupper() and not names.has_digit(value)):
                yield rule, name


def name_in(locator: str) -> str:
    """The name of the field that a selector, a path or a description ends in."""
    words = [word for word in names.words_of(locator) if word not in _WIDGET]
    return "_".join(words[-4:])


def _is_tuple(item: Json) -> bool:
    return type(item) is dict and type(item.get("$tuple")) is list


def _opened(item: Json) -> tuple[Path, list[Json]]:
    """The items of a list or a tuple, and the step that leads to them."""
    if _is_tuple(item):
        return ("$tuple",), item["$tuple"]
    return (), item if type(item) is list else []


def _title(column: Json) -> Json:
    """A column is a name, a mapping that has one, or an entry of a cursor's description."""
    if parts := _opened(column)[1]:
        return parts[0] if len(parts) == 7 else None
    return column.get("name", column.get("Name")) if type(column) is dict else column


def _secret_columns(heading: Json, rule_for: RuleFor) -> list[tuple[int, int, str, Rule]]:
    """The position, the table's width, the name and the rule of each."""
    columns = _opened(heading)[1]
    if not 0 < len(columns) <= _MOST_COLUMNS or type(_title(columns[0])) is not str:
        return []
    titles = [_title(column) for column in columns]
    found = [
        (position, len(titles), title, rule)
        for position, title in enumerate(titles)
        if type(title) is str and (rule := rule_for(title))
    ]
    return found if found and all(type(each) is str and is_heading(each) for each in titles) else []


def is_heading(text: str) -> bool:
    return _HEADING.fullmatch(text) is not None


def _cells(path: Path, rows: Json, column: tuple[int, int, str, Rule], *, skips_names: bool = False) -> Iterator[Named]:
    position, width, name, rule = column
    outer, items = _opened(rows)
    for number, row in enumerate(items):
        inner, cells = _opened(row)
        # Rows that describe a schema hold the names of other columns where the first held "password".
        if len(cells) == width and not (skips_names and names.is_field_name(str(cells[position]))):
            yield (*path, *outer, number, *inner, position), name, rule
