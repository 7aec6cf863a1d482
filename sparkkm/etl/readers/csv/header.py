"""Detection of the title rows, header and column count in a sample of delimited text.

`patterns` is always the (rows, columns) matrix of each field's ValuePattern.
"""

import re
import statistics
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkkm.core.kernels.arrays import Bools, Ints
from sparkkm.core.preprocessing.value_patterns import (
    NUMBER_PATTERNS,
    QUANTITY_PATTERNS,
    TIME_PATTERNS,
    WHITESPACE,
    ValuePattern,
    classify_values,
    find_non_null_values,
)
from sparkkm.errors import InputError
from sparkkm.etl.readers.csv.blocks import SPACES, Dialect
from sparkkm.etl.readers.csv.records import YEAR

SampleRows = list[list[str]]

_MAX_TITLE_ROWS = 20
_NUMBERS = list(NUMBER_PATTERNS)
_NON_TEXT = [*QUANTITY_PATTERNS, *TIME_PATTERNS, ValuePattern.BOOLEAN]


def classify_fields(rows: SampleRows, column_count: int) -> Ints:
    """Return the `ValuePattern` (kind of text, such as integer or word) of each field of `rows`.

    Rows are padded or cut to `column_count`, so the result has shape (rows, column_count).
    """
    padding = [""] * column_count
    fields = [field.strip(WHITESPACE) for row in rows for field in (row + padding)[:column_count]]
    return classify_values(pa.array(fields, pa.string())).reshape(-1, column_count)


def detect_layout(
    rows: SampleRows,
    dialect: Dialect,
    has_header: bool | None,
    title_count: int | None,
    is_quoted: bool,
) -> Dialect:
    """Return `dialect` with the title rows, header, column count and numeric columns of `rows`.

    `has_header` and `title_count` are the user's options, or None to detect them. `is_quoted`
    says whether the file starts with a quote.
    """
    patterns = classify_fields(rows, max(map(len, rows)))
    allows_header = has_header is not False
    year_header_index = _find_year_header(rows, patterns) if allows_header else 0
    is_title_count_detected = title_count is None
    if title_count is None:
        title_count = year_header_index or _count_title_rows(rows, patterns)
    titles = rows[:title_count]
    title_patterns = patterns[:title_count]
    rows = rows[title_count:] or [[""]]
    patterns = patterns[title_count:]
    if allows_header and _has_row_names(rows, patterns, dialect, is_quoted):
        rows = [["", *rows[0]], *rows[1:]]
        has_header = True
    elif 0 < title_count == year_header_index:
        has_header = True
    elif has_header is None:
        has_header = _has_header(rows, patterns)
    if titles and not has_header and is_title_count_detected:
        raise InputError(
            "The first line may be a title or the name of a single column. "
            "Give --skip-rows if it is a title, or else a --delimiter that no value holds."
        )
    dialect = _detect_columns(rows, patterns, dialect, has_header)
    # A title that looks like a data row must not be skipped where it recurs.
    resembles_data = np.isin(
        title_patterns[:, list(dialect.numeric_columns) or slice(None)],
        _NUMBERS if dialect.numeric_columns else [ValuePattern.WORD],
    )
    titles = [row for index, row in enumerate(titles) if not resembles_data[index].all()]
    return replace(dialect, title_count=title_count, titles=tuple(titles) if has_header else ())


def _detect_columns(
    rows: SampleRows, patterns: Ints, dialect: Dialect, has_header: bool
) -> Dialect:
    """Return `dialect` with the header and columns of `rows`, which start below any titles."""
    header = [name.strip(WHITESPACE) for name in rows[0]] if has_header else None
    # Without a header, a delimiter that ends every row starts no column.
    used_column_count = int(np.max(np.nonzero(patterns)[1], initial=0)) + 1
    if header:
        column_count = len(header)
    else:
        column_count = min(statistics.mode(map(len, rows)), used_column_count)
    body_patterns = patterns[has_header:, :column_count]
    field_count = statistics.mode(map(len, rows[has_header:] or rows))
    dialect = replace(dialect, field_count=field_count)
    if (body_patterns[:, column_count - 1 :] == ValuePattern.EMPTY).any():
        dialect = replace(dialect, max_field_count=max(field_count, column_count))
    numeric_columns = np.flatnonzero(_find_majority_columns(body_patterns, _NUMBERS)).tolist()
    return replace(
        dialect, header=header, column_count=column_count, numeric_columns=tuple(numeric_columns)
    )


def _find_majority_columns(patterns: Ints, accepted_patterns: list[int]) -> Bools:
    """Return for each column whether it has values, at least half of them of an accepted kind.

    `patterns` has the `ValuePattern` of each field, shape (rows, columns).
    """
    value_counts = find_non_null_values(patterns).sum(axis=0)
    accepted_counts = np.isin(patterns, accepted_patterns).sum(axis=0)
    return np.asarray(2 * accepted_counts >= np.maximum(value_counts, 1))


