"""What an answer depends on besides its arguments and the writes before it: code, the task, and held values."""
