"""The SELECT statement that is equivalent to a model's `transform`."""

from collections.abc import Callable, Mapping

from sparkkm.core.assigners import TreeAssigner
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.errors import InputError
from sparkkm.sql.assigners import build_assignment
from sparkkm.sql.distances import convert_to_distance
from sparkkm.sql.encoding import RowEncoder
from sparkkm.sql.expressions import Sql, build_case
from sparkkm.sql.query import Query
from sparkkm.sql.scores import build_anomaly_score, build_membership

# Each center has a term for each feature. Beyond these limits, planning can take a minute.
MAX_TERMS = 5000
MAX_CENTERS = 1000


def build_select_statement(
    predictor: Predictor,
    table: str,
    dialect: str,
    output_columns: Mapping[str, str],
    role_columns: Mapping[str, str],
    drop_invalid: bool,
) -> str:
    """Return a SELECT of all columns of `table` and the predictions of `predictor`.

    Args:
        predictor: The model. InputError is raised if SQL cannot express it.
        table: The name of the input table, as a query in `dialect` would write it.
        dialect: A key of `DIALECTS`.
        output_columns: The column name for any output field except "nearest".
        role_columns: The table's "weight" and "demand" columns, for a model with constraints.
        drop_invalid: Whether invalid rows are filtered out. Otherwise their predictions are null,
            or they fail the query if `predictor.raise_on_invalid`.
    """
    query = Query(dialect)
    _check_model_is_supported(query, predictor)
    row = RowEncoder(query, predictor.pipeline).encode_row()
    assignment = build_assignment(query, predictor, row.features, role_columns)
    cluster_id = assignment.cluster_id
    distance = convert_to_distance(query, predictor.pipeline.measure, assignment.reduced_distance)
    field_builders: dict[str, Callable[[], Sql]] = {
        "cluster": lambda: query.fill_template("CAST(x AS INT)", x=cluster_id),
        "distance": lambda: distance,
        "outlier": lambda: query.fill_template(
            "x > threshold", x=distance, threshold=float(predictor.outlier_threshold)
        ),
        "name": lambda: build_case(
            zip(predictor.cluster_ids.tolist(), predictor.cluster_names, strict=True),
            subject=cluster_id,
        ),
        "membership": lambda: build_membership(query, predictor.pipeline.measure, assignment),
        "anomaly_score": lambda: build_anomaly_score(query, predictor, cluster_id, distance),
    }
    is_valid = query.fill_template("x IS NULL", x=row.error_message)
    outputs = {}
    for field, name in output_columns.items():
        if_invalid = None
        if field == "cluster" and predictor.raise_on_invalid:
            if_invalid = query.fill_template(query.dialect.raise_error, x=row.error_message)
        value = build_case([(is_valid.copy(), field_builders[field]())], if_invalid)
        outputs[name] = query.define_value(field, value)
    return query.render_statement(table, outputs, is_valid if drop_invalid else None)


def _check_model_is_supported(query: Query, predictor: Predictor) -> None:
    """Raise InputError for a registered distance, sparse vectors, or too many centers or terms."""
    pipeline = predictor.pipeline
    if not isinstance(pipeline.measure, CentroidMeasure):
        raise query.create_unsupported_error(
            f"distanceMeasure='{pipeline.measure.name}', which is a distance written in Python"
        )
    if pipeline.schema.is_sparse:
        raise query.create_unsupported_error("sparse vectors. Use transform")
    assigner = predictor.assigner
    centers = assigner.centers if isinstance(assigner, TreeAssigner) else predictor.centers.points
    if len(centers) > MAX_CENTERS or centers.size > MAX_TERMS:
        raise InputError(
            f"The query would be too large to run: it would compare each row with {len(centers):,} "
            f"centers in {centers.shape[1]:,} features, and the limits are {MAX_CENTERS:,} centers "
            f"and {MAX_TERMS:,} centers x features. Use transform, or `sparkkm predict`."
        )
