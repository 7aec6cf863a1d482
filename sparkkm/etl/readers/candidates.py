"""`--candidates`: a SQL condition on the input's columns that selects the possible medoids."""

from sparkkm.core.data.table import resolve_column_name
from sparkkm.etl.conditions.evaluation import add_condition_column
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.rows import Rows


def add_candidate_column(engine: Engine, rows: Rows, condition: str | None) -> Rows:
    """Return `rows` with the boolean SQL `condition` as a column, unless it names one already.

    The column's name is the condition itself, so that the model's `candidateCol` records it.
    """
    if not condition or resolve_column_name(rows.schema.names, condition):
        return rows
    return add_condition_column(engine, rows, condition, "--candidates")
