"""Search procedures that several algorithms share.

`multistart`, `iterated`, `stopping` and `full_data` hold control flow, for any kind of solution.
The other modules work on rows in memory.
"""
