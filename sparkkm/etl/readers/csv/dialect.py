"""Detection of the encoding, delimiter and quoting of delimited text, from its first bytes.

`records` validates every later line against the result, so a wrong detection raises an error.
"""

import codecs
import csv
import io
import itertools
import re
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import charset_normalizer
import numpy as np

from sparkkm.core.preprocessing.value_patterns import NUMBER_PATTERNS, WHITESPACE
from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.readers.csv.blocks import SPACES, Dialect, iterate_blocks
from sparkkm.etl.readers.csv.header import (
    SampleRows,
    classify_fields,
    detect_layout,
    has_names_above_typed_columns,
)

SAMPLE_BYTES = 2**20
_SAMPLE_LINE_COUNT = 500
_DELIMITERS = ("\t", ";", "|", ",", SPACES)
# The number of rows at the end of the sample in which a delimiter's numeric fields are counted.
_SCORED_ROW_COUNT = 20


def detect_encoding(sample_bytes: bytes) -> str:
    """Return Python's name for the encoding of `sample_bytes`: UTF-8, UTF-16 or Windows-1252."""
    if len(sample_bytes) >= SAMPLE_BYTES and b"\0" not in sample_bytes:
        # The last line may end inside a character.
        sample_bytes = sample_bytes[: sample_bytes.rfind(b"\n") + 1]
    encodings = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
    matches = charset_normalizer.from_bytes(sample_bytes, cp_isolation=encodings, threshold=0.5)
    # Text in another encoding is almost never valid UTF-8, however the library ranks it.
    best_match = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    if best_match is None:
        raise InputError(
            "The input is not text in UTF-8, UTF-16 or Windows-1252. Give its --encoding, or its "
            "--format."
        )
    return codecs.lookup(best_match.encoding).name


def detect_dialect(sample_bytes: bytes, job: JobConfig) -> Dialect:
    """Return the Dialect of the file that starts with `sample_bytes`. Options in `job` override."""
    options = job.source_option or {}
    encoding = job.encoding or detect_encoding(sample_bytes)
    quote = options.get("quote", '"').strip("\0")
    if len(quote.encode()) > 1:
        raise InputError(f"--source-option quote is not one character of ASCII: {quote}.")
    base_dialect = Dialect(encoding, ",", quote, options.get("comment", ""), is_multiline=True)
    try:
        lines = _decode_sample(sample_bytes, encoding)
    except (LookupError, UnicodeError) as error:
        raise InputError(f"--encoding: the input cannot be read as {encoding}: {error}.") from None
    text = "".join(lines)
    if re.search(r"(?im)^@relation\s", text):
        raise InputError("The input is an ARFF file. Save it as CSV, with a header.")

    dialects = [
        _detect_quoting(text, replace(base_dialect, delimiter=delimiter), options)
        for delimiter in ([job.delimiter] if job.delimiter else _DELIMITERS)
    ]
    candidates = [(dialect, _parse_sample(text, dialect)) for dialect in dialects]
    dialect, _ = max(candidates, key=lambda candidate: _score_delimiter(*candidate))
    return _detect_table(lines, dialect, job)


def detect_sheet_dialect(sample_bytes: bytes, job: JobConfig) -> Dialect:
    """Return the Dialect of a sheet that starts with `sample_bytes`, which are standard CSV."""
    dialect = Dialect("utf-8", ",", is_multiline=True)
    lines = _decode_sample(sample_bytes, dialect.encoding)
    return replace(_detect_table(lines, dialect, job), is_multiline=True)


def _decode_sample(sample_bytes: bytes, encoding: str) -> list[str]:
    """Return the first complete lines of `sample_bytes`."""
    text = codecs.getincrementaldecoder(encoding)().decode(sample_bytes).replace("\ufeff", "")
    lines = list(itertools.islice(io.StringIO(text, newline=""), _SAMPLE_LINE_COUNT))
    return lines[:-1] if len(sample_bytes) == SAMPLE_BYTES and lines[1:] else lines


