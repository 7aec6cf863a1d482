"""Reading delimited text and workbooks.

`dialect` and `header` detect the layout from a sample of one file. Tasks read the lines (`splits`),
check their quotes (`blocks`), and parse them with `pyarrow.csv` (`records`). `profiling` makes the
first scan, in which `totals` finds rows that are sums. `table` opens an input.
"""
