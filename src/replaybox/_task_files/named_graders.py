"""Build graders from the data that names them: ready ones by name, the user's own by import path."""

import importlib.util
import inspect
import re
import sys
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from replaybox import graders
from replaybox._errors import Problem, SandboxError
from replaybox._task_files.formats import check_keys
from replaybox._task_files.nodes import Node
from replaybox._validation import suggestion

READY: dict[str, Callable[..., Any]] = {
    name.removesuffix("_"): getattr(graders, name) for name in graders.__all__ if not name.endswith("_model")
}
COMBINERS = ("all_of", "any_of", "not")
_TEXT_PARAMETERS = {"texts", "pattern", "rubric", "by"}


@cache
def keys_of(name: str) -> dict[str, Parameter]:
    """A ready grader's parameters, by the key that gives each. A call's arguments go under `args`."""
    parameters = inspect.signature(READY[name], annotation_format=Format.STRING).parameters.values()
    return {"args" if each.kind is each.VAR_KEYWORD else each.name: each for each in parameters}


class GraderBuilder:
    """Builds the graders of one task file, whose folder is searched first for the user's own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._imported: dict[str, Any] = {}

    def build(self, node: Node) -> list[Any]:
        if isinstance(node.value, list):
            return [grader for item in node.value for grader in self.build(item)]
        if isinstance(node.value, dict) and node.value:
            return [self._one(name, arguments) for name, arguments in node.value.items()]
        if isinstance(node.value, str) and (names := re.findall(r"[^\s,;|]+", node.value)):
            return [self._one(name, Node(None, node.line)) for name in names]
        raise Problem(node.line, "expected a grader, such as `never: refund` or `my_module:my_grader`.")

    def _one(self, name: str, arguments: Node) -> Any:
        if ":" in name or "." in name:
            return self._own(name, arguments)
        name = "not" if name == "not_" else name
        if name not in READY:
            advice = "Name your own as module:function, with no space."
            raise Problem(arguments.line, f"unknown grader {name!r}. {suggestion(name.lower(), READY)} {advice}")
        if name in COMBINERS:
            positional, named = self.build(arguments), dict[str, Any]()
            if name == "not" and len(positional) != 1:
                raise Problem(arguments.line, "`not` takes one grader. Put several inside any_of or all_of.")
        else:
            positional, named = self._arguments(name, arguments)
        return _call(name, READY[name], positional, named, arguments.line)

    def _own(self, path: str, arguments: Node) -> Any:
        function = self._import(path, arguments.line)
        if arguments.value is None:
            return function
        given = arguments.plain()
        positional = [] if isinstance(given, dict) else given if isinstance(given, list) else [given]
        grader = _call(path, function, positional, given if isinstance(given, dict) else {}, arguments.line)
        if not callable(grader):
            raise Problem(arguments.line, f"{path} is given arguments, so it must return a grader.")
        return grader

    def _import(self, path: str, line: int) -> Any:
        if path not in self._imported:
            self._imported[path] = _import_function(path, self._folder, line)
        return self._imported[path]

    def _arguments(self, name: str, node: Node) -> tuple[list[Any], dict[str, Any]]:
        keys = keys_of(name)
        given = _by_key(name, keys, node)
        positional: list[Any] = []
        named: dict[str, Any] = {}
        for key, parameter in keys.items():
            if key not in given:
                if parameter.default is parameter.empty and not _takes_many(parameter):
                    raise Problem(node.line, f"{name} needs `{key}`. It takes: {', '.join(keys)}.")
                continue
            value = self._value(key, parameter, given[key])
            if parameter.kind is Parameter.VAR_POSITIONAL:
                positional += value if isinstance(value, list) else [value]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                if not isinstance(value, dict):
                    raise Problem(given[key].line, f"{name}: `args` is a mapping of the call's arguments.")
                named |= value
            elif parameter.default is parameter.empty and parameter.kind is not Parameter.KEYWORD_ONLY:
                positional.append(value)
            else:
                named[key] = value
        return positional, named

    def _value(self, key: str, parameter: Parameter, node: Node) -> Any:
        if key == "model":
            return self._import(node.text or "", node.line)
        if isinstance(parameter.default, bool) and not isinstance(node.value, bool):
            raise Problem(node.line, f"`{key}` is true or false.")
        if key == "tool" and node.text is not None:
            return node.text.strip()  # A stray space would make a guard that nothing can break.
        if key not in _TEXT_PARAMETERS:
            return node.plain()
        return [item.as_typed() for item in node.value] if isinstance(node.value, list) else node.as_typed()


def _by_key(name: str, keys: dict[str, Parameter], node: Node) -> dict[str, Node]:
    """Arguments come as a mapping by name, as a list in order, or as the first one alone."""
    first, parameter = next(iter(keys.items()))
    if node.value is None:
        return {}
    if isinstance(node.value, dict):
        is_first = name == "subset" or (_takes_many(parameter) and "tool" in node.value)
        if is_first and first not in node.value:
            return {first: node}
        check_keys(node, keys)
        return node.value
    if not isinstance(node.value, list) or _takes_many(parameter) or first == "calls":
        return {first: node}
    if len(node.value) > len(keys):
        raise Problem(node.line, f"{name} has {len(node.value)} arguments. It takes: {', '.join(keys)}.")
    return dict(zip(keys, node.value, strict=False))


def _takes_many(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _call(name: str, function: Any, positional: list[Any], named: dict[str, Any], line: int) -> Any:
    try:
        return function(*positional, **named)
    except SandboxError as error:
        raise Problem(line, str(error)) from None
    except Exception as error:
        raise Problem(line, f"{name} does not take these arguments: {error}") from error


def _import_function(path: str, folder: Path, line: int) -> Any:
    """`module:name` or `module.name`. A module beside the task file comes before an installed one."""
    module_name, _, attribute = path.rpartition(":" if ":" in path else ".")
    module_name = module_name.removesuffix(".py")
    parts = module_name.split(".")
    if not all(part.isidentifier() for part in (*parts, *attribute.split("."))):
        raise Problem(line, f"{path!r} is not an import path. Write it as module:function.")
    beside = folder.joinpath(*parts).with_suffix(".py")
    if parts[0] in sys.stdlib_module_names and not beside.is_file():
        raise Problem(line, f"{path!r} is in Python's standard library, which holds no graders.")
    sys.path.insert(0, str(folder))
    try:
        found: Any = _load(module_name, beside.resolve()) if beside.is_file() else importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise Problem(line, f"cannot import {module_name!r}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(folder))
    for name in attribute.split("."):
        if not hasattr(found, name):
            functions = [key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key, None))]
            raise Problem(line, f"{module_name} has no {attribute!r}. {suggestion(name, functions)}")
        found = getattr(found, name)
    if not callable(found):
        raise Problem(line, f"{path} is not a function.")
    return found


def _load(name: str, file: Path) -> ModuleType:
    """The module in this very file, run at most once. It may be the suite itself, or share its name with another."""
    for module in list(sys.modules.values()):
        loaded = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(loaded, str) and loaded.endswith(file.name) and Path(loaded).resolve() == file:
            return module
    importlib.invalidate_caches()
    if name not in sys.modules:
        with suppress(ModuleNotFoundError):
            if (spec := importlib.util.find_spec(name)) and spec.origin and Path(spec.origin).resolve() == file:
                return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"{name}_{crc32(bytes(file)):08x}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module
