"""Follow a function to the helpers, methods and constants that it names, in the user's own files.

Module-level values count by the statements that define them, never by what they hold now. So the result is the same
whether or not the backend has run in this process.
"""

import ast
import dis
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from copy import copy
from functools import partial
from hashlib import blake2b
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from replaybox._trial.inputs.source import (
    CONSTRUCTORS,
    FUNCTIONS,
    MUTATORS,
    Function,
    Source,
    is_users,
    last_name,
    meaning,
    module_file,
    parameters_of,
    source_of,
    variable_pattern_in,
    variable_read_by,
)

_DEEPEST = 5
_MOST_CACHED = 2048
_LOG_CALLS = frozenset({"print", "debug", "info", "warning", "error", "exception", "critical"})
_CONFIG_READERS = {
    ("langchain_core.runnables.config", "ensure_config"): (),
    ("langgraph.config", "get_config"): (),
    ("langgraph.runtime", "get_runtime"): ("configurable", "__pregel_runtime"),
}
"""The functions that read LangChain's context variable, each with the keys that it follows there."""

_cache: dict[tuple[object, ...], Reach] = {}
_rebound: dict[CodeType | type, frozenset[str]] = {}


class _Module(NamedTuple):
    """A file, and its globals if it has been imported."""

    source: Source
    namespace: dict[str, Any]
    package: str


def digest(text: str) -> str:
    return blake2b(text.encode(errors="backslashreplace"), digest_size=5).hexdigest()


def reach_of(*functions: object, also_named: frozenset[str] = frozenset()) -> Reach:
    """`also_named` are attributes that other code uses on the objects that this code makes."""
    seen: set[int] = set()
    roots = [root for function in functions for root in _roots(function, seen, _DEEPEST)]
    key = (also_named, *(id(getattr(root, "__code__", root)) for root in roots))
    if (found := _cache.get(key)) is None:
        if len(_cache) > _MOST_CACHED:
            _cache.clear()
        found = _cache[key] = Reach(roots, also_named)
    return found


def cells_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def is_users_class(cls: type) -> bool:
    return cls.__module__ != "builtins" and is_users(_file_of(cls))


def _file_of(owner: CodeType | type) -> str:
    if isinstance(owner, CodeType):
        return owner.co_filename
    methods = (each.__code__.co_filename for each in vars(owner).copy().values() if isinstance(each, FunctionType))
    return str(getattr(sys.modules.get(owner.__module__), "__file__", None) or next(methods, ""))


def _roots(value: object, seen: set[int], depth: int) -> Iterator[FunctionType | type]:
    """The user's functions and classes that a callable holds."""
    if not depth or id(value) in seen:
        return
    seen.add(id(value))
    inner: Iterable[object] = ()
    if isinstance(value, partial):
        inner = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        inner = (value.__func__, value.__self__)
    elif isinstance(value, FunctionType) and is_users(value.__code__.co_filename):
        yield value
        inner = _lasting(cells_of(value), value.__code__)
    elif is_users_class(cls := value if isinstance(value, type) else type(value)):
        yield from filter(is_users_class, cls.__mro__)
        if cls is not value:
            call = [cls.__call__] if callable(value) else []
            # The functions that an object holds may be its agent or its graders.
            held = _lasting(getattr(value, "__dict__", {}), cls)
            inner = [*call, *(each for each in held if not isinstance(each, FunctionType | MethodType | partial))]
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        inner = [vars(value)["__wrapped__"]]
    for each in inner:
        yield from _roots(each, seen, depth - 1)


def _lasting(values: dict[str, Any], owner: CodeType | type) -> list[object]:
    """Leaves out what may be there only once the backend has run."""
    if owner not in _rebound:
        source = source_of(_file_of(owner))
        _rebound[owner] = frozenset(source.rebound if source else ())
    return [value for name, value in list(values.items()) if name not in _rebound[owner]]


