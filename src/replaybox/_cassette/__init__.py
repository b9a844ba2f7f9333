"""Keys, values, redaction and the file. Knows nothing of trials."""
