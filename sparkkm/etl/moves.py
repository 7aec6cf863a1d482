"""Matching this run's rows with the previous run's by id, to find their previous clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkkm.core.data.arrow import resolve_column_path, select_column
from sparkkm.core.data.table import resolve_column_name
from sparkkm.errors import InputError
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.id_keys import (
    BUCKET_COUNT,
    add_group_prefix,
    build_text_keys,
    compute_buckets,
    get_id_type,
    select_key_kind,
)
from sparkkm.etl.original_text import find_text_columns
from sparkkm.etl.readers.parquet.reading import read_parquet_directory
from sparkkm.etl.rows import Batches, Observation, Rows
from sparkkm.etl.storage.path import StoragePath
from sparkkm.etl.value_text import decode_values, format_exact_values
from sparkkm.etl.writers.csv import format_csv_values
from sparkkm.etl.writers.metrics import PREVIOUS_COLUMN

_NO_CLUSTER = -1


@dataclass(frozen=True)
class PreviousClusters:
    """The cluster of each row in the previous run."""

    # The id, in the type that it was stored in; the cluster; and any text of the group's key.
    rows: Rows
    # Whether the ids come from a CSV file, in which a formula has a leading apostrophe.
    is_from_csv: bool

    @staticmethod
    def from_assignments(
        rows: Rows,
        id_column: str,
        cluster_column: str,
        is_from_csv: bool,
        group_column: str | None = None,
    ) -> "PreviousClusters":
        """Select the given columns from `rows`. Raise InputError if it lacks one."""
        id_path = resolve_column_path(rows.schema, id_column)
        cluster_name = resolve_column_path(rows.schema, cluster_column)[0]
        # The name of the id records `is_from_csv` in the files that `write_parquet` writes.
        id_field = pa.field("csv_id" if is_from_csv else "id", get_id_type(rows.schema, id_path))
        schema = pa.schema([id_field, pa.field("cluster", pa.int32())])
        if group_column:
            schema = schema.append(pa.field("group", pa.string()))
        stage = _ClusterSelector(id_path, cluster_name, group_column, schema)
        return PreviousClusters(rows.add_stage(stage), is_from_csv)

    @staticmethod
    def from_directory(engine: Engine, directory: StoragePath) -> "PreviousClusters":
        """Read the clusters that `write_parquet` wrote to `directory`."""
        rows = read_parquet_directory(engine, directory)
        id_name, cluster_name, *group_names = rows.schema.names
        return PreviousClusters.from_assignments(
            rows, id_name, cluster_name, id_name == "csv_id", *group_names
        )

    def write_parquet(self, directory: StoragePath, scratch_directory: StoragePath) -> None:
        """Write the clusters to `directory` as Parquet."""
        observation = Observation(self.rows.schema, _count_rows, add, 0)
        scan = self.rows.create_scan()
        self.rows.partitions.write_parquet(scan, observation, directory, scratch_directory)

    def add_previous_column(
        self, rows: Rows, id_column: str, time_zone: str, group_column: str | None = None
    ) -> Rows:
        """Return `rows` with PREVIOUS_COLUMN: the previous cluster of each row's `id_column`.

        It is null for a new id, and for one that had several clusters. Ids match by value, so that
        7 is 7.0, but an id with the same text takes precedence. A time without a zone is in
        `time_zone`. With a `group_column` of key texts, ids match only within a group.
        """
        check_no_previous_column(rows.schema.names)
        id_path = resolve_column_path(rows.schema, id_column)
        id_types = [get_id_type(rows.schema, id_path), self.rows.schema.field(0).type]
        # The assignments store the original text, which has the digits that parsing lost.
        if text_name := find_text_columns(rows.schema).get(id_path[0]):
            id_path = [text_name]
            id_types.append(pa.string())
        key_kind = select_key_kind(id_types)
        lookup = _ClusterLookup(id_path, key_kind, self.is_from_csv, time_zone, group_column)
        return rows.join_lookup(self.rows, lookup)


def check_no_previous_column(column_names: list[str]) -> None:
    """Raise InputError if PREVIOUS_COLUMN cannot be added to `column_names`."""
    if resolve_column_name(column_names, PREVIOUS_COLUMN):
        raise InputError(
            f"The input already has a column '{PREVIOUS_COLUMN}', which --previous adds. List the "
            "other columns in --output-columns, or drop it from the input."
        )


@dataclass(frozen=True)
class _ClusterSelector:
    """The `Stage` that returns the id at `id_path`, the cluster and any group, as `schema`."""

    id_path: Sequence[str]
    cluster_name: str
    group_name: str | None
    schema: pa.Schema

    def list_inputs(self, column_names: Sequence[str]) -> list[str]:
        """Return the columns of the id, the cluster and the group."""
        names = (self.id_path[0], self.cluster_name, self.group_name)
        return list(dict.fromkeys(filter(None, names)))

    def transform_batches(self, batches: Batches, column_names: Sequence[str]) -> Batches:
        """Yield the columns `column_names` of `schema`."""
        for batch in batches:
            ids = decode_values(select_column(batch, self.id_path))
            clusters = batch.column(self.cluster_name).cast(pa.int32())
            groups = [batch[self.group_name]] if self.group_name else []
            yield pa.record_batch([ids, clusters, *groups], schema=self.schema).select(column_names)


@dataclass(frozen=True)
class _ClusterLookup:
    """The `Lookup` of each row's previous cluster.

    The "key" of an id is the same for all the ways to write its value. Unless both runs have
    integers, it is a string, and "text" has the id's own text where that differs from it.
    """

    id_path: Sequence[str]
    # The result of `select_key_kind`.
    key_kind: str
    is_from_csv: bool
    time_zone: str
    # If it is set, both columns start with the text of the row's group, and "key" is a string.
    group_column: str | None

    @property
    def field(self) -> pa.Field:
        """The column of the previous clusters."""
        return pa.field(PREVIOUS_COLUMN, pa.int32())

    @property
    def input_names(self) -> Sequence[str]:
        """The columns that have this run's ids and groups."""
        return [self.id_path[0], *filter(None, [self.group_column])]

    def add_row_keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the key columns of this run's ids in `batch`."""
        keys = self._build_keys(select_column(batch, self.id_path), self.is_from_csv)
        return pa.RecordBatch.from_pydict(_add_groups(keys, batch, self.group_column))

    def add_lookup_keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the key columns and the clusters of the previous run's ids in `batch`."""
        keys = self._build_keys(batch.column(0), escapes_formulas=False)
        keys = _add_groups(keys, batch, self.group_column and "group")
        return pa.RecordBatch.from_pydict(keys | {"cluster": batch["cluster"]})

    def find_values(self, rows: pa.Table, lookup_rows: pa.Table) -> pa.Array:
        """Return the cluster of the previous ids with each row's text, or else with its key."""
        clusters = lookup_rows["cluster"]
        key_clusters = _find_common_clusters(rows["key"], lookup_rows["key"], clusters)
        # If each previous key has one text, the text cannot resolve a conflict.
        if self.key_kind == "integer" or lookup_rows["text"].null_count == len(lookup_rows):
            return key_clusters
        is_unresolved = key_clusters.is_null()
        texts, previous_texts = (
            pc.coalesce(table["text"], table["key"])
            for table in (rows.filter(is_unresolved), lookup_rows)
        )
        text_clusters = _find_common_clusters(texts, previous_texts, clusters)
        return pc.replace_with_mask(key_clusters, is_unresolved, text_clusters)

    def _build_keys(self, ids: pa.Array, escapes_formulas: bool) -> dict[str, pa.Array]:
        """Return the column "key" of `ids`, and "text" unless the keys are integers."""
        if self.key_kind == "integer":
            return {"key": decode_values(ids).cast(pa.int64())}
        format_ids = format_csv_values if escapes_formulas else format_exact_values
        texts = format_ids(ids, self.time_zone)
        keys = build_text_keys(texts, self.key_kind, self.time_zone)
        return {"key": keys, "text": texts.take(_find_differing_indices(texts, keys))}


