"""The warm interpreters that the tests share. conftest.py starts them, before any test changes the environment."""

from support.warm_python import WarmPython

_SANDBOX = ("replaybox._running.sandbox", "replaybox._running.suite", "replaybox.graders", "argparse", "unittest")
_COMMAND = ("replaybox._cli.evaluation", "replaybox._running.evaluation", "replaybox._reports.terminal")

# There are two, so that a command does not iterate over sets in the order of the one before it.
replaybox_python = WarmPython(*_SANDBOX, *_COMMAND, count=2).command
pytest_python = WarmPython("pytest", "asyncio", "pdb", *_SANDBOX).command
mcp_python = WarmPython("mcp", "mcp.server.mcpserver", "uvicorn").command

PYTEST = ("-m", "pytest", "-Wignore::pytest.PytestAssertRewriteWarning")
"""pytest would warn that it cannot rewrite the asserts of replaybox, which is imported already."""
