"""Rewriting delimited text as blocks of standard CSV in UTF-8, which `pyarrow.csv` reads exactly.

That parser reports no error at a quote that is never closed, and drops the quotes of `"Big" Joe`.
"""

import codecs
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.preprocessing.value_patterns import NULL_TOKENS, WHITESPACE
from sparkkm.errors import InputError

BLOCK_BYTES = 2**23
# The value of `Dialect.delimiter` for runs of spaces and tabs.
SPACES = "spaces"
NUMBER = re.compile(r'^[\s"]*[+-]?[\d.,]+([eE][+-]?\d+)?[\s"]*$')
_MAX_RECORD_BYTES = 2**27


@dataclass(frozen=True)
class Dialect:
    """The layout of a delimited text file, and the deviations from it that are accepted."""

    encoding: str
    delimiter: str
    quote: str = '"'
    comment: str = ""
    # Whether a quote in a field is written \" instead of "".
    has_backslash_escapes: bool = False
    # Whether a space follows each delimiter, and so belongs to no field.
    skips_initial_space: bool = False
    # Whether lines within quotes are one field even if they look like rows.
    is_multiline: bool = False
    # Whether a footnote is read, as an invalid row, instead of raising an error.
    allows_footnotes: bool = False
    # Whether missing trailing fields are null, instead of raising an error.
    pads_short_rows: bool = False
    # The number of rows above the table, and those of them that cannot be data rows.
    title_count: int = 0
    titles: tuple[list[str], ...] = ()
    header: list[str] | None = None
    column_count: int = 0
    # That of most rows, which counts any empty fields after the last column.
    field_count: int = 0
    # Finite if the last column has empty fields, which an unquoted delimiter could shift out.
    max_field_count: float = math.inf
    # The indices of the columns that hold numbers in the sample.
    numeric_columns: tuple[int, ...] = ()

    @property
    def separator(self) -> str:
        """The delimiter in a block: one ASCII character, as `pyarrow.csv` requires."""
        if self.delimiter == SPACES:
            return " "
        return self.delimiter if self.delimiter.isascii() else "\x1f"

    def __str__(self) -> str:
        header = "a header" if self.header else "no header"
        titles = f", {self.title_count} title rows" if self.title_count else ""
        return f"{self.encoding} text, delimiter {self.delimiter!r}, {header}{titles}"


