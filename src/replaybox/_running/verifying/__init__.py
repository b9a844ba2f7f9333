"""Make a cassette's calls on the backend with no agent, for `verify` and for the stale lines of a recording."""
