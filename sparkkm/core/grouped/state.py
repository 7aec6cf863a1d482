"""The models of all groups, held in their stored form and decoded on demand.

A `ModelState` takes several kilobytes of Python objects. Its stored form takes about one, and
moves between executors, the driver and Parquet without any work for each group.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pa_json

from sparkkm.core.engine.batching import compress_table, decompress_table
from sparkkm.core.grouped.keys import (
    UNKNOWN_GROUP,
    KeyIndex,
    describe_key,
    format_keys,
    parse_key_text,
)
from sparkkm.core.kernels.arrays import Bools, Ints, generate_slices
from sparkkm.core.model_state import ModelState
from sparkkm.core.persistence import codec
from sparkkm.core.persistence.schema import SchemaError, validate_keys, validate_value
from sparkkm.core.refit.alignment import ClusterMatch
from sparkkm.errors import InputError

SUMMARY_COLUMNS = ["rows", "k", "cost", "error"]
# The stored keys. "keySchema" is base64 of an Arrow schema, since Spark's Parquet loses zones.
_DESCRIPTION_SCHEMA = {"groupColumns": [str], "keySchema": str, "runs": [str]}
TABLE_COLUMNS = ["key", *SUMMARY_COLUMNS, "invalid_rows", "model", "nodes", "key_text"]
# Parsing copies its input, so it takes this many models at a time.
_PARSED_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class GroupedState:
    """All that a grouped model saves besides its Params.

    Attributes:
        table: A row for each group, in order of key. "key" is a struct of groupCols. "model" is
            the JSON of `codec.encode_description`, and "nodes" lists the rows of `encode_nodes`.
            "k" is null for a group that was not fitted. It may still have the model of an earlier
            fit, which only keeps its cluster ids for the next refit. Groups that had no rows in
            this fit come last, and serve only that purpose. Their "key" has nulls, since it may
            have had another type, so only "key_text" identifies them.
        run_ids: The runs whose rows the models include.
        warning_counts: The number of groups whose fit warned, by the warning's class. Not saved.
        alignments: After a refit, the matches of each group's clusters, by group index. Not saved.
    """

    table: pa.Table
    run_ids: tuple[str, ...] = ()
    warning_counts: Mapping[str, int] = field(default_factory=dict)
    alignments: Mapping[int, list[ClusterMatch]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle what is saved, compressed."""
        return _restore_state, (self.compressed_table, self.run_ids)

    @staticmethod
    def from_stored(description: Mapping[str, Any], table: pa.Table) -> "GroupedState":
        """Return the state that `encode_model` stored, or raise SchemaError."""
        validate_value(description, _DESCRIPTION_SCHEMA, "model")
        stored_columns = dict.fromkeys([*TABLE_COLUMNS, "stamp"])
        validate_keys(dict.fromkeys(table.column_names), stored_columns, "data")
        try:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(description["keySchema"])))
            keys = pa.table(table["key"].flatten(), schema.names).cast(schema)
        except (ValueError, pa.ArrowException):
            raise SchemaError("'model.keySchema' does not describe 'data.key'") from None
        table = table.select(TABLE_COLUMNS[1:]).add_column(0, "key", to_struct_array(keys))
        return GroupedState(sort_groups(table), tuple(description["runs"]))

    def encode_model(self, save_id: str) -> tuple[dict[str, Any], pa.Table]:
        """Return the JSON object and the table to save."""
        description = {
            "groupColumns": self.group_columns,
            "keySchema": base64.b64encode(self.keys.schema.serialize()).decode(),
            "runs": self.run_ids,
        }
        return description, self.table.append_column("stamp", pa.repeat(save_id, len(self.table)))

    @cached_property
    def compressed_table(self) -> bytes:
        """`table` as it is sent to the executors."""
        return compress_table(self.table)

    @cached_property
    def group_columns(self) -> list[str]:
        """The names of the key's columns."""
        return [key_field.name for key_field in self.table["key"].type]

    @cached_property
    def group_count(self) -> int:
        """The number of groups in the input of the fit, including those that failed."""
        return int(np.count_nonzero(self.table["rows"].to_numpy()))

    @cached_property
    def keys(self) -> pa.Table:
        """The key of each group, with a column for each of `group_columns`."""
        return pa.table(self.table["key"][: self.group_count].flatten(), self.group_columns)

    @property
    def summary(self) -> pa.Table:
        """The `SUMMARY_COLUMNS` of each group, and how many of its "rows" are "invalid_rows"."""
        return self.table.select([*SUMMARY_COLUMNS, "invalid_rows"])[: self.group_count]

    @cached_property
    def is_fitted(self) -> Bools:
        """For each row of `table`, whether the group has a model that predicts."""
        return np.asarray(self.table["k"].is_valid())

    @cached_property
    def clusters(self) -> pa.Table:
        """For each cluster of each fitted group: "group", "cluster" and the columns of its node."""
        groups = np.flatnonzero(self.is_fitted)
        fitted = self.select_fitted_groups()
        lists = fitted.parse_descriptions(dict.fromkeys(("nodes", "ids"), pa.list_(pa.int64())))
        node_indices, counts = flatten_lists(lists["nodes"])
        nodes = fitted.nodes.take(np.repeat(fitted.node_offsets[:-1], counts) + node_indices)
        nodes = nodes.add_column(0, "cluster", pc.list_flatten(lists["ids"]))
        return nodes.add_column(0, "group", pa.array(np.repeat(groups, counts)))

    @cached_property
    def nodes(self) -> pa.Table:
        """The nodes of all groups. Those of group i start at the row `node_offsets[i]`."""
        chunks = self.table["nodes"].chunks
        return pa.Table.from_batches(
            pa.RecordBatch.from_struct_array(chunk.flatten()) for chunk in chunks
        )

    @cached_property
    def node_offsets(self) -> Ints:
        """The first row in `nodes` of each group, and then the number of nodes."""
        node_counts = pc.list_value_length(self.table["nodes"]).fill_null(0).to_numpy()
        return np.concatenate([[0], np.cumsum(node_counts, dtype=np.int64)])

    @cached_property
    def key_index(self) -> KeyIndex:
        """Finds the groups of the fit's input by their keys."""
        return KeyIndex(format_keys(self.keys.columns), self.keys.schema.types)

    def find_groups(self, key_arrays: Sequence[pa.Array]) -> Ints:
        """Return the group index of each row, or `UNKNOWN_GROUP`, given an array per key column."""
        return self.key_index.find_keys(key_arrays)

    def find_table_rows(self, key_arrays: Sequence[pa.Array]) -> Ints:
        """Return what `find_groups` does, but also find the groups of only an earlier fit.

        Raises:
            InputError: If a key matches only after conversion. A refit identifies a group by its
                text, so that group would lose its cluster ids.
        """
        rows = KeyIndex(self.table["key_text"].combine_chunks()).find_keys(key_arrays)
        groups = self.find_groups(key_arrays)
        converted_groups = groups[(rows == UNKNOWN_GROUP) & (groups != UNKNOWN_GROUP)]
        if len(converted_groups):
            types = ", ".join(str(values.type) for values in key_arrays)
            previous_types = ", ".join(map(str, self.keys.schema.types))
            raise InputError(
                f"groupCols (--group-by) has the type {types}, but had {previous_types} in the "
                f"previous model, so the group {self.format_key(converted_groups[0])} would lose "
                "its cluster ids. Convert the keys to the previous type."
            )
        return rows

    def reserve_cluster_ids(self, min_next_id: int) -> "GroupedState":
        """Return a state whose refit gives no new cluster an id below `min_next_id`."""

        def raise_next_id(text: str) -> str:
            description = json.loads(text)
            next_id = max(description["nextId"], min_next_id)
            return format_description(description | {"nextId": next_id})

        texts = [text and raise_next_id(text) for text in self.table["model"].to_pylist()]
        index = self.table.schema.get_field_index("model")
        return replace(self, table=self.table.set_column(index, "model", pa.array(texts)))

    def format_key(self, index: int) -> str:
        """Return the key of the group `index` for a message, as in "store=7"."""
        return describe_key(self.group_columns, self.table["key"][index].as_py().values())

    def get_state(self, index: int) -> ModelState | None:
        """Decode the model of the group `index`. Return None if it is unknown or not fitted."""
        if index == UNKNOWN_GROUP or not self.is_fitted[index]:
            return None
        return self.decode_latest_state(index)

    def decode_latest_state(self, index: int) -> ModelState | None:
        """Decode the model in the row `index` of `table`, which may be from an earlier fit."""
        text = self.table["model"][index].as_py()
        if text is None:
            return None
        start, stop = self.node_offsets[index : index + 2].tolist()
        nodes = self.nodes.slice(start, stop - start)
        try:
            return codec.decode_model(
                json.loads(text), nodes.append_column("stamp", pa.nulls(len(nodes)))
            )
        except (SchemaError, json.JSONDecodeError) as error:
            key = parse_key_text(self.table["key_text"][index].as_py())
            raise InputError(
                f"The saved model of the group {describe_key(self.group_columns, key)} is damaged: "
                f"{error}. Restore it, or fit it again."
            ) from None

    def parse_descriptions(self, types: Mapping[str, pa.DataType]) -> pa.Table:
        """Return the keys `types` of the JSON of all models, none of which may be null."""
        options = pa_json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
        chunks = generate_slices(0, len(self.table), _PARSED_CHUNK_ROWS)
        return pa.concat_tables(_parse_json(self.table["model"][rows], options) for rows in chunks)

    def select_fitted_groups(self) -> "GroupedState":
        """Return a state with only the groups whose models predict."""
        return self if self.is_fitted.all() else self.select_groups(np.flatnonzero(self.is_fitted))

    def drop_models(self) -> "GroupedState":
        """Return a state that only finds groups, and knows which of them failed."""
        return GroupedState(self.table.select(["key", "rows", "k", "error"]))

    def select_groups(self, indices: Ints) -> "GroupedState":
        """Return a state with the rows `indices` of `table`. An index of -1 gives a null row."""
        return GroupedState(self.table.take(pa.array(indices, mask=indices < 0)))


