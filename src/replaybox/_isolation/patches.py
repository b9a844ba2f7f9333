"""Keep the one registry of patches to other libraries, and apply them only while something needs them.

A module `register`s a function that lists its `Patch`es for one library. They are applied while a `Hold` exists, and
undone when the last one ends. A wrapper must do nothing outside a sandbox, because somebody may have kept a reference
to it. It must also be harmless when it runs twice, because another library may have wrapped it in the meantime.
"""

import gc
import inspect
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import wraps
from pkgutil import resolve_name
from typing import Any, Self

lazy import wrapt

_IMMUTABLE_TYPE = 1 << 8
_INHERITED: Any = object()


@dataclass(eq=False)
class Patch:
    """One function of a module or class, and what is called in its place as `wrapper(original, *args, **kwargs)`."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]
    stays_because: str = ""
    """Why it cannot be undone. Without a reason it is undone."""
    _found: Any = field(default=None, init=False, repr=False)
    _replacement: Any = field(default=None, init=False, repr=False)

    @property
    def is_applied(self) -> bool:
        return vars(self.owner).get(self.name, _INHERITED) is self._replacement

    def apply(self) -> None:
        if self.is_applied:
            return
        found = vars(self.owner).get(self.name, _INHERITED)
        if found is not self._found or found is _INHERITED:
            original = inspect.getattr_static(self.owner, self.name) if found is _INHERITED else found
            self._found, self._replacement = found, _wrapped(original, self.wrapper)
        _assign(self.owner, self.name, self._replacement)

    def undo(self) -> None:
        # If another library has patched over ours, putting back what we found would remove its patch too.
        if self.is_applied:
            _assign(self.owner, self.name, self._found)


@dataclass
class Library:
    """An entry of the registry: a module of another library, and its patches once it has been imported."""

    module: str
    versions: str
    """The releases whose internals the patches were written for."""
    patches: list[Patch] = field(default_factory=list)


type ListPatches = Callable[[Any], Iterable[Patch]]

registry: dict[tuple[str, ListPatches | str], Library] = {}
_undoable: list[Patch] = []
_holds: set[int] = set()
_lock = threading.RLock()
_applied = False


def register(module: str, versions: str, list_patches: ListPatches | str) -> None:
    """Patch `module` as soon as anybody has imported it. Registering the same function again does nothing.

    `list_patches` is given the module. Name it as "package.module:function" if importing it must wait until then.
    """

    def on_import(imported: Any) -> None:
        found = list((resolve_name(list_patches) if isinstance(list_patches, str) else list_patches)(imported))
        with _lock:
            library.patches += found
            for patch in found:
                if not patch.stays_because:
                    _undoable.append(patch)
                if patch.stays_because or _applied:
                    patch.apply()

    library = Library(module, versions)
    if registry.setdefault((module, list_patches), library) is library:
        wrapt.register_post_import_hook(on_import, module)


class Hold:
    """Keeps the patches applied until its `with` block ends, or until nothing refers to it."""

    def __init__(self) -> None:
        global _applied
        with _lock:
            _holds.add(id(self))
            if not _applied:
                _applied = True
                for patch in _undoable:
                    patch.apply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        global _applied
        with _lock:
            _holds.discard(id(self))
            if _applied and not _holds:
                _applied = False
                for patch in reversed(_undoable):
                    patch.undo()

    def __del__(self) -> None:
        if _holds:  # While the interpreter shuts down, this module's names may be gone.
            self.__exit__()


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_wrapped(original.__func__, wrapper))

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return inspect.markcoroutinefunction(patched) if inspect.iscoroutinefunction(original) else patched


def _assign(owner: Any, name: str, value: Any) -> None:
    """Set or delete an attribute, also of a class written in C, whose existing objects have no other way in."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        import ctypes

        attributes = gc.get_referents(vars(owner))[0]
        previous = attributes.pop(name) if value is _INHERITED else attributes.get(name)
        if value is not _INHERITED:
            attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
        del previous  # The interpreter's method cache pointed at it until the line above.
    elif value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it may not exist in a forked child.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
