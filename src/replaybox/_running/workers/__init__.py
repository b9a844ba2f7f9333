"""Run trials in other processes, on this machine or on a Dask cluster. Each process runs `worker_process`."""
