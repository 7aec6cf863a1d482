"""The input columns of a model, and the original features that they expand to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from sparkkm.core.kernels.arrays import Floats, Ints, Matrix, to_dense
from sparkkm.core.preprocessing.columns import CATEGORY, VECTOR, Column
from sparkkm.core.preprocessing.json_arrays import decode_indices, encode_array
from sparkkm.core.preprocessing.vectors import VectorShape, select_sparse_features


@dataclass(frozen=True)
class FeatureSchema:
    """Maps input columns to original features, and selects the used features of sparse vectors.

    Attributes:
        columns: Either one vector column, or any number of scalar columns.
        shape: The length and storage of a vector column. None for scalar columns, and before the
            first pass over a vector column.
        nonzero_features: For sparse vectors, the sorted indices of the features that are nonzero
            in any training row. These are the used features. None if all features are used.
    """

    columns: tuple[Column, ...]
    shape: VectorShape | None = None
    nonzero_features: Ints | None = None

    @cached_property
    def is_vector(self) -> bool:
        """Whether the input is one Vector or array column, as opposed to scalar columns."""
        return self.columns[0].kind == VECTOR

    @property
    def is_sparse(self) -> bool:
        """Whether rows are stored as a CSR matrix."""
        return self.shape is not None and self.shape.is_sparse

    @cached_property
    def feature_slices(self) -> list[slice]:
        """The range of features of each scalar column: one for each category, or else just one."""
        counts = [
            len(column.categories) if column.kind == CATEGORY else 1 for column in self.columns
        ]
        stops = np.cumsum(counts).tolist()
        return [slice(stop - count, stop) for stop, count in zip(stops, counts, strict=True)]

    @property
    def feature_count(self) -> int:
        """The number of features after one-hot encoding, or the length of a vector."""
        return self.shape.feature_count if self.shape else self.feature_slices[-1].stop

    @property
    def used_feature_count(self) -> int:
        """The number of `nonzero_features` for sparse vectors, and otherwise `feature_count`."""
        return self.feature_count if self.nonzero_features is None else len(self.nonzero_features)

    def get_feature_names(self) -> list[str]:
        """Return the name of each one-hot encoded feature: "age", "city=Lyon" or "features[3]"."""
        if self.is_vector:
            return [f"{self.columns[0].name}[{index}]" for index in range(self.feature_count)]
        names = []
        for column in self.columns:
            indicator_names = [f"{column.name}={category}" for category in column.categories]
            names += indicator_names or [column.name]
        return names

    def get_used_feature_names(self) -> list[str]:
        """Return the feature names, restricted to `nonzero_features` for sparse vectors."""
        if self.nonzero_features is None:
            return self.get_feature_names()
        return [f"{self.columns[0].name}[{index}]" for index in self.nonzero_features]

    def get_used_feature_kinds(self) -> list[str]:
        """Return the `Column.kind` of the column that each used feature comes from."""
        if self.is_vector:
            return [VECTOR] * self.used_feature_count
        return [column.kind for column in self.columns for _ in column.categories or [None]]

    def select_features(self, points: Matrix) -> Floats:
        """Return `points`, of shape (n, feature_count), as a dense matrix of the used features.

        For sparse vectors, an additional last feature holds the norm of all unused features.
        """
        if self.nonzero_features is None:
            return to_dense(points)
        return to_dense(
            select_sparse_features(scipy.sparse.csr_array(points), self.nonzero_features)
        )

    def expand_features(self, points: Floats) -> Matrix:
        """Invert `select_features`. For sparse vectors the result is a CSR matrix."""
        if self.nonzero_features is None:
            return points
        selected = scipy.sparse.csr_array(points[:, :-1])
        feature_indices = self.nonzero_features[selected.indices]
        return scipy.sparse.csr_array(
            (selected.data, feature_indices, selected.indptr), (len(points), self.feature_count)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the columns, their reading rules and the vector shape as JSON values."""
        columns = self.columns
        return {
            "columns": [[column.name, column.kind, column.categories] for column in columns],
            "wallClocks": [column.name for column in columns if column.is_timezone_naive],
            "exactColumns": [column.name for column in columns if column.skip_normalization],
            "declaredColumns": [column.name for column in columns if column.is_forced_category],
            "timeZones": [
                [column.name, column.time_zone] for column in columns if column.time_zone
            ],
            "levels": [[column.name, column.levels] for column in columns if column.levels],
            "missing": columns[0].missing_values,
            "matrixWidth": columns[0].matrix_width,
            "shape": self.shape and [self.shape.feature_count, self.shape.is_sparse],
            "active": encode_array(self.nonzero_features),
        }

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "FeatureSchema":
        """Return the schema that `to_dict` stored. Other keys of `stored` are ignored."""
        time_zones = dict(stored["timeZones"])
        levels = dict(stored["levels"])
        columns = tuple(
            Column(
                name=name,
                kind=kind,
                categories=tuple(categories),
                is_timezone_naive=name in stored["wallClocks"],
                skip_normalization=name in stored["exactColumns"],
                is_forced_category=name in stored["declaredColumns"],
                missing_values=tuple(stored["missing"]),
                time_zone=time_zones.get(name),
                levels=tuple(levels.get(name, ())),
                matrix_width=stored["matrixWidth"],
            )
            for name, kind, categories in stored["columns"]
        )
        shape = VectorShape(*stored["shape"]) if stored["shape"] else None
        return FeatureSchema(columns, shape, decode_indices(stored["active"]))
