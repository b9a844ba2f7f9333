"""Find the function that a task file names by import path."""

import importlib
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from replaybox._task_files.nodes import Problem
from replaybox._validation import suggestion


def import_function(path: str, folder: Path, line: int) -> Any:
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
