"""A trial's private copies: its state, its folder and the SQLite databases in it."""
