"""Read the data in a value's `repr` or `str`, which is all that some frameworks report of a result. No code is run."""

import ast
import datetime
import re
from typing import Any

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# Outside of text: an enum's member, and the space between two fields in the `str` of a pydantic model.
_NOT_PYTHON = re.compile(rf"({_TEXT})|<[\w.]+: ({_TEXT}|[-\d.]+)>|(?<=[^,\s])( )(?=\w+=)|\w+\.<locals>\.")
_TIMES = {each.__name__: each for each in (datetime.date, datetime.time, datetime.datetime, datetime.timedelta)}
_WRAPPERS = ("Decimal", "UUID", "PosixPath", "WindowsPath", "AnyUrl", "HttpUrl")


def data_in_repr(text: str) -> Any:
    """Objects become mappings of their fields. Raises ValueError if the text is no such thing."""
    source = _NOT_PYTHON.sub(lambda found: found[1] or found[2] or (", " if found[3] else ""), text)
    try:
        return _data(ast.parse(f"fields({source})" if re.match(r"\w+=", source) else source, mode="eval").body)
    except (SyntaxError, TypeError, OverflowError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None


def _data(node: ast.expr | None) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_data(item) for item in items]
        case ast.Dict(keys, values):
            return {_data(key): _data(value) for key, value in zip(keys, values, strict=True)}
        case ast.Attribute(attr="utc" | "UTC"):
            return datetime.UTC
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), given, keywords):
            arguments, fields = [_data(each) for each in given], {str(each.arg): _data(each.value) for each in keywords}
            if name in _TIMES:
                return _TIMES[name](*arguments, **fields)
            if name == "TzInfo":
                return datetime.timezone(datetime.timedelta(seconds=arguments[0] if arguments else 0))
            if name in _WRAPPERS and len(arguments) == 1:
                return arguments[0]
            if arguments:
                raise ValueError(f"the fields of {name} have no names")
            return fields
    return ast.literal_eval(node or "")
