"""Keep cassettes true and small: `verify` and `prune`."""
