"""Import wrapt and time-machine without the slow imports that patching and freezing do not need.

A part of wrapt imports asyncio. time-machine imports pytest to define its plugin and dateutil to parse free-form dates,
which together take longer than a small run. Each feature comes back by itself if somebody goes on to use it.
"""

import builtins
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

_WRAPT_PARTS = ("caching", "decorators", "doc", "patches", "proxies", "signature", "synchronization", "weakrefs")
_DEFERRED = ("pytest", "dateutil.parser")
_PLUGIN = ("pytest_configure", "pytest_collection_modifyitems", "time_machine_fixture")


def _import_wrapt() -> ModuleType:
    if "wrapt" in sys.modules or not ((spec := find_spec("wrapt")) and spec.loader):
        return import_module("wrapt")
    module = module_from_spec(spec)
    vars(module)["__lazy_modules__"] = {f"wrapt.{part}" for part in _WRAPT_PARTS}
    if sys.modules.setdefault("wrapt", module) is not module:
        return import_module("wrapt")
    spec.loader.exec_module(module)
    return module


wrapt = _import_wrapt()


def import_time_machine() -> Any:
    """The `time_machine` module, as every later `import time_machine` will find it."""
    if "time_machine" in sys.modules or "pytest" in sys.modules:
        return import_module("time_machine")
    # Hiding the two in `sys.modules` instead would also hide them from other threads.
    module = _execute({**vars(builtins), "__import__": _import_unless_deferred})
    module.HAVE_DATEUTIL = True
    module.parse_datetime = lambda text: import_module("dateutil.parser").parse(text)
    module.__doc__ = "PYTEST_DONT_REWRITE"  # Else pytest warns that its plugin was imported too early.
    wrapt.register_post_import_hook(lambda _: _add_plugin(module), "pytest")
    module = sys.modules.setdefault("time_machine", module)
    wrapt.notify_module_loaded(module)  # The registry of patches waits for an ordinary import.
    return module


def _import_unless_deferred(name: str, *args: Any, **kwargs: Any) -> Any:
    if name in _DEFERRED:
        raise ImportError(name)
    return builtins.__import__(name, *args, **kwargs)


def _execute(builtin_names: dict[str, Any]) -> Any:
    spec = find_spec("time_machine")
    assert spec and spec.loader
    module = module_from_spec(spec)
    vars(module)["__builtins__"] = builtin_names
    spec.loader.exec_module(module)
    return module


def _add_plugin(module: Any) -> None:
    # Reloading would empty the stack of travellers under a running trial, so borrow from a second copy.
    complete = _execute(vars(builtins))
    complete.TimeMachineFixture = module.TimeMachineFixture
    for name in _PLUGIN:
        setattr(module, name, getattr(complete, name))