class Reach:
    """All the user's code that some functions can run, and the names that it uses."""

    def __init__(self, roots: list[FunctionType | type], also_named: frozenset[str]) -> None:
        self.named = set(also_named)
        """The attributes and the constant keys that it mentions."""
        self.changed: set[str] = set()
        """The attributes, keys and outer variables that it assigns to or changes in place."""
        self.changed_within: set[str] = set()
        """The attributes that hold a row or a list which it changes."""
        self.parameters: set[str] = set()
        """The closed-over variables that were arguments of the function around it."""
        self.given_keys: set[tuple[str, str]] = set()
        """See `Source.given_keys`."""
        self._mentions: dict[bool, set[str]] = {False: set(), True: set()}
        """The names of all kinds that it uses, by whether that is in a statement which only logs."""
        self._is_logging = False
        self.variables: dict[str, ContextVar[Any]] = {}
        self.environment: set[str] = set()
        """The environment variables that it reads."""
        self.variable_patterns: set[str] = set()
        """Those whose names it builds."""
        self.unused_variables: set[str] = set()
        """Those that fill a field of some settings, of which it uses only other fields."""
        self.sent: set[str] = set()
        """The names of what it passes as a request's headers, parameters or cookies."""
        self._counts: Counter[str] = Counter()
        self._records: list[ast.expr] = []
        """The values that the statements outside its functions assign."""
        self._classes: dict[str, ast.ClassDef] = {}
        self._returned: set[str] = set()
        self.globals: list[tuple[dict[str, Any], str]] = []
        self._kept = [getattr(root, "__code__", root) for root in roots]  # The cache knows them by their ids.
        self._texts: set[str] = set()
        self._seen: set[tuple[int, bool]] = set()
        self._members: list[tuple[str, ast.stmt, _Module]] = []
        """Parts of classes, which count once their name is mentioned."""
        self._imported: dict[str, set[str]] = {}
        """Modules, each with the names that have been looked up in it."""
        self._modules: dict[str, _Module | None] = {}
        self._prefix = ""
        for root in roots:
            if isinstance(root, type):
                self._add_class(root)
            else:
                self._add_root(root)
        while self._add_mentioned():
            pass
        self._add_returned_fields()
        self._drop_unused_variables()
        self.attributes = frozenset(self.named)
        self.used = self._mentions[False]
        self.only_logged = self._mentions[True] - self.used
        names = [(name, each) for namespace, name in self.globals if type(each := namespace.get(name)) is ContextVar]
        for variable in {each for _, each in names} - {each for name, each in names if name not in self.only_logged}:
            self.variables.pop(variable.name, None)
        self.digest = self._prefix + digest("\n".join(sorted(self._texts))) if self._texts else ""
        """Empty for a library's code. Code with no source is known only under one Python, named before a colon."""

    def _add_returned_fields(self) -> None:
        """An answer shows all the fields of its class, also those that no code mentions."""
        for cls in (self._classes[name] for name in self._returned.intersection(self._classes)):
            for field in (each for each in cls.body if isinstance(each, ast.AnnAssign)):
                # A pydantic model converts to the annotated type.
                if parts := [part for part in (field.value, field.annotation if cls.bases else None) if part]:
                    self._texts.add(meaning([field.target, *parts]))

    def _drop_unused_variables(self) -> None:
        """One object often holds the settings of both the agent and its tools."""
        for record in self._records:
            fields: dict[str, ast.expr] = {}
            match record:
                case ast.Dict(keys=keys, values=values):
                    fields = {str(getattr(key, "value", "")): each for key, each in zip(keys, values, strict=True)}
                case ast.Call(func=called) if last_name(called) in (*self._classes, "dict", "SimpleNamespace"):
                    fields = {each.arg or "": each.value for each in record.keywords}
            # A dict's keys are mentioned once by the dict itself.
            unused = [value for name, value in fields.items() if self._counts[name] <= isinstance(record, ast.Dict)]
            parts = (part for value in unused if len(unused) < len(fields) for part in ast.walk(value))
            read = filter(None, map(variable_read_by, parts))
            self.unused_variables.update(name for name in read if self._counts[name] == 1)
        self.environment -= self.unused_variables

    def _add_root(self, function: FunctionType) -> None:
        code = function.__code__
        source = source_of(code.co_filename)
        if source and (found := source.function(code)):
            self.parameters |= found[1]
            module = _Module(source, function.__globals__, function.__globals__.get("__package__") or "")
            self._add(found[0], module, frozenset(code.co_freevars))
        else:
            self._prefix = f"{sys.implementation.cache_tag}:"
            self._add_compiled(code, function.__globals__)

    def _add_compiled(self, code: CodeType, namespace: dict[str, Any]) -> None:
        steps = []
        for step in dis.get_instructions(code):
            value = step.argval
            if isinstance(value, CodeType):
                self._add_compiled(value, namespace)
            elif step.opname not in ("NOP", "EXTENDED_ARG"):
                shown = sorted(map(repr, value)) if isinstance(value, frozenset) else value
                steps.append((step.opname, None if step.jump_target is not None else shown))
                if isinstance(value, str):
                    (self.changed if step.opname in ("STORE_ATTR", "STORE_DEREF") else self.named).add(value)
                    self._note_variable(namespace.get(value))
        self._texts.add(repr(steps))

    def _add_class(self, cls: type) -> None:
        # Another trial may add to the class meanwhile, as watching an attribute and the first `pickle` do.
        for name, member in vars(cls).copy().items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
                function = vars(function)["__wrapped__"]
            if not (isinstance(function, FunctionType) and is_users(function.__code__.co_filename)):
                continue
            source = source_of(function.__code__.co_filename)
            if source and (found := source.function(function.__code__)) and isinstance(found[0], ast.stmt):
                namespace = function.__globals__
                self._members.append((name, found[0], _Module(source, namespace, namespace.get("__package__") or "")))

    def _add_mentioned(self) -> bool:
        before = len(self._seen)
        for name, node, module in list(self._members):
            if name in self.named:
                self._add(node, module)
        for name, done in list(self._imported.items()):
            for attribute in self.named - done:
                done.add(attribute)
                self._look_up_in(name, attribute, is_type=False)
        return len(self._seen) > before or any(self.named - done for done in self._imported.values())

    def _add(self, node: ast.AST, module: _Module, outer: frozenset[str] = frozenset(), is_type: bool = False) -> None:
        """With `is_type`, it is only named in an annotation, so nothing counts but the methods that are mentioned."""
        if (id(node), is_type) in self._seen:
            return
        self._seen.add((id(node), is_type))
        self._kept.append(node)
        self.given_keys |= module.source.given_keys
        was_logging, self._is_logging = self._is_logging, False
        if isinstance(node, ast.ClassDef):
            self._add_members(node, module, is_type)
        elif is_type or _defines_tasks(node):
            pass
        elif isinstance(node, FUNCTIONS):
            self._add_function(node, module, outer)
        else:
            self._texts.add(meaning(node))
            self._records += filter(None, [getattr(node, "value", None)])
            self._scan(node, module, outer, notes_changes=False)
        self._is_logging = was_logging

    def _add_function(self, node: Function, module: _Module, outer: frozenset[str]) -> None:
        self._texts.add(meaning([node.args, node.body]))
        parts = list(ast.walk(node))
        own = {each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        shared = own & {name for each in parts if isinstance(each, ast.Global) for name in each.names}
        self.changed |= shared
        self.changed_within.update(_holders_changed_in(parts))
        results = [getattr(node, "returns", node.body), *(each for each in parts if isinstance(each, ast.Return))]
        self._returned.update(
            last_name(part) for each in results if isinstance(each, ast.AST) for part in ast.walk(each)
        )
        own -= shared
        local, name = outer | own | parameters_of(node), getattr(node, "name", "")
        for part in (node.args, *(node.body if isinstance(node.body, list) else [node.body])):
            self._scan(part, module, local, notes_changes=name not in CONSTRUCTORS or name in self.named)
        # A decorator's arguments are options, such as those of `tool`, which may change without a new recording.
        for decorator in getattr(node, "decorator_list", ()):
            if isinstance(called := getattr(decorator, "func", decorator), ast.Name):
                self._look_up(called.id, module, is_type=False)

    def _add_members(self, cls: ast.ClassDef, module: _Module, is_type: bool) -> None:
        if not is_type:
            self._classes[cls.name] = cls
        for base in cls.bases:
            self._scan(base, module, frozenset(), notes_changes=False, is_type=is_type)
        for member in cls.body:
            name = getattr(member, "name", "")
            if name in CONSTRUCTORS and isinstance(member, ast.FunctionDef) and not is_type:
                self._members.append((name, member, module))
                # An attribute that no tool mentions, such as an agent's prompt, is no part of the tool.
                rest = copy(member)
                rest.body = [each for each in member.body if not _attribute_set_by(each)]
                self._members += [(set_, each, module) for each in member.body if (set_ := _attribute_set_by(each))]
                self._add(rest, module)
            elif name and (is_type or not name.endswith("__")):
                self._members.append((name, member, module))
            elif isinstance(member, ast.Assign) and isinstance(member.targets[0], ast.Name):
                self._members.append((member.targets[0].id, member, module))
            elif isinstance(member, ast.AnnAssign):
                self._scan(member.annotation, module, frozenset(), notes_changes=False, is_type=True)
                self._members.append((getattr(member.target, "id", ""), member, module))
            elif name:
                self._add(member, module)

    def _scan(
        self, node: ast.AST, module: _Module, local: frozenset[str], *, notes_changes: bool, is_type: bool = False
    ) -> None:
        if notes_changes:
            self.changed.update(changed_by(node))
        if not is_type and not isinstance(getattr(node, "ctx", None), ast.Store):
            mentioned = str(node.value) if isinstance(node, ast.Constant) else last_name(node)
            self._mentions[self._is_logging].add(mentioned)
            self._counts[mentioned] += not isinstance(node, ast.Subscript)  # Its key is counted as a constant.
        was_logging = self._is_logging
        if not (was_logging or is_type) and (read := variable_read_by(node)):
            self.environment.add(read)
        elif not was_logging and (pattern := variable_pattern_in(node)):
            self.variable_patterns.add(pattern)
        match node:
            case ast.keyword(arg="headers" | "params" | "cookies", value=sent):
                self.sent.add(last_name(sent))
            case ast.Expr() if is_logging(node):
                self._is_logging = True
            case ast.Name(id=name) if name not in local:
                self._look_up(name, module, is_type)
            case ast.Attribute(attr=name, ctx=ast.Load()) | ast.Constant(value=str(name)) if not is_type:
                self.named.add(name)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    self._import(node, alias, module, is_type)
            case ast.Expr(value=ast.Constant()):
                return
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    is_hint = is_type or field == "annotation"
                    self._scan(child, module, local, notes_changes=notes_changes, is_type=is_hint)
        self._is_logging = was_logging

    def _look_up(self, name: str, module: _Module, is_type: bool) -> None:
        self._note_variable(module.namespace.get(name))
        self.globals.append((module.namespace, name))
        definitions = module.source.definitions
        for statement in definitions.get(name) or definitions.get("*") or []:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                self._add(statement, module, is_type=is_type)
                continue
            for alias in statement.names:
                is_meant = (alias.asname or alias.name.partition(".")[0]) in (name, "*")
                if is_meant and (mark := (hash((id(alias), name)), is_type)) not in self._seen:
                    self._seen.add(mark)
                    self._import(statement, ast.alias(name) if alias.name == "*" else alias, module, is_type)

    def _import(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, module: _Module, is_type: bool) -> None:
        name = alias.name
        if isinstance(node, ast.ImportFrom):
            try:
                origin = resolve_name("." * node.level + (node.module or ""), module.package)
            except ImportError:
                return
            self._look_up_in(origin, name, is_type)
            name = f"{origin}.{name}"
        if not is_type and is_users(module_file(name)):
            self._imported.setdefault(name, set())

    def _look_up_in(self, name: str, attribute: str, is_type: bool) -> None:
        if name not in self._modules:
            file = module_file(name)
            source = source_of(file) if is_users(file) else None
            package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            self._modules[name] = _Module(source, namespace, package) if source else None
        if module := self._modules[name]:
            self._look_up(attribute, module, is_type)

    def _note_variable(self, value: object) -> None:
        if isinstance(value, ContextVar):
            self.variables[value.name] = value
        elif isinstance(value, FunctionType) and (reader := (value.__module__, value.__name__)) in _CONFIG_READERS:
            self.variables["config"] = sys.modules["langchain_core.runnables.config"].var_child_runnable_config
            self.named.update(_CONFIG_READERS[reader])


def is_logging(statement: ast.AST) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=called, keywords=keywords)) if last_name(called) in _LOG_CALLS:
            return all(each.arg != "file" for each in keywords)
    return False


