"""`render_report`: the job's report for a model and a table, outside the job."""

import html
from collections.abc import Sequence

from sparkkm.core.data.table import TableAdapter, format_extra_alias
from sparkkm.core.engine.coroutines import run_concurrently
from sparkkm.core.preprocessing.columns import CATEGORY, VECTOR, Column
from sparkkm.errors import InputError
from sparkkm.ml.grouped import GroupedClusteringModel
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import require_type
from sparkkm.ml.tables import AnyDataFrame, create_table_adapter
from sparkkm.params import ParamDefinition, parse_column_name, parse_column_names
from sparkkm.report.columns import ProfiledColumns
from sparkkm.report.metrics import ReportMetrics
from sparkkm.report.page import render_page
from sparkkm.report.plot_data import has_map
from sparkkm.report.row_counts import count_imputed_rows
from sparkkm.report.row_labels import collect_labels

_DESCRIBED_COLUMNS = ParamDefinition("describe", parse_column_names, None, "the columns to profile")
_LABEL_COLUMN = ParamDefinition("label", parse_column_name, None, "the column that names a row")


class HtmlReport(str):
    """The HTML of a whole page, which a notebook displays in a frame."""

    def __repr__(self) -> str:
        """Return a short text, since a notebook stores this beside the frame."""
        return f"<sparkkm report: {len(self):,} characters of HTML>"

    def _repr_html_(self) -> str:
        """Return a sandboxed frame, which keeps the page's styles and script from the notebook."""
        return (
            f'<iframe title="sparkkm report" sandbox="allow-scripts" srcdoc="{html.escape(self)}" '
            'style="width: 100%; height: 800px; border: 0; resize: vertical"></iframe>'
        )


def render_report(
    model: ClusteringModel,
    df: AnyDataFrame,
    describe: Sequence[str] | None = None,
    label: str | None = None,
) -> HtmlReport:
    """Return the report of `sparkkm fit` as an HTML string, which also displays in a notebook.

    Args:
        model: A fitted or loaded model.
        df: The rows that the report counts and describes. They need not be the training rows.
        describe: Columns to profile before the features, as with `--describe`.
        label: A column whose text names medoids and typical rows, as with `--label`.
    """
    if isinstance(model, GroupedClusteringModel):
        raise InputError(
            "render_report takes the model of one group, not a GroupedClusteringModel. Pass "
            "model.getModel(key) and that group's rows, or read model.groupSummary."
        )
    require_type(model, ClusteringModel, "render_report takes a sparkkm model")
    core = model.core
    table = create_table_adapter(df)
    described_names = [] if describe is None else _DESCRIBED_COLUMNS.validate_value(describe)
    columns = ProfiledColumns.from_model(core, table, described_names)
    label_columns = () if label is None else (_resolve_label_column(table, label),)
    label_alias = format_extra_alias(len(columns.extra_columns)) if label_columns else None
    has_id_column = core.input.find_id_column(table) is not None
    with core.input.open_dataset(table, columns.extra_columns + label_columns) as dataset:
        metrics = ReportMetrics.from_dataset(core, table, dataset, columns)
        labeling = collect_labels(core.state, label_alias, has_id_column)
        counting = count_imputed_rows(dataset.pipeline)
        row_labels, imputed_count = dataset.run_coroutine(run_concurrently([labeling, counting]))
    extreme_rows = None
    if row_labels is not None:
        model = model.with_core(row_labels.name_medoids(core))
        extreme_rows = None if has_map(core.state) else row_labels.to_extreme_rows(core.state)
    summary = {
        "rows": metrics.input_stats.row_count,
        "invalid_rows": metrics.input_stats.invalid_row_count,
        "imputed_rows": imputed_count,
    }
    return HtmlReport(render_page(model, metrics, summary, extreme_rows))


def _resolve_label_column(table: TableAdapter, label: str) -> Column:
    """Return the column `label` of `table`, to be read as it is, or raise InputError."""
    name = _LABEL_COLUMN.validate_value(label)
    field = table.get_field(name)
    if field.kind in (None, VECTOR) and not field.is_all_null:
        raise InputError(
            f"label is '{name}', a column of type {field.type_name}. Name a column of text, "
            "numbers or times."
        )
    return Column(name, CATEGORY, is_forced_category=True)
