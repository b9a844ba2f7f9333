"""Tell replaybox's markers from a project's own of the same names."""

import pytest

HELP = {
    "sandbox": "sandbox(path=None, **options): run the test in a replaybox Sandbox with these options.",
    "trials": "trials(n, k=None, min_pass_k=None): run the test n times, each in a replaybox sandbox; report pass^k.",
}


def is_declared_by_others(config: pytest.Config, name: str) -> bool:
    """Whether the project or another plugin gives the marker a meaning. A line that names replaybox means ours."""
    lines = [line for line in config.getini("markers") if "replaybox" not in line]
    return any(line.partition(":")[0].partition("(")[0].strip() == name for line in lines)


def own_markers(item: pytest.Item, name: str) -> list[pytest.Mark]:
    """The nearest comes first."""
    markers = list(item.iter_markers(name))
    if not markers or not is_declared_by_others(item.config, name):
        return markers
    from replaybox._pytest_plugin.opening import has_cassette, holds_options

    # A project may have declared our marker itself. Its tests must not lose their sandbox and call real tools.
    if name == "sandbox":
        return [each for each in markers if holds_options(each) or (_is_bare(each) and has_cassette(item))]
    is_sandboxed = "sandbox" in getattr(item, "fixturenames", ()) or own_markers(item, "sandbox") or has_cassette(item)
    return markers if is_sandboxed else []


def _is_bare(marker: pytest.Mark) -> bool:
    return not (marker.args or marker.kwargs)
