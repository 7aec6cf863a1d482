"""The passes of a grouped fit: one counts the groups, and one shuffles and fits the small ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkkm.core.arrow_compat import append_column, concatenate_batches
from sparkkm.core.engine.aggregator import Aggregator, ShuffleSize
from sparkkm.core.engine.batching import decompress_table, group_batches
from sparkkm.core.engine.shuffle import ShuffledRows
from sparkkm.core.grouped.fitter import EncodedOutcomes, GroupFitter
from sparkkm.core.grouped.keys import KeyIndex, encode_keys, normalize_key_values
from sparkkm.core.grouped.state import GroupedState
from sparkkm.core.kernels.arrays import Ints, group_by_label
from sparkkm.errors import InputError

MAX_GROUP_COUNT = 1_000_000
NO_BUCKET = -1
# Counts are merged once this many rows more than twice the number of groups are pending.
_MIN_PENDING_COUNTS = 2**16
# Rows are split into buckets this many bytes at a time, since each piece has a fixed overhead.
_SPLIT_BYTES = 2**25


@dataclass
class GroupSizes:
    """An accumulator of batches with a key's "text", its "rows" and "bytes", and its columns."""

    batches: list[pa.RecordBatch] = field(default_factory=list)

    def merge(self, other: "GroupSizes") -> "GroupSizes":
        """Return the counts of both operands, added by key if many are pending."""
        merged = GroupSizes(self.batches + other.batches)
        row_counts = [len(batch) for batch in merged.batches]
        if sum(row_counts) > 2 * max(row_counts, default=0) + _MIN_PENDING_COUNTS:
            return merged.sum_by_key()
        return merged

    def sum_by_key(self) -> "GroupSizes":
        """Return the counts with one row for each key. Too many keys raise InputError."""
        if not self.batches:
            return self
        counts = concatenate_batches(self.batches)
        encoded = counts["text"].dictionary_encode()
        if len(encoded.dictionary) > MAX_GROUP_COUNT:
            raise InputError(
                f"groupCols (--group-by) has more than {MAX_GROUP_COUNT:,} different keys. Group "
                "by coarser columns, or fit parts of the input separately."
            )
        codes = encoded.indices.to_numpy()
        row_counts = np.bincount(codes, counts["rows"].to_numpy())
        byte_counts = np.bincount(codes, counts["bytes"].to_numpy())
        texts = encoded.dictionary
        key_arrays = counts.columns[3:]
        return GroupSizes([_create_count_batch(texts, codes, row_counts, byte_counts, key_arrays)])


class GroupSizeAggregator(Aggregator[dict[str, GroupSizes], pa.RecordBatch | None]):
    """Counts the rows of each key. The result is a batch of `GroupSizes`, or None without rows."""

    def __init__(self, key_aliases: Sequence[str]) -> None:
        self._key_aliases = key_aliases

    def create_buffer(self) -> dict[str, GroupSizes]:
        """Return an empty accumulator, in a dict so that `add_block` can replace it."""
        return {"sizes": GroupSizes()}

    def add_block(self, buffer: dict[str, GroupSizes], batch: pa.RecordBatch) -> None:
        """Count the rows of `batch` by key. Each has the batch's mean size in bytes."""
        if not len(batch):
            return
        key_arrays = [batch[alias] for alias in self._key_aliases]
        texts, codes = encode_keys(key_arrays)
        row_counts = np.bincount(codes).astype(np.float64)
        byte_counts = row_counts * (batch.nbytes / len(batch))
        counts = _create_count_batch(texts, codes, row_counts, byte_counts, key_arrays)
        buffer["sizes"] = buffer["sizes"].merge(GroupSizes([counts]))

    def finish_partition(self, buffer: dict[str, GroupSizes]) -> dict[str, GroupSizes]:
        """Return the buffer with one row for each key."""
        return {"sizes": buffer["sizes"].sum_by_key()}

    def finish_result(self, buffer: dict[str, GroupSizes]) -> pa.RecordBatch | None:
        """Return the batch with one row for each key, in no particular order."""
        return next(iter(buffer["sizes"].sum_by_key().batches), None)


def _create_count_batch(
    texts: pa.Array, codes: Ints, row_counts: Any, byte_counts: Any, key_arrays: Sequence[pa.Array]
) -> pa.RecordBatch:
    """Return a batch of `GroupSizes` for `texts`. `codes` index them for each row of the keys."""
    example_rows = np.empty(len(texts), np.int64)
    example_rows[codes] = np.arange(len(codes))
    keys = [normalize_key_values(values.take(example_rows)) for values in key_arrays]
    names = ["text", "rows", "bytes", *map(str, range(len(keys)))]
    return pa.record_batch([texts, pa.array(row_counts), pa.array(byte_counts), *keys], names)


