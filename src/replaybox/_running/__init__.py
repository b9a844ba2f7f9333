"""Run trials: one in a `Sandbox`, or a suite's in threads, processes or on a cluster."""