def _add_groups(
    keys: dict[str, pa.Array], batch: pa.RecordBatch, group_column: str | None
) -> dict[str, pa.Array]:
    """Return each of `keys` with the prefix of the `group_column` of `batch`, if there is one."""
    if not group_column:
        return keys
    return {name: add_group_prefix(batch[group_column], values) for name, values in keys.items()}


def _find_differing_indices(texts: pa.Array, keys: pa.Array) -> pa.Array:
    """Return each row's index where `texts` and `keys` differ, and null elsewhere."""
    return pc.if_else(pc.equal(texts, keys), None, np.arange(len(texts)))


def _count_rows(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    return batch, len(batch)


def _find_common_clusters(
    keys: pa.ChunkedArray, previous_keys: pa.ChunkedArray, previous_clusters: pa.ChunkedArray
) -> pa.Array:
    """Return the cluster of all the `previous_keys` that equal each of `keys`.

    It is null if there are none, or if their clusters differ. Null clusters are ignored.
    """
    buckets, previous_buckets = compute_buckets(keys), compute_buckets(previous_keys)
    previous_rows = pa.table({"key": previous_keys, "cluster": previous_clusters})
    clusters = np.empty(len(keys), np.int32)
    for bucket in range(BUCKET_COUNT):
        is_in_bucket = buckets == bucket
        previous_bucket_rows = previous_rows.filter(previous_buckets == bucket).drop_null()
        clusters[is_in_bucket] = _match_keys(pc.filter(keys, is_in_bucket), previous_bucket_rows)
    return pa.array(clusters, mask=clusters == _NO_CLUSTER)


def _match_keys(keys: pa.ChunkedArray, previous_rows: pa.Table) -> NDArray[np.int32]:
    """Return the one cluster that `previous_rows` has for each of `keys`, or `_NO_CLUSTER`."""
    previous_keys = previous_rows["key"]
    clusters = previous_rows["cluster"].to_numpy()
    # One hash table gives the first previous row with the key of each previous and current row.
    all_keys = pa.chunked_array([*previous_keys.chunks, *keys.chunks], keys.type)
    first_indices = pc.index_in(all_keys, previous_keys).fill_null(len(clusters)).to_numpy()
    previous_indices, current_indices = np.split(first_indices, [len(clusters)])
    common_clusters = np.append(clusters, np.int32(_NO_CLUSTER))
    is_conflict = common_clusters[previous_indices] != clusters
    common_clusters[previous_indices[is_conflict]] = _NO_CLUSTER
    return np.asarray(common_clusters[current_indices])
