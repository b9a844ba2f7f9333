"""Keep the one registry of patches to other libraries, and apply them only while something needs them.

A module `register`s a function that lists its `Patch`es for one library. They are applied while a `Hold` exists, and
undone when the last one is gone. A wrapper must do nothing outside a sandbox, because somebody may have kept a
reference to it. It must also be harmless when it runs twice, because another library may have wrapped it in between.

A release that lacks what is to be patched gets no patch at all. A trial that uses it is refused, with the tested range.
"""

import gc
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial, wraps
from types import FunctionType, MethodDescriptorType
from typing import Any
lazy import ctypes
lazy from pkgutil import resolve_name

from replaybox._isolation import hook_errors
from replaybox._isolation.versions import range_of
lazy from replaybox._isolation.quick_imports import wrapt

_IMMUTABLE_TYPE = 1 << 8
_INHERITED: Any = object()
_KNOWN_MEMBERS = (FunctionType, MethodDescriptorType, classmethod, staticmethod, property, cached_property)


@dataclass(eq=False)
class Patch:
    """One function of a module or class, and what is called in its place as `wrapper(original, *args, **kwargs)`."""

    owner: Any
    name: str
    wrapper: Callable[..., Any]
    stays_because: str = ""
    """Why it cannot be undone. Without a reason it is undone."""
    _swaps: list[tuple[Any, Any]] = field(default_factory=list, init=False, repr=False)
    """Each value that was found there, with its replacement. Another library may put any of them back."""

    def probe(self) -> None:
        """Raise if there is nothing to patch."""
        if self.name not in self.owner.__dict__:
            inspect.getattr_static(self.owner, self.name)

    def apply(self) -> None:
        current = self.owner.__dict__.get(self.name, _INHERITED)
        for found, replacement in self._swaps:
            if current is found:
                return _assign(self.owner, self.name, replacement)
            if current is replacement or _is_wrapped_in(current, replacement):
                return
        original = inspect.getattr_static(self.owner, self.name) if current is _INHERITED else current
        if isinstance(self.owner, type) and not isinstance(original, _KNOWN_MEMBERS):
            original = _as_method(original)
        self._swaps.append((current, _replacement(original, self.wrapper)))
        self.apply()

    def undo(self) -> None:
        """Do nothing if another library has patched over this, since its patch would be lost too."""
        current = self.owner.__dict__.get(self.name)
        for found, replacement in self._swaps:
            if current is replacement:
                _assign(self.owner, self.name, found)


@dataclass
class Library:
    """An entry of the registry: a module of another library, and its patches once it has been imported."""

    module: str
    patches: list[Patch] = field(default_factory=list)


type ListPatches = Callable[[Any], Iterable[Patch]]

registry: dict[tuple[str, ListPatches | str], Library] = {}
_undoable: list[Patch] = []
_on_release: list[Callable[[], None]] = []
_holds = 0
_lock = threading.RLock()  # The garbage collector may release a hold in the middle of anything.


def register(module: str, list_patches: ListPatches | str) -> None:
    """Patch `module` as soon as anybody has imported it. Registering the same function again does nothing.

    `list_patches` is given the module. Name it as "package.module:function" if importing it must wait until then.
    A library outside the standard one also needs its row in `versions`.
    """

    def on_import(imported: Any) -> None:
        library.patches += _probed(module, imported, list_patches)
        with _lock:
            for patch in library.patches:
                if not patch.stays_because:
                    _undoable.append(patch)
                if patch.stays_because or _holds:
                    patch.apply()

    library = Library(module)
    if registry.setdefault((module, list_patches), library) is library:
        wrapt.register_post_import_hook(on_import, module)


def _probed(module: str, imported: Any, list_patches: ListPatches | str) -> list[Patch]:
    try:
        found = list((resolve_name(list_patches) if isinstance(list_patches, str) else list_patches)(imported))
        for patch in found:
            patch.probe()
    except hook_errors.MISFITS as error:
        if (tested := range_of(module)) is None:
            raise
        refuse = partial(hook_errors.refuse, tested, error.with_traceback(None))
        return [Patch(owner, name, refuse) for owner, name in _entry_points(imported, module.partition(".")[0])]
    return found


def _entry_points(module: Any, package: str) -> Iterator[tuple[Any, str]]:
    """The public functions of a module, and the public methods of its classes."""

    def is_own(member: Any, kind: type) -> bool:
        return issubclass(type(member), kind) and str(member.__module__).partition(".")[0] == package

    for owner in {module, *(member for member in vars(module).values() if is_own(member, type))}:
        for name in dir(owner):
            if name[0] != "_" and is_own(inspect.getattr_static(owner, name, None), FunctionType):
                yield owner, name


class Hold:
    """Keeps the patches applied while anything refers to it. What is started inside its `with` block does."""

    def __init__(self) -> None:
        global _holds
        with _lock:
            _holds += 1
            self._is_first = _holds == 1
            if self._is_first:
                _apply_all()

    def __enter__(self) -> None:
        if not self._is_first:
            _apply_all()  # Another library may have displaced some since the first hold began.
        self._outer = hold.get()
        hold.set(self)

    def __exit__(self, *exc_info: object) -> None:
        if hold.get() is self:  # A pytest fixture may leave in another context.
            hold.set(self._outer)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        global _holds
        if is_finalizing():  # This module's names may be gone by then.
            return
        with _lock:
            _holds -= 1
            if not _holds:
                for patch in reversed(_undoable):
                    patch.undo()
                while _on_release:
                    _on_release.pop()()


hold: ContextVar[Hold | None] = ContextVar("replaybox_hold", default=None)
"""Tasks, threads and pool jobs inherit it, so one that outlives its sandbox stays guarded until it ends."""


def keep_while_held(start: Callable[[], None], stop: Callable[[], None]) -> None:
    """Start something once, and stop it when the patches are undone. Nothing happens if they are not applied."""
    with _lock:
        if _holds and stop not in _on_release:
            _on_release.append(stop)
            start()


def _apply_all() -> None:
    with _lock:
        for patch in _undoable:
            patch.apply()


def _is_wrapped_in(outer: Any, inner: Any) -> bool:
    return inspect.unwrap(outer, stop=lambda each: each is inner) is inner


def _as_method(member: Any) -> Callable[..., Any]:
    """Call a mock, or another library's descriptor, as Python would call it through an instance."""

    @wraps(member, updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = member.__get__(self, type(self)) if hasattr(type(member), "__get__") else member
        return bound(*args, **kwargs)

    return method


def _replacement(original: Any, wrapper: Callable[..., Any]) -> Any:
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_replacement(original.__func__, wrapper))
    if isinstance(original, property | cached_property):
        return property(_replacement(original.__get__, wrapper), getattr(original, "fset", None))

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except hook_errors.MISFITS as error:
            hook_errors.stop_if_ours(error)
            raise

    async def patched_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await wrapper(original, *args, **kwargs)
        except hook_errors.MISFITS as error:
            hook_errors.stop_if_ours(error)
            raise

    if inspect.iscoroutinefunction(wrapper):
        return wraps(original)(patched_async)
    return inspect.markcoroutinefunction(patched) if inspect.iscoroutinefunction(original) else patched


def _assign(owner: Any, name: str, value: Any) -> None:
    """Set or delete an attribute, also of a class written in C, whose existing objects have no other way in."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        attributes = gc.get_referents(vars(owner))[0]
        if value is _INHERITED:
            del attributes[name]
        else:
            attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()  # The thread that held it may not exist in a forked child.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
