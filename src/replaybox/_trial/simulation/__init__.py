"""Simulators: the states that they work on, running one, checking them, and a trial's simulated state."""
