"""Read the user's source files, and put their code in a form that only a change of meaning alters."""

import ast
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FrameType

type Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
CONSTRUCTORS = ("__init__", "__post_init__")
MUTATORS = frozenset(
    name
    for mutable, frozen in ((list, tuple), (set, frozenset), (dict, frozendict))
    for name in set(dir(mutable)) - set(dir(frozen)) - {"copy"}
)
_LIBRARIES = tuple(
    f"{spelling}{os.sep}"
    for folder in (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2])
    for spelling in (folder, folder.resolve())
)
"""Also without links, since one process may import the standard library by two paths, as a worker does under pyenv."""
_PASSING_ON = {*sys.stdlib_module_names, "replaybox"}
_WITHOUT_MEANING = {"ctx", "kind", "type_comment", "annotation", "returns", "type_params", "decorator_list", "simple"}


@cache
def is_users(file: str) -> bool:
    """Whether a file is the user's own, and not Python's or an installed library's."""
    # This is asked of every imported module, so the disk is consulted last.
    if not file or file.startswith(("<frozen", *_LIBRARIES)):
        return False
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))  # noqa: PTH206
    return not (is_installed or os.path.realpath(file).startswith(_LIBRARIES))


def is_users_doing() -> bool:
    """Whether the user's own code has led here through nothing but the standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals.get("__name__") or "").partition(".")[0] in _PASSING_ON:
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)


class Source:
    """One parsed file."""

    def __init__(self, text: str) -> None:
        tree = ast.parse(text)
        self.definitions: dict[str, list[ast.stmt]] = {}
        """The statements that give each of the module's names its value."""
        for statement in _top_level(tree):
            for name in _names_defined(statement):
                self.definitions.setdefault(name, []).append(statement)
        self.rebound: set[str] = set()
        """The variables and attributes that are given another value after they were made."""
        self.assigned: set[str] = set()
        """The globals, attributes and keys to which a function gives a value from outside their object."""
        self.given_keys: set[tuple[str, str]] = set()
        """Each dict that a function builds, with a key whose value comes from that function's arguments."""
        self.function_names: set[str] = set()
        self._functions: dict[int, list[tuple[Function, frozenset[str]]]] = {}
        self._read(tree, frozenset(), "")

    def function(self, code: CodeType) -> tuple[Function, frozenset[str]] | None:
        """The definition of some running code, and the parameters of the functions around it."""
        named = [
            pair
            for pair in self._functions.get(code.co_firstlineno, ())
            if getattr(pair[0], "name", "<lambda>") == code.co_name
        ]
        if len(named) > 1:
            spans = {(line, start, end) for line, _, start, end in code.co_positions()}
            named.sort(key=lambda pair: _span(pair[0].body) not in spans)
        return named[0] if named else None

    def _read(self, parent: ast.AST, outer: frozenset[str], inside: str) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, FUNCTIONS):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                self._functions.setdefault(first, []).append((node, outer))
                self.function_names.add(name := getattr(node, "name", ""))
                self._read(node, outer | parameters_of(node), name)
                continue
            if isinstance(node, ast.Nonlocal):
                self.rebound.update(node.names)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and inside not in CONSTRUCTORS:
                self.rebound.add(node.attr)
            if inside:
                self._note_assignment(node, outer, inside)
            self._read(node, outer, inside)

    def _note_assignment(self, node: ast.AST, parameters: frozenset[str], inside: str) -> None:
        match node:
            case ast.Global(names=names):
                self.assigned.update(names)
            case ast.Call(func=called, args=[_, ast.Constant(value=str(name)), _]) if last_name(called) == "setattr":
                self.assigned.add(name)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                is_own = getattr(getattr(target, "value", None), "id", "") == "self"
                is_passed_in = _mentions(value, parameters) and inside not in CONSTRUCTORS
                if not isinstance(target, ast.Name) and (is_passed_in or not is_own):
                    self.assigned.add(last_name(target))
                if isinstance(value, ast.Dict):
                    for key, each in zip(value.keys, value.values, strict=True):
                        if isinstance(key, ast.Constant) and _mentions(each, parameters):
                            self.given_keys.add((last_name(target), str(key.value)))


