"""Reading files as lines, in byte ranges that separate tasks can read."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import pyarrow as pa

from sparkkm.errors import InputError
from sparkkm.etl.engines.engine import ArrowFile, Engine
from sparkkm.etl.readers.csv import blocks
from sparkkm.etl.readers.file_errors import translate_file_errors
from sparkkm.etl.readers.listing import FileListing
from sparkkm.etl.rows import INPUT_CHANGED_MESSAGE, Batches, Rows
from sparkkm.etl.storage.local_path import ARROW_CODECS, HADOOP_CODEC_EXTENSIONS

# `start` is the offset of the byte range. `line` is one or more lines, without the last line feed.
LINE_SCHEMA = pa.schema({"file": pa.string(), "start": pa.int64(), "line": pa.binary()})
MAX_SPLIT_BYTES = 2**27


class _FileRange(NamedTuple):
    """The lines of `file` that follow a line feed at an offset in [start, stop).

    The range from 0 also has the first line. `stop` is infinite for the last range of a file.
    """

    file: ArrowFile
    start: int
    stop: float

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the decompressed lines, several at a time. The file must not have changed."""
        file_system, path, *_ = self.file
        source = file_system.open_input_file(path)
        if source.size() != self.file.size:
            raise InputError(INPUT_CHANGED_MESSAGE)
        codec = ARROW_CODECS.get(PurePosixPath(path).suffix)
        with io.BufferedReader(pa.input_stream(source, codec)) as stream:
            offset = stream.seek(self.start) + len(stream.readline()) if self.start else 0
            while offset <= self.stop:
                chunk = stream.read(int(min(blocks.BLOCK_BYTES, self.stop - offset)))
                chunk += stream.readline()
                if not chunk:
                    return
                offset += len(chunk)
                yield chunk


@dataclass(frozen=True)
class _LineSplit:
    """The `Split` of some byte ranges, which has the columns of LINE_SCHEMA."""

    ranges: list[_FileRange]

    def read_batches(self, column_names: Sequence[str]) -> Batches:
        """Yield a batch of one row for each chunk. Raise InputError for a damaged file."""
        for file_range in self.ranges:
            name = file_range.file.name
            with translate_file_errors(file_range.file):
                for chunk in file_range.read_chunks():
                    values = [[name], [file_range.start], [chunk.removesuffix(b"\n")]]
                    yield pa.record_batch(values, schema=LINE_SCHEMA).select(column_names)


@dataclass(frozen=True)
class _MemorySplit:
    """The `Split` of batches that are in memory."""

    batches: list[pa.RecordBatch]

    def read_batches(self, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names` of each batch."""
        return (batch.select(column_names) for batch in self.batches)


def create_memory_rows(
    engine: Engine, partitions: list[list[pa.RecordBatch]], schema: pa.Schema
) -> Rows:
    """Return the rows of the batches in `partitions`."""
    row_count = sum(len(batch) for batches in partitions for batch in batches)
    return engine.create_rows(list(map(_MemorySplit, partitions)), schema, row_count)


def read_lines(engine: Engine, listing: FileListing, is_splittable: bool) -> Rows:
    """Return the files of `listing` as rows of LINE_SCHEMA, each in one range if not splittable."""
    files = engine.locate_files([(file.path, file.size) for file in listing.files])
    if files is None or any(file.path.endswith(HADOOP_CODEC_EXTENSIONS) for file in files):
        spark_engine = engine.require_spark("INPUT is compressed with a Hadoop codec")
        return spark_engine.read_text_lines(listing, is_splittable)
    # Every task slot gets the same number of splits.
    slot_bytes = sum(file.size for file in files) / engine.task_slot_count
    split_bytes = math.ceil(slot_bytes / math.ceil(slot_bytes / MAX_SPLIT_BYTES))
    split_bytes = min(max(split_bytes, blocks.BLOCK_BYTES), MAX_SPLIT_BYTES)
    ranges_by_split: dict[int, list[_FileRange]] = {}
    file_offset = 0
    for file in sorted(files, key=lambda file: file.name):
        is_whole = not is_splittable or file.path.endswith(tuple(ARROW_CODECS))
        starts = [0] if is_whole else range(0, file.size, split_bytes)
        for start, stop in zip(starts, itertools.chain(starts[1:], [math.inf]), strict=True):
            split_index = (file_offset + start) // split_bytes
            ranges_by_split.setdefault(split_index, []).append(_FileRange(file, start, stop))
        file_offset += file.size
    return engine.create_rows(list(map(_LineSplit, ranges_by_split.values())), LINE_SCHEMA)
