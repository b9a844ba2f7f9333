"""Run trials in other processes, on this machine (`local`) or on a Dask cluster (`cluster`).

Both drive a `handle.Worker`, whose process runs `worker_process`.
"""
