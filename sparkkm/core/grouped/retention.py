"""Keeps the cluster ids of the groups that a refit could not fit, or had no rows for."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkkm.core.config import FitConfig
from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.grouped.state import GroupedState, sort_groups


def retain_previous_models(
    state: GroupedState, config: FitConfig, previous: GroupedModel
) -> GroupedState:
    """Return `state` with the model in `previous` of each group that has failed or is absent.

    Those models never predict. They are dropped if the features have changed, since a later refit
    could then not start from them.
    """
    old_state = previous.state
    has_same_nodes = _list_node_types(old_state) == _list_node_types(state)
    if previous.config.features != config.features or not has_same_nodes:
        return state
    old_rows = old_state.find_table_rows(state.keys.columns)
    schema = state.table.schema
    old_table = old_state.table.drop(["key"]).cast(schema.remove(0))

    table = state.table
    uses_old_model = ~state.is_fitted & (old_rows >= 0)
    source_rows = np.where(uses_old_model, len(table) + old_rows, np.arange(len(table)))
    for name in ("model", "nodes"):
        candidates = pa.chunked_array(table[name].chunks + old_table[name].chunks)
        table = table.set_column(schema.get_field_index(name), name, candidates.take(source_rows))

    is_absent = np.array(old_table["model"].is_valid())
    is_absent[old_rows[old_rows >= 0]] = False
    absent_table = _create_absent_rows(old_table.filter(pa.array(is_absent)), schema)
    return replace(state, table=sort_groups(pa.concat_tables([table, absent_table])))


def _list_node_types(state: GroupedState) -> list[tuple[str, pa.DataType]]:
    """Return the name and type of each column of a node, except lists, which Parquet renames."""
    return [
        (node.name, node.type) for node in state.nodes.schema if not pa.types.is_list(node.type)
    ]


def _create_absent_rows(old_rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `old_rows` as unfitted groups without input rows, in a table of `schema`."""
    columns = {field.name: pa.nulls(len(old_rows), field.type) for field in schema}
    columns |= {name: old_rows[name] for name in ("model", "nodes", "key_text")}
    key_fields = list(schema.field("key").type)
    columns["key"] = pa.StructArray.from_arrays(columns["key"].flatten(), fields=key_fields)
    columns["rows"] = np.zeros(len(old_rows), np.int64)
    return pa.table(columns, schema)
