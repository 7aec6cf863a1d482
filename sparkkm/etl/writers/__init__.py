"""Writing a job's OUTPUT and table, and publishing them atomically."""
