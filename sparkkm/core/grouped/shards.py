"""Prediction with models that are too large to send to every task.

The models are split into shards of consecutive groups. The rows are shuffled by shard, and each
shard travels as one more row in front of them, so that a task holds only one at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from sparkkm.core.grouped.keys import list_key_aliases
from sparkkm.core.grouped.prediction import GroupedPredictor
from sparkkm.core.grouped.state import GroupedState
from sparkkm.core.kernels.arrays import find_run_starts, generate_slices

# Two more columns of a batch: each row's shard, and in a shard's own row its pickled predictor.
SHARD_COLUMN = "shard"
PREDICTOR_COLUMN = "shard_predictor"


@dataclass(frozen=True)
class ShardingTuning:
    """Decides whether every task of a `transform` gets all models."""

    # Spark Connect limits a request to 128 MB.
    max_broadcast_bytes: float = 2**26
    shard_bytes: float = 2**22


@dataclass(frozen=True)
class ShardRouter:
    """A predictor whose only output is each row's shard. `state` needs only the keys."""

    state: GroupedState
    groups_per_shard: int

    @staticmethod
    def from_predictor(predictor: GroupedPredictor) -> "ShardRouter | None":
        """Return the router for `predictor`, or None if it is small enough to broadcast."""
        tuning = predictor.config.tuning.get(ShardingTuning)
        if predictor.byte_count <= tuning.max_broadcast_bytes:
            return None
        state = predictor.state
        groups_per_shard = int(state.group_count * tuning.shard_bytes / predictor.byte_count)
        return ShardRouter(GroupedState(state.table.select(["key", "rows"])), groups_per_shard or 1)

    def split_predictor(self, predictor: GroupedPredictor) -> Iterator[GroupedPredictor]:
        """Yield the predictor of each shard."""
        for groups in generate_slices(0, self.state.group_count, self.groups_per_shard):
            yield predictor.select_groups(np.arange(groups.start, groups.stop))

    def predict_batches(
        self, batches: Iterable[pa.RecordBatch], fields: Sequence[str]
    ) -> Iterator[list[pa.Array]]:
        """Yield the shard of each row of `batches`. An unknown key has the first."""
        aliases = list_key_aliases(len(self.state.group_columns))
        for batch in batches:
            groups = self.state.find_groups([batch[alias] for alias in aliases])
            yield [pa.array(groups.clip(min=0) // self.groups_per_shard, pa.int32())]


@dataclass(frozen=True)
class ShardedPredictor:
    """Scores batches that are sorted by shard, each shard's own row first. That row gets nulls.

    Attributes:
        load_predictor: Unpickles a value of `PREDICTOR_COLUMN`.
    """

    load_predictor: Callable[[bytes], GroupedPredictor]

    def predict_batches(
        self, batches: Iterable[pa.RecordBatch], fields: Sequence[str]
    ) -> Iterator[list[pa.Array]]:
        """Yield the arrays of `fields` for consecutive ranges of the rows of `batches`."""
        for _, runs in groupby(_split_by_shard(batches), itemgetter(0)):
            shard_batches = map(itemgetter(1), runs)
            first_batch = next(shard_batches)
            pickled = first_batch[PREDICTOR_COLUMN][0].as_py()
            if pickled is None:
                raise RuntimeError("Spark passed rows to the UDF out of their sorted order.")
            predictor = self.load_predictor(pickled)
            yield [
                pa.nulls(1, values.type) for values in predictor.predict(first_batch[:0], fields)
            ]
            row_batches = filter(len, chain([first_batch[1:]], shard_batches))
            yield from predictor.predict_batches(row_batches, fields)


def _split_by_shard(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield each run of rows with one shard in each of `batches`, after that shard."""
    for batch in filter(len, batches):
        shards = batch[SHARD_COLUMN].to_numpy()
        starts = find_run_starts(shards).tolist()
        for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
            yield int(shards[start]), batch[start:stop]
