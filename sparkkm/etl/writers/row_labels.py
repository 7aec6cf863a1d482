"""The scan for the rows that `--report-rows` and `--label` name: extreme rows and medoids.

It streams the input, so that the labels are never cached beside the features.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from sparkkm.core.data.arrow import normalize_array, resolve_column_path, select_column
from sparkkm.etl.rows import Batches
from sparkkm.etl.rows_table import RowsTable
from sparkkm.etl.value_text import format_values
from sparkkm.report.row_labels import RowLabels

if TYPE_CHECKING:  # executors import this module, and need no model
    from sparkkm.core.model import FittedModel


def collect_row_labels(model: "FittedModel", table: RowsTable, label_column: str) -> RowLabels:
    """Return the `label_column` text of the extreme rows and the medoids of `model`."""
    id_column = model.input.find_id_column(table) if model.state.has_medoids else None
    label_path = resolve_column_path(table.rows.schema, label_column)
    id_path = resolve_column_path(table.rows.schema, id_column) if id_column else []
    output_columns = model.output_columns
    input_names = dict.fromkeys([label_path[0], *id_path[:1]])
    column_names = [output_columns["cluster"], output_columns["distance"], *input_names]
    empty_labels = RowLabels.from_state(model.state, bool(id_column))
    task = partial(_collect_partition, empty_labels, label_path, id_path, table.time_zone)
    partitions = model.transform(table, keep_skipped=True).map_partitions(task, column_names)
    return reduce(RowLabels.merge, partitions, empty_labels)


def _collect_partition(
    empty_labels: RowLabels,
    label_path: Sequence[str],
    id_path: Sequence[str],
    time_zone: str,
    batches: Batches,
) -> RowLabels:
    """Return the labels in `batches`, whose first columns are the cluster and the distance."""
    row_labels = empty_labels.create_empty()
    for batch in batches:
        labels = format_values(select_column(batch, label_path), time_zone)
        ids = normalize_array(select_column(batch, id_path)) if id_path else None
        row_labels.add_rows(batch.column(0), batch.column(1), labels, ids)
    return row_labels
