"""The source options and Spark properties with which only Spark's reader gives the right rows."""

from collections.abc import Callable, Mapping

from sparkkm.etl.readers.listing import FILE_FILTER_OPTIONS

# With these values of --source-option, Spark reads what PyArrow's tasks read.
_SUPPORTED_OPTIONS = {
    ("recursivefilelookup", "true"),
    ("mergeschema", "true"),
    ("ignorecorruptfiles", "false"),
    ("ignoremissingfiles", "false"),
    ("datetimerebasemode", "corrected"),
    ("int96rebasemode", "corrected"),
}
# With these values of its properties, Spark reads other values or types.
_UNSUPPORTED_PROPERTIES = {
    "spark.sql.caseSensitive": "true",
    "spark.sql.legacy.parquet.datetimeRebaseModeInRead": "legacy",
    "spark.sql.legacy.parquet.int96RebaseModeInRead": "legacy",
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.parquet.binaryAsString": "true",
    "spark.sql.parquet.datetimeRebaseModeInRead": "legacy",
    "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
    "spark.sql.parquet.int96RebaseModeInRead": "legacy",
    "spark.sql.parquet.int96TimestampConversion": "true",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",
}


def find_unsupported_option(source_options: Mapping[str, str]) -> str | None:
    """Return a reason for Spark's reader among `source_options`, whose keys are in lower case."""
    for key, value in source_options.items():
        if key not in FILE_FILTER_OPTIONS and (key, value.lower()) not in _SUPPORTED_OPTIONS:
            return f"--source-option {key} configures Spark's Parquet reader"
    return None


def find_unsupported_property(get_property: Callable[[str], str | None]) -> str | None:
    """Return a reason for Spark's reader among the properties that `get_property` looks up."""
    for key, value in _UNSUPPORTED_PROPERTIES.items():
        if (get_property(key) or "").strip().lower() == value:
            return f"{key} configures Spark's Parquet reader"
    return None
