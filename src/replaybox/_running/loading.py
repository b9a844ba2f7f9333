"""Load the suite that a command names: a file, a folder holding `suite.py`, or `module:attribute`."""

import importlib
import importlib.util
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType

from replaybox._data.settings import Settings
from replaybox._errors import SandboxError, UserCodeError
from replaybox._files import project_root, shown
from replaybox._running.grading import OUR_CODE, describe_error
from replaybox._running.suite import Suite
from replaybox._runs.folders import local_path
from replaybox._runs.store import Run

_WITH_ATTRIBUTE = re.compile(r"(.+):([A-Za-z_]\w*)")


def load_suite(source: str | os.PathLike[str], name: str | None = None) -> Suite:
    """The suite in a file, a folder or `module:attribute`. `name` picks among several in one module."""
    argument = os.fspath(source)
    parts = None if Path(argument).exists() else _WITH_ATTRIBUTE.fullmatch(argument)
    target, attribute = parts.groups() if parts else (argument, None)
    path = Path(target).resolve()
    path = path / "suite.py" if path.is_dir() else path
    is_module = bool(attribute) and not path.is_file() and all(map(str.isidentifier, target.split(".")))
    if not (is_module or path.is_file()):
        raise SandboxError(
            f"There is no suite at {shown(path)}. Pass a Python file, a folder that holds suite.py, or "
            "module:attribute. `sandbox init` writes one."
        )
    try:
        module = _import_module(target) if is_module else _import_file(path)
        getattr(module, attribute or "suite", None)  # This resolves a suite that comes from a `lazy` import.
    except (Exception, SystemExit) as error:
        raise _explain(target, error) from error
    suite = _pick(module, target, attribute, name)
    suite.source = argument if is_module else f"{path}:{attribute}" if attribute else str(path)
    if module.__file__:
        suite.root = project_root(Path(module.__file__).resolve().parent)
    return suite


def suite_of(run: Run, argument: str | None = None) -> Suite:
    """The suite that a run was made from, as it is today. `argument` says where it is, if it has moved."""
    source = run.info.source
    if not (argument or source):
        raise SandboxError("This run's suite was not defined in a file. Pass one with --suite.")
    is_file = source.endswith(".py") or ".py:" in source
    suite = load_suite(argument or (str(local_path(source)) if is_file else source), run.info.suite)
    if suite.name != run.info.suite:
        raise SandboxError(f"The run is of the suite {run.info.suite!r}, not {suite.name!r}. Pass it with --suite.")
    return suite


def settings_of(run: Run, suite: Suite) -> Settings:
    return suite.settings.model_copy(update={"simulators": run.info.simulators})


def cassettes_of(run: Run, suite: Suite) -> Path:
    return suite.cassette_folder(local_path(run.info.cassettes) if run.info.cassettes else None)


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import it under the name that the user's own code would use, and make its neighbours importable."""
    top, name = path.parent, path.stem
    while (top / "__init__.py").exists() and top.name.isidentifier():
        top, name = top.parent, f"{top.name}.{name}"
    sys.path.insert(0, str(top))
    sys.path += [folder for folder in {str(path.parent), str(project_root(path.parent))} if folder not in sys.path]
    if package := name.rpartition(".")[0]:
        importlib.import_module(package)
    if (loaded := sys.modules.get(name)) and getattr(loaded, "__file__", None) == str(path):
        return loaded
    if loaded or name in sys.stdlib_module_names:
        name = f"{name}_suite"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise SandboxError("a suite is a Python file. Tasks kept as data are read in one with load_tasks(path).")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The source is compiled afresh, because cached bytecode misses an edit of equal length within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _pick(module: ModuleType, target: str, attribute: str | None, name: str | None) -> Suite:
    suites = {key: value for key, value in vars(module).items() if isinstance(value, Suite)}
    named = [key for key, suite in suites.items() if suite.name == name]
    candidates = named or (list(suites) if len(suites) == 1 else ["suite"])
    key = attribute or candidates[0]
    if key in suites:
        return suites[key]
    if not suites:
        raise SandboxError(f"{target} defines no Suite. Add `suite = Suite(name, agent, tasks)` at its top level.")
    choices = ", ".join(f"{target}:{each}" for each in suites)
    raise SandboxError(f"{target} has no Suite named {key!r}. Choose one of: {choices}.")


def _is_users(file: str) -> bool:
    return not (file.startswith((OUR_CODE, "<")) or "site-packages" in file or "importlib" in file)


def _explain(target: str, error: BaseException) -> SandboxError:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_users(each.filename)]
    where = f"{shown(Path(frames[-1].filename))} line {frames[-1].lineno}" if frames else target
    if isinstance(error, SyntaxError) and error.filename:
        where = f"{shown(Path(error.filename))} line {error.lineno}"
    if isinstance(error, SandboxError):
        return SandboxError(f"{where}: {error}")
    kind = UserCodeError if frames or isinstance(error, SyntaxError) else SandboxError
    return kind(f"{where}: the suite does not import: {describe_error(error)}. Fix that, then run it again.")
