"""Export of a model as one SELECT statement. The entry point is in `statement.py`."""
