"""Stop a replaying trial at work that no cassette can answer for: a child process, a SQLite write, a hosted tool.

Connections are stopped in `_isolation/network`.
"""
