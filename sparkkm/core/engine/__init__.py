"""Runs algorithms, which are coroutines of passes and tasks, on any source of rows."""
