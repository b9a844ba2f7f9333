"""Trials and runs as they are stored."""
