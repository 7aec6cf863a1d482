"""Opening delimited files or workbooks as a table of text."""

import logging
from dataclasses import dataclass

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.engines.memory import get_available_memory
from sparkkm.etl.readers.csv.blocks import Dialect
from sparkkm.etl.readers.csv.dialect import (
    SAMPLE_BYTES,
    detect_dialect,
    detect_encoding,
    detect_sheet_dialect,
)
from sparkkm.etl.readers.csv.line_parser import LineParser
from sparkkm.etl.readers.csv.splits import LINE_SCHEMA, create_memory_rows, read_lines
from sparkkm.etl.readers.csv.workbooks import convert_sheet_to_csv
from sparkkm.etl.readers.listing import FileListing
from sparkkm.etl.rows import Rows
from sparkkm.etl.storage.local_path import ARROW_CODECS

log = logging.getLogger("sparkkm")

# Parsed fields take about twice the bytes of their text, and at most five times.
_MAX_CACHED_MEMORY_FRACTION = 1 / 20


@dataclass(frozen=True)
class TextTable:
    """Lines that are not yet validated, and their parser. See `profiling.profile_table`."""

    lines: Rows
    whole_file_lines: Rows
    parser: LineParser
    # Whether the parsed rows stay in memory. Otherwise every scan parses the lines again.
    is_cached: bool = False
    # That of all the numbers, if the format determines it.
    decimal_mark: str | None = None

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self.parser.schema.names)

    @property
    def data_columns(self) -> list[str]:
        """The columns of the files, except one without a heading, such as a row index."""
        dialect = self.parser.dialect
        names = self.columns[: dialect.column_count]
        headings = dialect.header or names
        return [name for name, heading in zip(names, headings, strict=True) if heading]

    @property
    def has_header(self) -> bool:
        """Whether the files name their columns."""
        return bool(self.parser.dialect.header)


def open_delimited_files(engine: Engine, listing: FileListing, job: JobConfig) -> TextTable:
    """Detect the dialect from the largest file of `listing`, and open all its files."""
    listing.check_no_skipped_names()
    sample = engine.read_prefix(listing.largest_file.path, SAMPLE_BYTES)
    dialect = detect_dialect(sample, job)
    log.info("input: %s", dialect)
    # Almost any bytes are valid cp1252, so decoding would not reveal a file in another encoding.
    for file in listing.files if dialect.encoding == "cp1252" and not job.encoding else ():
        prefix = engine.read_prefix(file.path, SAMPLE_BYTES)
        if not prefix.isascii() and detect_encoding(prefix) != dialect.encoding:
            raise InputError(f"{file.path} is not {dialect.encoding}, as other files are.")
    line_feed = "\n".encode(dialect.encoding).removeprefix(b"\xef\xbb\xbf")
    is_splittable = line_feed == b"\n" and line_feed in sample
    lines = read_lines(engine, listing, is_splittable)
    whole_file_lines = read_lines(engine, listing, is_splittable=False)
    is_compressed = any(file.path.name.endswith(tuple(ARROW_CODECS)) for file in listing.files)
    byte_count = sum(file.size for file in listing.files)
    is_small = byte_count < _MAX_CACHED_MEMORY_FRACTION * get_available_memory()
    is_cached = engine.name == "local" and is_small and not is_compressed
    return TextTable(lines, whole_file_lines, _create_parser(dialect, listing, job), is_cached)


def open_workbooks(engine: Engine, listing: FileListing, job: JobConfig) -> TextTable:
    """Read one sheet of each workbook in `listing`, and detect the layout from the largest."""
    sheet_name = (job.source_option or {}).get("sheet")
    contents = {
        str(file.path): convert_sheet_to_csv(file.path, sheet_name, job.decimal)
        for file in listing.files
    }
    sample = max(contents.values(), key=len)[:SAMPLE_BYTES]
    parser = _create_parser(detect_sheet_dialect(sample, job), listing, job)
    partitions = [
        [pa.record_batch([[name], [0], [content]], schema=LINE_SCHEMA)]
        for name, content in sorted(contents.items())
    ]
    lines = create_memory_rows(engine, partitions, LINE_SCHEMA)
    return TextTable(lines, lines, parser, decimal_mark=job.decimal or ".")


def _create_parser(dialect: Dialect, listing: FileListing, job: JobConfig) -> LineParser:
    """Return the parser of `dialect`, with column names that differ even ignoring case."""
    names: dict[str, str] = {}
    for position, heading in enumerate(dialect.header or [""] * dialect.column_count, start=1):
        name = heading or f"column{position}"
        while name.lower() in names:
            name = f"{name}_{position}"
        names[name.lower()] = name
    for key in (key for file in listing.files for key in file.partition_keys):
        names.setdefault(key.lower(), key)
    schema = pa.schema(dict.fromkeys(names.values(), pa.string()))
    return LineParser(dialect, schema, (job.source_option or {}).get("nullvalue", ""))