@dataclass(frozen=True)
class KeyReader:
    """Finds the rows of projected batches among the keys `texts`."""

    key_aliases: Sequence[str]
    texts: pa.Array

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached index."""
        return KeyReader, (self.key_aliases, self.texts)

    def find_keys(self, batch: pa.RecordBatch) -> Ints:
        """Return the index in `texts` of each row's key, or -1."""
        return self._index.find_keys([batch[alias] for alias in self.key_aliases])

    def drop_keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return `batch` as an ordinary fit would read it."""
        return batch.select([name for name in batch.schema.names if name not in self.key_aliases])

    def select_rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows of `batch` whose key is among `texts`."""
        is_selected = self.find_keys(batch) >= 0
        return batch if is_selected.all() else batch.filter(pa.array(is_selected))

    def select_features(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return what `select_rows` does, without the key's columns."""
        return self.drop_keys(self.select_rows(batch))

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.texts)


class _ShuffledBatches(ShuffledRows):
    """`ShuffledRows` whose blocks are Arrow batches, since each group has its own encoding."""

    def merge(self, other: ShuffledRows) -> ShuffledRows:
        """Merge two partitions' batches for one bucket, without copying them."""
        return _ShuffledBatches(self.key, self.blocks + other.blocks)

    def pop_rows(self) -> Any:
        """Return the rows as one batch in order of group, and free the separate batches."""
        rows = concatenate_batches(self.blocks)
        self.blocks = []
        return rows.take(np.argsort(rows["group"].to_numpy(), kind="stable"))


@dataclass(eq=False)
class BucketFitAggregator(Aggregator[dict[int, ShuffledRows], list[EncodedOutcomes]]):
    """Shuffles the rows of small groups to buckets, and fits each bucket's groups in one task.

    Attributes:
        fitter: Fits the groups.
        key_reader: Has the keys of all groups.
        buckets: The bucket of each group, or `NO_BUCKET` if this pass does not fit it.
        previous_by_bucket: In a refit, a compressed table with a row for each of a bucket's groups.
        shuffle: The number of buckets, and the size of their rows.
    """

    fitter: GroupFitter
    key_reader: KeyReader
    buckets: Ints
    previous_by_bucket: Mapping[int, bytes]
    shuffle: ShuffleSize

    def create_buffer(self) -> dict[int, ShuffledRows]:
        """Return an empty dict, which will hold the rows of each bucket."""
        return {}

    def aggregate_blocks(self, blocks: Iterable[pa.RecordBatch]) -> dict[int, ShuffledRows]:
        """Return the buffer of a partition, whose batches are first concatenated."""
        selected = map(self._select_small_groups, blocks)
        concatenated = map(concatenate_batches, group_batches(selected, _SPLIT_BYTES))
        return super().aggregate_blocks(filter(len, concatenated))

    def add_block(self, buffer: dict[int, ShuffledRows], rows: pa.RecordBatch) -> None:
        """Buffer `rows`, which have the column "group", under their buckets."""
        for bucket, indices in group_by_label(self.buckets[rows["group"].to_numpy()]):
            key = int(bucket)
            buffer.setdefault(key, _ShuffledBatches(key)).blocks.append(rows.take(indices))

    def reduce_rows(self, key: int, rows: Any) -> EncodedOutcomes:
        """Fit the groups of the bucket `key`."""
        stream = self.previous_by_bucket.get(key)
        previous = GroupedState(decompress_table(stream)) if stream else None
        features = rows.select(rows.schema.names[:-1])
        return self.fitter.fit_small_groups(features, rows["group"].to_numpy(), previous)

    def finish_result(self, buffer: dict[int, ShuffledRows]) -> list[EncodedOutcomes]:
        """Return the outcomes of each bucket."""
        return [rows.result for rows in buffer.values()]

    def _select_small_groups(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows of `batch` that have a bucket, with "group" in place of the key."""
        groups = self.key_reader.find_keys(batch)
        rows = append_column(
            self.key_reader.drop_keys(batch), "group", pa.array(groups, pa.int32())
        )
        return rows.filter(pa.array((groups >= 0) & (self.buckets[groups] != NO_BUCKET)))