def _detect_table(lines: list[str], dialect: Dialect, job: JobConfig) -> Dialect:
    """Return `dialect` with the layout of the sample's `lines`, and what `job` accepts."""
    options = job.source_option or {}
    rows = _parse_sample("".join(lines), dialect)
    if not rows:
        raise InputError("The input has no rows.")
    title_count = job.skip_rows
    if title_count:
        patterns = classify_fields(rows[title_count:] or [[""]], max(map(len, rows)))
        if not has_names_above_typed_columns(patterns):  # --skip-rows may count blank lines
            title_count = len(_parse_sample("".join(lines[:title_count]), dialect))
    return replace(
        detect_layout(rows, dialect, job.header, title_count, is_quoted=lines[0][0] == '"'),
        allows_footnotes=job.invalid in ("skip", "keep"),
        pads_short_rows=options.get("mode", "").upper() == "PERMISSIVE",
        is_multiline=options.get("multiline", "").lower() == "true",
    )


def _detect_quoting(text: str, dialect: Dialect, options: Mapping[str, str]) -> Dialect:
    """Return `dialect` with whether spaces follow delimiters and backslashes escape quotes.

    A backslash counts as the escape character only if more rows of `text` parse that way.
    """
    separator = " " if dialect.delimiter == SPACES else dialect.delimiter
    has_padding = 10 * text.count(separator + " ") > 8 * text.count(separator) and separator != "\t"

    def count_valid_rows(escape_character: str | None) -> int:
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=separator,
            escapechar=escape_character,
            skipinitialspace=has_padding,
            strict=True,
        )
        row_count = 0
        with suppress(csv.Error):
            for _ in reader:
                row_count += 1
        return row_count

    has_escapes = options.get("escape") == "\\" or (
        '\\"' in text and count_valid_rows("\\") > count_valid_rows(None)
    )
    return replace(dialect, skips_initial_space=has_padding, has_backslash_escapes=has_escapes)


def _parse_sample(text: str, dialect: Dialect) -> SampleRows:
    """Return the rows of `text` up to the first unbalanced quote.

    If that leaves under three rows, quotes are ignored, so that one cannot hide the layout.
    """
    csv.field_size_limit(2 * SAMPLE_BYTES)
    rows = []
    with suppress(InputError):
        for _, block in iterate_blocks([text.encode()], replace(dialect, encoding="utf-8")):
            lines = io.StringIO(block.decode(), newline="")
            reader = csv.reader(lines, delimiter=dialect.separator, quotechar=dialect.quote or None)
            rows += [row for row in reader if "".join(row).strip(WHITESPACE)]
        return rows
    return (
        rows if len(rows) > 2 else _parse_sample(text.replace(dialect.quote or "\0", ""), dialect)
    )


def _score_delimiter(dialect: Dialect, rows: SampleRows) -> tuple[float, bool, float, bool]:
    """Return a sort key that is highest if `rows` have equal lengths and many numeric fields."""
    # Title rows are no evidence, so start at the line above the first digit.
    start = next((index for index, row in enumerate(rows) if re.search(r"\d", "".join(row))), 0)
    rows = rows[max(start - 1, 0) :]
    field_counts = [len(row) for row in rows] or [1]
    column_count = statistics.mode(field_counts[len(field_counts) // 2 :])
    patterns = classify_fields(rows[-_SCORED_ROW_COUNT:], max(field_counts))
    scored_field_count = max(sum(field_counts[-_SCORED_ROW_COUNT:]), 1)
    numeric_fraction = np.isin(patterns, list(NUMBER_PATTERNS)).sum() / scored_field_count
    is_explicit = dialect.delimiter != SPACES
    # Two tabs at the same position in every line, the header included, are one separator.
    if dialect.delimiter == "\t" and numeric_fraction and all(row[1:2] == [""] for row in rows):
        return 0, False, 0, False
    if column_count == 1 or not (is_explicit or numeric_fraction):
        return 0, is_explicit, 0, dialect.delimiter == ","
    # Title rows, and rows that omit their trailing empty fields, count half.
    consistent_row_count = sum(
        1 if count == column_count else 0.5 * (1 < count < column_count) * is_explicit
        for count in field_counts
    )
    score = consistent_row_count / len(field_counts) * (1 + 0.1 * numeric_fraction * is_explicit)
    return score, is_explicit, numeric_fraction, False