def flatten_lists(lists: pa.ChunkedArray, null_value: float = -1) -> tuple[Any, Ints]:
    """Return the elements of all `lists`, and the length of each. A null list is empty."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return pc.list_flatten(lists).fill_null(null_value).to_numpy(), lengths


def sort_groups(table: pa.Table) -> pa.Table:
    """Return `table` in the order of `GroupedState.table`."""
    keys = [pc.equal(table["rows"], 0), *table["key"].flatten(), table["key_text"]]
    return table.take(sort_keys(keys)).combine_chunks()


def format_description(description: Mapping[str, Any]) -> str:
    """Return a model's `description` as the compact JSON of the column "model"."""
    return json.dumps(description, separators=(",", ":"))


def sort_keys(key_arrays: Sequence[pa.Array]) -> pa.Array:
    """Return the indices that sort rows by `key_arrays`, with nulls last."""
    names = [str(index) for index in range(len(key_arrays))]
    return pc.sort_indices(pa.table(key_arrays, names), [(name, "ascending") for name in names])


def to_struct_array(table: pa.Table) -> pa.StructArray:
    """Return the rows of `table` as one array."""
    columns = [column.combine_chunks() for column in table.columns]
    return pa.StructArray.from_arrays(columns, table.column_names)


def _parse_json(texts: pa.ChunkedArray, options: pa_json.ParseOptions) -> pa.Table:
    """Return a row for each of `texts`, which are JSON objects."""
    lines = pc.binary_join_element_wise(texts.combine_chunks(), "", "\n")
    content = lines.buffers()[-1][: pc.sum(pc.binary_length(lines)).as_py()]
    read_options = pa_json.ReadOptions(use_threads=False, block_size=content.size)
    return pa_json.read_json(pa.BufferReader(content), read_options, options)


def _restore_state(compressed_table: bytes, run_ids: tuple[str, ...]) -> GroupedState:
    return GroupedState(decompress_table(compressed_table), run_ids)
