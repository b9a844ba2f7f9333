"""Everything that touches the live backend."""
