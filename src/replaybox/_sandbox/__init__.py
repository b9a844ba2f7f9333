"""One trial's world: every kind of call is decided here, as replay, live or miss."""
