import gc
import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings
from support.interpreters import replaybox_python
from support.shop import Shop

from replaybox._integrations.unrecorded.hosted_tools import accepted_definitions

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)


@pytest.fixture(autouse=True)
def no_accepted_hosted_tools():
    """`wrap` accepts a hosted tool for the whole process, and so would for later tests."""
    accepted_definitions.clear()


@pytest.fixture
def cassette(tmp_path):
    return tmp_path / "cassette.jsonl"


@pytest.fixture
def shop(project):
    """A small stateful backend. It gets a project of its own, because a project's trials take turns on the backend."""
    return Shop(project.root)


class Project:
    """A folder with a pyproject.toml, as the working folder."""

    def __init__(self, root):
        self.root = root
        (root / "pyproject.toml").touch()

    def write(self, name, *texts):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(map(textwrap.dedent, texts)), encoding="utf-8")
        return path

    def start(self, *arguments, env=None, cold=True, **options):
        arguments = ["-m", "replaybox", *map(str, arguments)]
        command = [sys.executable, *arguments] if cold else replaybox_python(*arguments)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.root, env=os.environ | (env or {}), text=True, **pipes | options)

    def sandbox(self, *arguments, env=None, code=None, input="", cold=False, **options):
        """Run the real command. With `code`, also assert its exit code. With `cold`, it does its own imports."""
        cold = cold or bool(options) or any(name.startswith("PYTHON") for name in env or ())
        with self.start(*arguments, env=env, cold=cold, **options) as process:
            try:
                output = process.communicate(input, timeout=120)
            finally:
                process.kill()
        assert code in (None, process.returncode), "".join(filter(None, output))
        return subprocess.CompletedProcess(process.args, process.returncode, *output)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def no_known_tools(monkeypatch):
    """As in a new process, where no other test has defined a tool."""
    monkeypatch.setattr("replaybox._trial.tool._registry", {})


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every library, and the garbage collector need not keep walking through those."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Give each file to one worker, so that its browser, cluster or database starts once."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)