def _defines_tasks(node: ast.AST) -> bool:
    """Such a statement holds prompts and graders. What is read of a task is watched while recording."""
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return not isinstance(node, FUNCTIONS) and any(last_name(each) in ("Task", "Suite") for each in calls)


def _attribute_set_by(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[ast.Attribute(attr=name)]) | ast.AnnAssign(target=ast.Attribute(attr=name)):
            return name
    return ""


def _holders_changed_in(parts: list[ast.AST]) -> Iterator[str]:
    """`orders`, for `self.orders[id]["status"] = ...`, also if the row is first put in a variable."""
    assigned = {last_name(each.targets[0]): each.value for each in parts if isinstance(each, ast.Assign)}
    assigned |= {last_name(each.target): each.iter for each in parts if isinstance(each, ast.For)}
    for part in filter(changed_by, parts):
        owner = getattr(getattr(part, "func", part), "value", None)
        if isinstance(owner, ast.Name) and isinstance(owner := assigned.get(owner.id), ast.Attribute):
            yield owner.attr
        while isinstance(owner, ast.Subscript | ast.Call):
            # A call is of a method such as `get` or `values`.
            owner = owner.value if isinstance(owner, ast.Subscript) else getattr(owner.func, "value", None)
            if isinstance(owner, ast.Attribute):
                yield owner.attr


def changed_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Nonlocal(names=names):
            return names
        case ast.Attribute(attr=name, ctx=ast.Store() | ast.Del()):
            return [name]
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            return [last_name(node) or last_name(node.value)]
        case ast.Call(func=ast.Attribute(attr=method, value=owner)) if method in MUTATORS:
            return [last_name(owner)]
    return []
