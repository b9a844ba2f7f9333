"""Keep model traffic live, note what was said, and play it back on demand."""
