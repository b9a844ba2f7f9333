"""Import wrapt for its import hooks, and leave its other parts until they are used. One of them imports asyncio."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType

_PARTS = ("caching", "decorators", "doc", "patches", "proxies", "signature", "synchronization", "weakrefs")


def _import_wrapt() -> ModuleType:
    if "wrapt" in sys.modules or not ((spec := find_spec("wrapt")) and spec.loader):
        return import_module("wrapt")
    module = module_from_spec(spec)
    vars(module)["__lazy_modules__"] = {f"wrapt.{part}" for part in _PARTS}
    if sys.modules.setdefault("wrapt", module) is not module:
        return import_module("wrapt")
    spec.loader.exec_module(module)
    return module


wrapt = _import_wrapt()