def _mentions(node: ast.AST, parameters: frozenset[str]) -> bool:
    return any(isinstance(each, ast.Name) and each.id in parameters and each.id != "self" for each in ast.walk(node))


def last_name(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""


def variable_read_by(node: ast.AST) -> str | None:
    """The environment variable that an expression reads."""
    match node:
        case ast.Subscript(value=owner, slice=ast.Constant(value=str(name)), ctx=ast.Load()):
            return name if last_name(owner) == "environ" else None
        case ast.Compare(left=ast.Constant(value=str(name)), comparators=[owner]):
            return name if last_name(owner) == "environ" else None
        case ast.Call(func=called, args=[ast.Constant(value=str(name)), *_]):
            return name if _reads_variable(called) else None
    return None


def variable_pattern_in(node: ast.AST) -> str | None:
    """For an environment variable whose name is an f-string, that name with `*` for what is filled in."""
    match node:
        case ast.Subscript(value=owner, slice=ast.JoinedStr() as name, ctx=ast.Load()) if last_name(owner) == "environ":
            pass
        case ast.Call(func=called, args=[ast.JoinedStr() as name, *_]) if _reads_variable(called):
            pass
        case _:
            return None
    pattern = "".join(str(each.value) if isinstance(each, ast.Constant) else "*" for each in name.values)
    return pattern if pattern.strip("*") else None


def _reads_variable(called: ast.expr) -> bool:
    way = last_name(getattr(called, "value", called)), last_name(called)
    return way == ("environ", "get") or way[1] == "getenv"


def source_of(file: str) -> Source | None:
    linecache.checkcache(file)
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=256)
def _parsed(text: str) -> Source | None:
    try:
        return Source(text) if text else None
    except SyntaxError, ValueError, RecursionError:
        return None


def module_file(name: str) -> str:
    """Where a module is, found without importing it: a tool's own imports never run in replay."""
    if module := sys.modules.get(name):
        return str(getattr(module, "__file__", None) or "")
    spec, folders = None, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return ""
        folders = list(spec.submodule_search_locations or ())
    return (spec and spec.origin) or ""


@lru_cache(maxsize=256)
def starting_values(constructor: CodeType) -> dict[str, object]:
    """The attributes that a constructor sets to a constant."""
    source = source_of(constructor.co_filename)
    function = source.function(constructor) if source else None
    found: dict[str, object] = {}
    for statement in ast.iter_child_nodes(function[0]) if function else ():
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                values = getattr(statement.value, "elts", ()) if isinstance(target, ast.Tuple) else [statement.value]
                for part, value in zip(getattr(target, "elts", [target]), values, strict=False):
                    if isinstance(part, ast.Attribute) and isinstance(value, ast.Constant):
                        found[part.attr] = value.value
    return found


def parameters_of(function: Function) -> frozenset[str]:
    return frozenset(node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))


def meaning(node: object) -> str:
    """Code as text, without docstrings, annotations, decorators or the empty fields that a new Python may add."""
    if isinstance(node, list):
        return f"[{','.join(meaning(each) for each in node if not _does_nothing(each))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign([node.target], node.value)
    parts = ((name, part) for name, part in ast.iter_fields(node) if part and name not in _WITHOUT_MEANING)
    fields = (f"{name}={meaning(part)}" for name, part in parts)
    return f"{type(node).__name__}({','.join(sorted(fields))})"


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _span(body: ast.expr | list[ast.stmt]) -> tuple[int, int, int | None] | None:
    return None if isinstance(body, list) else (body.lineno, body.col_offset, body.end_col_offset)


def _top_level(parent: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _top_level(node)
        elif isinstance(node, ast.stmt):
            yield node


def _names_defined(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
        case ast.Assign(targets=targets):
            return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.AugAssign(target=ast.Name(id=name)):
            return [name]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))) if method in MUTATORS:
            return [name]
    return []


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that some code mentions, in its inner functions too."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each))
    return [*code.co_names, *inner]
