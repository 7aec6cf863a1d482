"""Dispatches `predict` on Python rows, matrices and tables to the fastest correct reader."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sparkkm.core.data.named_rows import (
    convert_row_to_dict,
    extract_attribute_values,
    find_optional_names,
)
from sparkkm.core.data.prediction import INVALID_CLUSTER_ID, Predictor
from sparkkm.core.data.values import (
    convert_named_vectors,
    convert_to_batch,
    convert_to_dense_matrix,
    convert_unnamed_table,
    transform_row,
    transform_scalar_rows,
)


@dataclass(frozen=True)
class ValuePredictor:
    """Predicts the clusters of Python values. Build it once: that takes longer than a prediction.

    Attributes:
        default_predictor: For rows that lack the weight or demand that the constraints read.
        demand_predictor: For rows that have them.
        attribute_columns: The column of each role (id, weight, demand) that can affect a cluster.
    """

    default_predictor: Predictor
    demand_predictor: Predictor
    attribute_columns: Mapping[str, str]

    def predict_row(self, row: Any, optional_names: Collection[str] = ()) -> int | None:
        """Return the cluster id of `row`, or None if it is invalid and that is not an error.

        The columns in `optional_names` are read as null if `row` lacks them.
        """
        columns = self.attribute_columns
        attributes = extract_attribute_values(row, columns) if columns else {}
        has_demand = attributes and attributes.keys() >= columns.keys() - {"id"}
        predictor = self.demand_predictor if has_demand else self.default_predictor
        transformed = transform_row(
            predictor.pipeline, row, predictor.raise_on_invalid, optional_names
        )
        return predictor.predict_transformed_row(transformed, attributes)

    def predict_matrix(self, rows: Any) -> Any:
        """Return the int32 cluster id of each of `rows`: a matrix, a list of rows or a table.

        A row that cannot be assigned gets -1, or raises InputError under handleInvalid="error".
        """
        predictor = self.default_predictor
        pipeline = predictor.pipeline
        if isinstance(rows, list):
            optional_names = find_optional_names(pipeline.schema.columns, rows)
            if self.attribute_columns and convert_row_to_dict(rows[0]) is not None:
                return self._predict_each_row(rows, optional_names)
            if not pipeline.schema.is_vector:
                transform = partial(transform_scalar_rows, pipeline, optional_names=optional_names)
                return predictor.predict_list(rows, transform)
            rows = convert_named_vectors(rows)
        rows = convert_unnamed_table(pipeline, rows)
        vectors = convert_to_dense_matrix(pipeline, rows)
        if vectors is not None:
            return predictor.predict_vectors(vectors)
        return predictor.predict_ids(convert_to_batch(pipeline, rows))

    def _predict_each_row(self, rows: list[Any], optional_names: Collection[str]) -> Any:
        """Predict `rows` one by one, since each may have different constraint attributes."""
        cluster_ids = np.full(len(rows), INVALID_CLUSTER_ID, np.int32)
        for index, row in enumerate(rows):
            cluster_id = self.predict_row(row, optional_names)
            if cluster_id is not None:
                cluster_ids[index] = cluster_id
        return cluster_ids
