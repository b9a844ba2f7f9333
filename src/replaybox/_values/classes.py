"""Name a class, and find it again among those that are already loaded. Nothing here imports a module."""

import sys
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from replaybox._errors import SandboxError, how_to

# The attribute that marks a class made here in the likeness of another.
STANDS_IN = "_stands_in"


class _Choice(NamedTuple):
    """Which of several classes of one name to use. The choice holds until another of that name is defined."""

    cls: type
    newest: type


_choices: dict[str, _Choice] = {}


class ClassNotLoaded(SandboxError):
    """A cassette names a class that this process does not have."""

    def __init__(self, name: str, kind: str = "class") -> None:
        module, _, qualname = name.partition(":")
        if "<locals>" in qualname:
            fix = "It is defined inside a function: move it to the top level of its module and record again."
        else:
            fix = (
                f"A cassette never imports anything: add `import {module}` at the top of the file that defines the "
                f"tool. If the {kind} was moved or renamed, record again with {how_to.get().record_again}."
            )
        super().__init__(f"The recorded value needs the {kind} {qualname} from {module}, which is not loaded. {fix}")


def name_of(cls: type | sentinel) -> str:
    """The name under "$class". A file has one name, whether it is imported, run as a script or loaded by path."""
    module = str(cls.__module__)
    if "." not in module:
        file = PurePath(_namespace(sys.modules.get(module)).get("__file__") or "")
        if file.suffix == ".py" and file.stem != "__init__":
            module = file.stem
    return f"{module}:{cls.__qualname__ if isinstance(cls, type) else cls.__name__}"


def short_name(name: str) -> str:
    """The name without its packages, which depend on the folder that a file was imported from."""
    module, _, qualname = name.partition(":")
    return f"{module.rpartition('.')[2]}:{qualname}"


def by_name(name: str) -> type | None:
    """The class that the name leads to."""
    module, _, qualname = name.partition(":")
    found = _look_up(sys.modules.get(module), qualname)
    return found if issubclass(type(found), type) else None


def find_sentinel(name: str) -> sentinel:
    """The loaded sentinel of that name, also if its file was loaded under another name."""
    module, _, qualname = name.partition(":")
    for holder in chain([sys.modules.get(module)], sys.modules.copy().values()):
        found = _look_up(holder, qualname)
        if type(found) is sentinel and (name_of(found) == name or _same_file(name_of(found), name)):
            return found
    raise ClassNotLoaded(name, "sentinel")


def remember(name: str, cls: type) -> None:
    """Note the class that a tool really used, which its name may not lead to."""
    if by_name(name) is cls:
        _choices.pop(name, None)
    elif _is_real(cls) and (name not in _choices or _choices[name].cls is not cls or "<locals>" in name):
        _choices[name] = _Choice(cls, _newest_twin(cls))


def find(name: str) -> type:
    """The loaded class of that name, also if it was made in a function or its file was loaded under another name."""
    if choice := _choices.get(name):
        if choice.cls is by_name(f"__main__:{choice.cls.__qualname__}"):
            return choice.cls
        cls = _newest_twin(choice.cls)
        if cls is choice.newest:
            return choice.cls
    elif named := by_name(name):
        return named
    else:
        cls = _search(name)
    remember(name, cls)
    return cls


def allocate(cls: type, *args: object) -> Any:
    """A new instance, made without running any of the class's Python code."""
    makers = (vars(base).get("__new__") for base in cls.__mro__)
    return next(maker for maker in makers if isinstance(maker, BuiltinFunctionType))(cls, *args)


def inherits(cls: type, module: str, name: str) -> bool:
    """Whether the class derives from one in a library that may not be loaded."""
    base = _namespace(sys.modules.get(module)).get(name)
    return base is not None and base in cls.__mro__


def _look_up(holder: object, qualname: str) -> Any:
    """This reads namespaces, since `getattr` can set off a lazy import."""
    for part in qualname.split("."):
        holder = _namespace(holder).get(part)
    return holder


def _namespace(holder: object) -> Any:
    try:
        if issubclass(type(holder), type):
            return type.__getattribute__(holder, "__dict__")
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def _is_real(cls: type) -> bool:
    return STANDS_IN not in vars(cls)


def _newest_twin(cls: type) -> type:
    """A function that defines a class makes a new one on each call, and so does a file that is loaded again."""
    sibling: type
    for sibling in reversed(type.__subclasses__(cls.__base__ or object)):
        if sibling is cls:
            break
        if sibling.__qualname__ == cls.__qualname__ and name_of(sibling) == name_of(cls) and _is_real(sibling):
            return sibling
    return cls


def _search(name: str) -> type:
    qualname = name.partition(":")[2]
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    cls: type
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen[id(cls)] = cls
                pending.append(cls)
    alike = [cls for cls in seen.values() if cls.__qualname__ == qualname and _is_real(cls)]
    found = (
        [cls for cls in alike if name_of(cls) == name]
        or [cls for cls in alike if _same_file(name_of(cls), name)]
        or [cls for cls in alike if _file_of_methods(cls) == short_name(name).partition(":")[0]]
    )
    if not found:
        raise ClassNotLoaded(name)
    return found[-1]


def _file_of_methods(cls: type) -> str | None:
    """The stem of the class's file, if that was run without being entered in `sys.modules`."""
    functions = (item for item in vars(cls).copy().values() if type(item) is FunctionType)
    files = (item.__globals__.get("__file__") for item in functions if item.__module__ == cls.__module__)
    return next((PurePath(file).stem for file in files if file), None) if cls.__module__ not in sys.modules else None


def _same_file(one: str, other: str) -> bool:
    """`tests.shop` may be `shop` imported from further up, but `v1.models` is not `v2.models`."""
    return one.endswith(f".{other}") or other.endswith(f".{one}")
