"""Write the suite.py of a folder that has none."""

import os
from pathlib import Path

from replaybox._running.suite import Suite

NAME = "imported"
_BARE = f'''\
"""Tasks made from traces. Put your agent here, and import its tools at the top.

Then run the same `sandbox import` again: it reads the tools' options, and drafts the unedited graders from the writes
alone. Until then every call counts as a write.
"""

from pathlib import Path

from replaybox import Suite, load_tasks

HERE = Path(__file__).parent


def agent(trial):
    """Hand your model `trial.prompt` and your tools, each under `@tool` or `wrap`. Return its answer."""
    raise NotImplementedError("put your agent in suite.py")


suite = Suite("{NAME}", agent, load_tasks(HERE / "tasks.yaml"), cassettes=HERE / "cassettes")
'''
_BORROWING = '''\
"""Tasks made from traces, with the agent and the options of another suite."""

from pathlib import Path

from replaybox import load_suite, load_tasks

HERE = Path(__file__).parent

original = load_suite({source})
suite = original.with_tasks("{name}", load_tasks(HERE / "tasks.yaml"), cassettes=HERE / "cassettes")
'''


def starter_text(folder: Path, model: Suite | None) -> str:
    if model is None:
        return _BARE
    file, dot_py, attribute = model.source.rpartition(".py")
    if not (dot_py and Path(file).is_absolute()):
        return _BORROWING.format(source=repr(model.source), name=NAME)
    relative = Path(os.path.relpath(file + dot_py, folder.resolve())).as_posix()
    return _BORROWING.format(source=f"HERE / {relative + attribute!r}", name=NAME)