def iterate_blocks(chunks: Iterable[bytes], dialect: Dialect) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole records from `chunks`, each after the number of its first line.

    Raises InputError at a quote that is never closed or that joins several rows.
    """
    line_number = 1
    remainder = b""
    for lines in _decode_chunks(chunks, dialect):
        data = _remove_padding_and_comments(remainder + lines, dialect)
        block, remainder, is_open = _check_quotes(data, dialect)
        if block:
            yield line_number, block
        line_number += count_lines(block)
        if remainder and (not is_open or len(remainder) > _MAX_RECORD_BYTES):
            break
    if remainder:
        raise InputError(
            f"line {line_number:,} has a quote that is never closed, or runs over later rows. "
            "Close it; or add --source-option quote= if quotes are "
            "plain text, or --source-option multiLine=true if those lines are one field."
        )


def count_lines(data: bytes) -> int:
    """Return the number of line ends in `data`, which are LF, CRLF or CR."""
    codes = np.frombuffer(data, np.uint8)
    return max(int(np.count_nonzero(codes == code)) for code in b"\r\n")


def _decode_chunks(chunks: Iterable[bytes], dialect: Dialect) -> Iterator[bytes]:
    """Yield whole lines in UTF-8, with `dialect.separator` and with quotes escaped by doubling."""

    def convert_lines(text: str) -> bytes:
        if dialect.has_backslash_escapes:
            text = re.sub(r'\\(["\\])', lambda match: match[1].replace('"', '""'), text)
        if dialect.delimiter == SPACES:
            text = re.sub(r"(?m) +(?=\r|$)", "", text.replace("\t", " "))
        elif dialect.delimiter != dialect.separator:
            text = text.replace(dialect.delimiter, dialect.separator)
        return text.replace("\ufeff", "").encode()

    text = ""
    for decoded in map(codecs.getincrementaldecoder(dialect.encoding)().decode, chunks):
        text += decoded
        if len(text) >= BLOCK_BYTES:
            end = text.rfind("\n") + 1
            yield convert_lines(text[:end])
            text = text[end:]
    if text:
        yield convert_lines(text if text.endswith("\n") else text + "\n")


def _remove_padding_and_comments(data: bytes, dialect: Dialect) -> bytes:
    """Return `data` with its comment lines empty, and without padding at the start of a field."""
    is_padded = dialect.skips_initial_space or dialect.separator == " "
    if not is_padded and not (dialect.comment and dialect.comment.encode() in data):
        return data
    # Each match includes any quoted field, so that no match starts inside one.
    comment = rf"(?<![^\r\n]){re.escape(dialect.comment)}[^\r\n]*|" if dialect.comment else ""
    field_start = rf"(?:(?<![^\r\n])|({re.escape(dialect.separator)})){' *' * is_padded}"
    quote = re.escape(dialect.quote)
    quoted = rf"(?:{quote}[^{quote}]*(?:{quote}|\Z))*" if quote else ""
    return re.sub(f"{comment}{field_start}({quoted})".encode(), rb"\1\2", data)


def _check_quotes(data: bytes, dialect: Dialect) -> tuple[bytes, bytes, bool]:
    """Split `data` before the first record with invalid quotes, and escape literal quotes.

    The third result says whether the remainder ends inside a field, which later lines may close.
    """
    if not dialect.quote or dialect.quote.encode() not in data:
        return data, b"", False
    quote = re.escape(dialect.quote)
    separator = re.escape(dialect.separator)
    unquoted = rf"(?:[^{quote}{separator}\r\n][^{separator}\r\n]*)?"
    opened = f"{quote}[^{quote}]*(?:{quote}{quote}[^{quote}]*)*"
    field = f"(?:{opened}{quote}|{unquoted})"
    single_line_quoted = opened.replace(f"[^{quote}]", rf"[^{quote}\r\n]") + quote
    single_line_field = f"(?:{single_line_quoted}|{unquoted})"
    regular_lines = rf"^(?:{single_line_field}[{separator}\r\n])*$"
    if pc.match_substring_regex(pa.scalar(data), regular_lines).as_py():
        return data, b"", False
    line_end = r"(?:\r\n?|\n)"
    record_regex = (
        rf"(?:{field}{separator})*(?:{field}{line_end}|(?P<open>{opened}\Z))"
        rf"|(?P<literal>(?:{single_line_field}{separator})*{single_line_quoted}"
        rf"[^{quote}{separator}\r\n][^\r\n]*{line_end})|(?P<invalid>.)"
    )
    records: list[bytes] = []
    for match in re.finditer(record_regex.encode(), data):
        record = match[0]
        is_valid = match.lastgroup is None and not _has_joined_rows(record, dialect)
        if match.lastgroup == "literal" and record.count(dialect.quote.encode()) % 2 == 0:
            record = _escape_literal_quotes(record.decode(), dialect).encode()
        elif not is_valid:
            return b"".join(records), data[match.start() :], match.lastgroup == "open"
        records.append(record)
    return b"".join(records), b"", False


def _escape_literal_quotes(line: str, dialect: Dialect) -> str:
    """Return a `line` that has a field such as `"Big" Joe`, with all its fields quoted."""
    quote = dialect.quote
    content = line.rstrip("\r\n")
    fields = [
        re.sub(r'^\s*"([^"]*)"\s*$', r"\1", field).replace(quote, 2 * quote)
        for field in content.split(dialect.separator)
    ]
    return dialect.separator.join(quote + field + quote for field in fields) + line[len(content) :]


def _has_joined_rows(record: bytes, dialect: Dialect) -> bool:
    """Return whether the lines of one `record` are separate rows that two quotes have joined."""
    lines = record.splitlines()
    if len(lines) == 1 or dialect.is_multiline:
        return False
    is_row = [_is_data_row(line.decode(), dialect) for line in lines]
    # The line with the second quote is a row too, unless it is a footnote.
    return sum(is_row[:-1]) > (0 if is_row[-1] else 2)


def _is_data_row(line: str, dialect: Dialect) -> bool:
    """Return whether `line` has numbers in the numeric columns, or the table's field count."""
    quoted_field = rf'"[^"]*"(?={re.escape(dialect.separator)})'
    fields = re.sub(quoted_field, "text", line).split(dialect.separator)
    values = [
        fields[index].strip(WHITESPACE + '"')
        for index in dialect.numeric_columns
        if index < len(fields)
    ]
    if 2 * sum(bool(NUMBER.match(value)) for value in values) > len(dialect.numeric_columns):
        return True
    words = {value.lower() for value in values if value[:1].isalpha()} - {*NULL_TOKENS}
    return len(fields) == dialect.column_count and not words