def _find_year_header(rows: SampleRows, patterns: Ints) -> int:
    """Return the index of a header of names and years that follows shorter title rows, or 0."""
    filled_counts = (patterns != ValuePattern.EMPTY).sum(axis=1)
    for index in range(1, min(len(rows) - 1, _MAX_TITLE_ROWS + 1)):
        columns = np.flatnonzero(
            (patterns[index] != ValuePattern.EMPTY) & (patterns[index] != ValuePattern.WORD)
        )
        years = [rows[index][column].strip(WHITESPACE) for column in columns]
        if len(set(years)) < 2 or not all(map(YEAR.fullmatch, years)):
            continue
        below = [row[i] for row in rows[index + 1 :][:2] for i in columns if i < len(row)]
        is_ordered = years in (sorted(set(years)), sorted(set(years), reverse=True))
        follows_titles = filled_counts[:index].max() < filled_counts[index]
        # A title has no number where the table has its years.
        follows_titles &= not np.isin(patterns[:index, columns[1:]], _NUMBERS).any()
        if is_ordered and follows_titles and not any(map(YEAR.fullmatch, below)):
            return index
    return 0


def _count_title_rows(rows: SampleRows, patterns: Ints) -> int:
    """Return the number of rows above a full header, or else of leading one-field text rows."""
    filled_counts = (patterns != ValuePattern.EMPTY).sum(axis=1)
    median_count = statistics.median_high(filled_counts)
    is_comment = [row[0].startswith("#") for row in rows]
    for index, row in enumerate(rows[:-1]):
        # pandas leaves the header of its index column empty.
        if len(row) == median_count == filled_counts[index] + 1 and not row[0]:
            return index
        if filled_counts[index] >= median_count and not is_comment[index]:
            if has_names_above_typed_columns(patterns[index:]):
                return index
            break
    is_text_row = (filled_counts == 1) & (patterns.max(axis=1) == ValuePattern.WORD)
    is_in_comment_block = np.array(is_comment) & np.array([*is_comment[1:], False])
    return int(np.argmin((is_text_row & (median_count > 1)) | is_in_comment_block))


def _has_row_names(rows: SampleRows, patterns: Ints, dialect: Dialect, is_quoted: bool) -> bool:
    """Return whether the header lacks a name for a first column of row names, as R writes it."""
    names, *body = rows
    if not body or any(len(row) != len(names) + 1 for row in body):
        return False
    if ValuePattern.WORD not in patterns[0]:
        return False
    is_r_style = is_quoted or (len(names) > 1 and dialect.delimiter in ("\t", SPACES))
    has_distinct_names = len({row[0] for row in body}) == len(body)
    has_id_header = re.search(r"(?i)(\b|_)(id|name|key)$", names[0]) and not is_quoted
    is_last_column_used = 2 * (patterns[1:, len(names)] != ValuePattern.EMPTY).sum() > len(body)
    return bool(is_r_style and has_distinct_names and is_last_column_used and not has_id_header)


def has_names_above_typed_columns(patterns: Ints) -> bool:
    """Return whether the first row has words above most non-text columns.

    A date or an amount above a column of numbers also counts as a name.
    """
    above_typed = patterns[0, _find_majority_columns(patterns[1:], _NON_TEXT)]
    above_numbers = patterns[0, _find_majority_columns(patterns[1:], _NUMBERS)]
    name_count = (above_typed == ValuePattern.WORD).sum()
    name_count += np.isin(above_numbers, [*TIME_PATTERNS, ValuePattern.AMOUNT]).sum()
    return bool(2 * name_count > find_non_null_values(above_typed).sum())


def _has_header(rows: SampleRows, patterns: Ints) -> bool:
    """Return whether the first of `rows` is a header. Raise InputError if that is ambiguous."""
    if not _find_majority_columns(patterns[1:], _NON_TEXT).any():
        # In a table of text, a column's name does not recur among its values.
        is_recurring = all(column[0] in column[1:] for column in zip(*rows, strict=False))
        return not (is_recurring or _find_majority_columns(patterns[:1], _NON_TEXT).all())
    return has_names_above_typed_columns(patterns) or _has_integer_header(rows, patterns)


def _has_integer_header(rows: SampleRows, patterns: Ints) -> bool:
    """Return whether the first row names its columns by years.

    Raise InputError if its integers may be names: years, 0 to n, or integers above fractions.
    """
    columns = np.flatnonzero(patterns[0] == ValuePattern.INTEGER)
    fraction_patterns = list(NUMBER_PATTERNS - {ValuePattern.INTEGER})
    names = [rows[0][column].strip() for column in columns]
    has_word = ValuePattern.WORD in patterns[0, _find_majority_columns(patterns[1:], _NON_TEXT)]
    min_name_count = 1 if has_word else 2
    if not min_name_count <= len(set(names)) == len(names):
        return False
    if np.isin(patterns[0], fraction_patterns).any():
        return False
    next_rows = [row for row in rows if row != rows[0]][:2]
    below = [row[column].strip() for row in next_rows for column in columns if column < len(row)]
    is_years = all(map(YEAR.fullmatch, names)) and not any(map(YEAR.fullmatch, below))
    is_fraction = np.isin(patterns[1:, columns], fraction_patterns)
    has_more_evidence = len(names) > 2 or is_fraction.any()
    if is_years and (has_word or has_more_evidence) and names == sorted(names):
        return True
    is_range = names == [str(index) for index in range(len(names))] and has_more_evidence
    if is_years or has_word or is_range or (is_fraction.mean() > 0.8 and len(rows) > 3):
        raise InputError(
            "The first row may be column numbers or data. Give --header or --no-header."
        )
    return False
