"""Load tasks that are written as data: YAML, JSON, JSON Lines or CSV."""

from replaybox._task_files.loading import load_tasks

__all__ = ["load_tasks"]
