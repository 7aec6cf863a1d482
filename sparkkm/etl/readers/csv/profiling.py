"""The first scan of delimited text, which validates every line and profiles every column."""

import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.readers.csv.line_parser import LineParser, RangeKey
from sparkkm.etl.readers.csv.splits import create_memory_rows
from sparkkm.etl.readers.csv.totals import RunningTotals, find_rows_to_drop
from sparkkm.etl.readers.text.profiles import ColumnProfiles, merge_profiles, profile_batch
from sparkkm.etl.rows import Batches, Rows

if TYPE_CHECKING:  # executors import this module, and `table` needs the driver's packages
    from sparkkm.etl.readers.csv.table import TextTable


@dataclass
class _RangeProfile:
    """The value patterns and sums of one byte range, or the message of the error that it caused."""

    key: RangeKey
    columns: ColumnProfiles = field(default_factory=dict)
    totals: RunningTotals = field(default_factory=RunningTotals)
    # Empty unless the table is cached.
    batches: list[pa.RecordBatch] = field(default_factory=list)
    error: str | None = None


def profile_table(
    engine: Engine, table: "TextTable", totals_mode: str
) -> tuple[Rows, list[ColumnProfiles]]:
    """Validate the lines of `table`, and return its rows as strings and the profiles of each file.

    `totals_mode` is the value of --totals.
    """
    partitions = _scan_table(table)
    profiles = _sort_profiles(partitions)
    # A range starts at any line feed. If each ends with a whole row, each began with one too.
    # Otherwise only a scan from the start of the file can find the rows, or a line number.
    split_files = {profile.key.file for profile in profiles if profile.key.start}
    if any(profile.error and profile.key.file in split_files for profile in profiles):
        table = replace(table, lines=table.whole_file_lines)
        partitions = _scan_table(table)
        profiles = _sort_profiles(partitions)
    for profile in profiles:
        if profile.error:
            raise InputError(f"In {profile.key.file}, {profile.error}")
    totals = {profile.key: profile.totals for profile in profiles}
    if totals_mode != "keep" and (dropped := find_rows_to_drop(totals, totals_mode == "drop")):
        table = replace(table, parser=replace(table.parser, dropped_rows=dropped))
        partitions = _scan_table(table)
    files = itertools.groupby(_sort_profiles(partitions), lambda profile: profile.key.file)
    file_profiles = [merge_profiles(part.columns for part in parts) for _, parts in files]
    if not table.is_cached:
        return table.lines.add_stage(table.parser), file_profiles
    batches = [[batch for part in parts for batch in part.batches] for parts in partitions]
    return create_memory_rows(engine, batches, table.parser.schema), file_profiles


def _scan_table(table: "TextTable") -> list[list[_RangeProfile]]:
    return table.lines.map_partitions(partial(_profile_partition, table.parser, table.is_cached))


def _sort_profiles(partitions: list[list[_RangeProfile]]) -> list[_RangeProfile]:
    return sorted(itertools.chain.from_iterable(partitions), key=lambda profile: profile.key)


def _profile_partition(parser: LineParser, is_cached: bool, lines: Batches) -> list[_RangeProfile]:
    """Return the profile of each byte range in a partition's `lines`."""
    profiles = []
    for key, batches in parser.iterate_ranges(lines):
        profile = _RangeProfile(key)
        profiles.append(profile)
        try:
            for batch in filter(len, batches):
                columns, numbers, words = profile_batch(batch)
                profile.columns = merge_profiles([profile.columns, columns])
                profile.totals.extend(RunningTotals.from_batch(batch, numbers, words))
                profile.batches += [batch] if is_cached else []
        except InputError as error:
            profile.error = str(error)
        except UnicodeError:
            profile.error = f"some bytes are not {parser.dialect.encoding}. Give the --encoding."
    return profiles
