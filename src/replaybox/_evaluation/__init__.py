"""Suites, the runner, statistics, the gate and stored runs."""
