"""One self-contained HTML page for a run.

The template draws the scores and the grid. Each task's trials sit beside it as JSON, which the script reads only when
that task is opened, so that a large run opens quickly.
"""
