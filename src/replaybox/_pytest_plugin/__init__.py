"""The pytest plugin's options, markers and fixture.

pytest loads this in every project where replaybox is installed, so the rest is imported only for a test that uses it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from replaybox._running.sandbox import Sandbox

TRIALS_PROPERTY = "trials"

_MARKERS = {
    "sandbox": "sandbox(path=None, **options): run the test in a replaybox Sandbox with these options.",
    "trials": "trials(n, k=None, min_pass_k=None): run the test n times, each in a replaybox sandbox; report pass^k.",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("replaybox")
    group.addoption(
        "--sandbox-mode",
        choices=["replay", "record", "record-reads", "live"],
        help="Mode of every `sandbox` fixture. Default: record a missing cassette, else replay; with CI set, replay.",
    )
    group.addoption("--sandbox-fresh", action="store_true", help="Record the selected tests' cassettes from scratch.")


def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKERS.values():
        config.addinivalue_line("markers", line)
    mode = config.getoption("sandbox_mode")
    if config.getoption("sandbox_fresh") and mode not in (None, "record", "record-reads"):
        raise pytest.UsageError(f"--sandbox-fresh records, so it cannot go with --sandbox-mode={mode}. Drop one.")


@pytest.fixture
def sandbox(request: pytest.FixtureRequest) -> Iterator[Sandbox]:
    """An open Sandbox on cassettes/<test module>/<test name>.jsonl. The `sandbox` marker passes it options."""
    __tracebackhide__ = True
    from replaybox._pytest_plugin.opening import open_sandbox

    yield from open_sandbox(request.node)


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and "sandbox" in item.fixturenames:
        _load_hooks(item.config)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if not any(map(item.get_closest_marker, _MARKERS)):
            continue
        # A `lazy` import would not do: pytest reads every attribute of a plugin.
        from replaybox._pytest_plugin.markers import own_markers

        marked = any(own_markers(item, name) for name in _MARKERS)
        if marked and isinstance(item, pytest.Function) and "sandbox" not in item.fixturenames:
            # Last, so that the test's other fixtures are set up outside the sandbox.
            item.fixturenames = [*item.fixturenames, "sandbox"]
            _load_hooks(item.config)


def _load_hooks(config: pytest.Config) -> None:
    config.pluginmanager.import_plugin("replaybox._pytest_plugin.running")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    # Reports' properties, unlike anything kept here, also arrive from xdist's workers.
    lines = sorted(
        f"{report.nodeid}  {value}"
        for reports in terminalreporter.stats.values()
        for report in reports
        if isinstance(report, pytest.TestReport) and report.when == "call"
        for name, value in report.user_properties
        if name == TRIALS_PROPERTY
    )
    if lines:
        terminalreporter.section("trials")
        terminalreporter.line("\n".join(lines))
