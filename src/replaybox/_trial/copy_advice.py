"""Tell from a tool's code whether it works on something of which each trial could have a private copy."""

import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType

from replaybox._trial.inputs.reach import cells_of, is_users_class
from replaybox._trial.inputs.source import is_users, names_in

_DEEPEST = 5
_POSTGRES = "give the suite database=postgres(seed), and mark the tools always_run"
_SQLITE = "put the SQLite file in the task's `files`, and mark the tools always_run"
_LOCAL = "if the backend is an object or a folder, make it the task's `state` or `files`, and the tools always_run"
_BY_PACKAGE = {
    **dict.fromkeys(("psycopg", "psycopg2", "asyncpg", "pg8000"), _POSTGRES),
    **dict.fromkeys(("sqlite3", "aiosqlite"), _SQLITE),
}
_REACH_OUT = frozenset({"http", "urllib", "socket", "smtplib", "xmlrpc", "subprocess", "ftplib", "imaplib"})
_OURS_OR_PURE = frozenset({"replaybox", "pydantic", "msgspec", "attr"})


def private_copy_for(*functions: object) -> str:
    """The edit that would give the tool one, or nothing if its code uses a library that may reach a service."""
    reached = [each for function in functions for each in _reached(function, frozenset(), set(), _DEEPEST)]
    packages = {_package_of(each) for each in reached} - {""}
    if database := next((edit for package, edit in _BY_PACKAGE.items() if package in packages), None):
        return database
    if packages & _REACH_OUT or packages - sys.stdlib_module_names - _OURS_OR_PURE:
        return ""
    is_local = "pathlib" in packages or any(each is open or isinstance(each, dict | list | set) for each in reached)
    return _LOCAL if is_local else ""


def _reached(value: object, names: frozenset[str], seen: set[int], depth: int) -> Iterator[object]:
    """The value, and what the user's code in it refers to. `names` are those that the code so far mentions."""
    if not depth or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inner: list[object] = []
    if isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        names = names.union(names_in(value.__func__.__code__) if isinstance(value.__func__, FunctionType) else ())
        inner = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
        names = names.union(own := names_in(value.__code__))
        known = (value.__globals__.get(name, open if name == "open" else sys.modules.get(name)) for name in own)
        inner = [*cells_of(value).values(), *known]
    elif not _package_of(value):
        methods = [each for each in map(vars(type(value)).get, names) if isinstance(each, FunctionType)]
        names = names.union(*(names_in(each.__code__) for each in methods))
        inner = [*methods, *map(getattr(value, "__dict__", {}).get, names)]
    for each in inner:
        yield from _reached(each, names, seen, depth - 1)


def _package_of(value: object) -> str:
    """The library that something comes from. Empty for the user's own."""
    if isinstance(value, ModuleType):
        return "" if is_users(getattr(value, "__file__", None) or "") else value.__name__.partition(".")[0]
    if isinstance(value, FunctionType):
        return "" if is_users(value.__code__.co_filename) else str(value.__module__).partition(".")[0]
    kind = value if isinstance(value, type) else type(value)
    return "" if is_users_class(kind) else str(kind.__module__).partition(".")[0]
