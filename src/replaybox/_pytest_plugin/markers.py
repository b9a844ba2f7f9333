"""Tell replaybox's markers from a project's own of the same names, and name a test's cassette."""

import hashlib
import re
from pathlib import Path

import pytest

_UNSAFE_IN_FILE_NAMES = re.compile(r"[^A-Za-z0-9_.,=+@\[\] -]")
_LONGEST_NAME = 150
_READS_A_MARKER = re.compile(
    r"""(?:get_closest_marker|iter_markers)\((?:name=)?["'](\w+)["']|["'](\w+)["'] (?:not )?in \w+\.keywords"""
)
_READ_BY_PROJECT = pytest.StashKey[set[str]]()


def is_declared_by_others(config: pytest.Config, name: str) -> bool:
    """Whether the project or another plugin gives the marker a meaning. A line that names replaybox means ours."""
    lines = [line for line in config.getini("markers") if "replaybox" not in line]
    return any(line.partition(":")[0].partition("(")[0].strip() == name for line in lines)


def is_read_by_project(item: pytest.Item, name: str) -> bool:
    """Whether a conftest.py acts on a marker that nobody declares, and nothing around the test tells of replaybox."""
    module = item.getparent(pytest.Module) or item
    if _READ_BY_PROJECT not in module.stash:
        from replaybox._files import project_root

        root = project_root(item.config.rootpath)
        files = [item.path, *(folder / "conftest.py" for folder in item.path.parents if folder.is_relative_to(root))]
        text = "".join(file.read_text(encoding="utf-8", errors="replace") for file in files if file.is_file())
        is_ours = "replaybox" in text or any(root.glob("cassettes/*/*.jsonl"))
        module.stash[_READ_BY_PROJECT] = set() if is_ours else set(map("".join, _READS_A_MARKER.findall(text)))
    return name in module.stash[_READ_BY_PROJECT]


def is_cassette_path(argument: object, root: Path) -> bool:
    """A plain word, as in `sandbox("eu")`, more likely belongs to another marker of that name."""
    if not isinstance(argument, str | Path):
        return False
    return Path(argument).stem != str(argument) or (root / argument).is_file()


def own_markers(item: pytest.Item, name: str) -> list[pytest.Mark]:
    """The nearest comes first."""
    markers = list(item.iter_markers(name))
    if not markers or not (is_declared_by_others(item.config, name) or is_read_by_project(item, name)):
        return markers
    # A project may have declared our marker itself. Its tests must not lose their sandbox and call real tools.
    if name == "sandbox":
        return [each for each in markers if _holds_options(each) or (_is_bare(each) and _has_cassette(item))]
    is_sandboxed = "sandbox" in getattr(item, "fixturenames", ()) or own_markers(item, "sandbox") or _has_cassette(item)
    return markers if is_sandboxed else []


def default_path(item: pytest.Item) -> str:
    name = ".".join([*(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.name])
    safe = _UNSAFE_IN_FILE_NAMES.sub("_", name)[:_LONGEST_NAME]
    if safe != name:
        safe += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return f"cassettes/{item.path.stem}/{safe}.jsonl"


def _has_cassette(item: pytest.Item) -> bool:
    from replaybox._files import project_root

    return (project_root(item.config.rootpath) / default_path(item)).exists()


def _holds_options(marker: pytest.Mark) -> bool:
    """Whether it has arguments, and `Sandbox` takes them all."""
    if _is_bare(marker):
        return False
    from inspect import signature

    from replaybox._data.settings import SharedOptions
    from replaybox._running.sandbox import Sandbox

    known = {*signature(Sandbox).parameters, *SharedOptions.__annotations__}
    return all(str(path).endswith(".jsonl") for path in marker.args) and marker.kwargs.keys() <= known


def _is_bare(marker: pytest.Mark) -> bool:
    return not (marker.args or marker.kwargs)
