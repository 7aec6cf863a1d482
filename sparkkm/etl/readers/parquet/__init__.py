"""Reading Parquet files with PyArrow, in the tasks of either engine."""
