"""Name a class, and find it again among those that are already loaded. Nothing here imports a module."""

import sys
from pathlib import PurePath
from typing import Any
from weakref import WeakValueDictionary

from replaybox._errors import SandboxError

# For classes that their name does not lead to: the one to use, and the newest of that name when it was chosen.
_chosen: WeakValueDictionary[str, type] = WeakValueDictionary()
_newest: WeakValueDictionary[str, type] = WeakValueDictionary()


class ClassNotLoaded(SandboxError):
    """A cassette names a class that this process does not have."""

    def __init__(self, name: str) -> None:
        module, _, qualname = name.partition(":")
        if "<locals>" in qualname:
            fix = "It is defined inside a function: move it to the top level of its module and record again."
        else:
            fix = (
                f"A cassette never imports anything: add `import {module}` at the top of the file that defines the "
                "tool. If the class was moved or renamed, record again with --fresh."
            )
        super().__init__(f"The recorded value needs the class {qualname} from {module}, which is not loaded. {fix}")


def name_of(cls: type) -> str:
    """The name under "$class". A file has one name, whether it is imported, run as a script or loaded by path."""
    module = str(cls.__module__)
    if "." not in module:
        file = PurePath(_namespace(sys.modules.get(module)).get("__file__") or "")
        if file.suffix == ".py" and file.stem != "__init__":
            module = file.stem
    return f"{module}:{cls.__qualname__}"


def short_name(name: str) -> str:
    """The name without its packages, which depend on the folder that a file was imported from."""
    module, _, qualname = name.partition(":")
    return f"{module.rpartition('.')[2]}:{qualname}"


def by_name(name: str) -> type | None:
    """The class that the name leads to. Reads namespaces, since `getattr` can set off a lazy import."""
    module, _, qualname = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = _namespace(found).get(part)
    return found if issubclass(type(found), type) else None


def remember(name: str, cls: type) -> None:
    """Prefer this class to others of its name, until another is defined."""
    if _chosen.get(name) is not cls:
        _chosen[name] = cls
        _newest[name] = _latest_twin(cls)


def find(name: str) -> type:
    """The loaded class of that name, also if it was made in a function or its file was loaded under another name."""
    if cls := by_name(name):
        return cls
    if cls := _chosen.get(name):
        latest = _latest_twin(cls)
        if latest is _newest.get(name) or latest is cls:
            return cls
        cls = latest
    else:
        cls = _search(name)
    remember(name, cls)
    return cls


def allocate(cls: type, *args: object) -> Any:
    """A new instance, made without running any of the class's Python code."""
    makers = (vars(base).get("__new__") for base in cls.__mro__)
    return next(maker for maker in makers if type(maker) is type(len))(cls, *args)  # type: ignore[misc]


def inherits(cls: type, module: str, name: str) -> bool:
    """Whether the class derives from one in a library that may not be loaded."""
    base = _namespace(sys.modules.get(module)).get(name)
    return base is not None and base in cls.__mro__


def _namespace(holder: object) -> Any:
    try:
        if issubclass(type(holder), type):
            return type.__getattribute__(holder, "__dict__")
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def _latest_twin(cls: type) -> type:
    """A function that defines a class makes a new one on each call."""
    qualname, module = cls.__qualname__, cls.__module__
    siblings: list[type] = type.__subclasses__(cls.__base__ or object)
    return next((c for c in reversed(siblings) if c.__qualname__ == qualname and c.__module__ == module), cls)


def _search(name: str) -> type:
    qualname = name.partition(":")[2]
    seen: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen[id(cls)] = cls
                pending.append(cls)
    alike = [cls for cls in seen.values() if cls.__qualname__ == qualname and "_stands_in" not in vars(cls)]
    found = [cls for cls in alike if name_of(cls) == name] or [cls for cls in alike if _same_file(name_of(cls), name)]
    if not found:
        raise ClassNotLoaded(name)
    return found[-1]


def _same_file(one: str, other: str) -> bool:
    """`tests.shop` may be `shop` imported from further up, but `v1.models` is not `v2.models`."""
    return one.endswith(f".{other}") or other.endswith(f".{one}")
