"""Identification of the numeric features, within one pipeline and across a refit."""

from dataclasses import dataclass

import numpy as np

from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.preprocessing.columns import CATEGORY
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.schema import FeatureSchema

# A lowercase column name, or an index into a vector column.
FeatureKey = str | int


@dataclass(frozen=True)
class PreviousPipeline:
    """The pipeline of the model that a refit replaces, with that model's `scaling` and `k`."""

    pipeline: FeaturePipeline
    scaling: str
    k: int


def get_numeric_features(schema: FeatureSchema) -> Ints:
    """Return the indices of the features that are not one-hot indicators of a category."""
    return np.flatnonzero([kind != CATEGORY for kind in schema.get_used_feature_kinds()])


def get_numeric_keys(schema: FeatureSchema) -> list[FeatureKey]:
    """Return a key for each numeric feature that does not depend on the order of the columns."""
    if schema.is_vector:
        return list(range(schema.used_feature_count))
    return [column.name.lower() for column in schema.columns if column.kind != CATEGORY]


def index_numeric_features(schema: FeatureSchema) -> dict[FeatureKey, int]:
    """Map each key of `get_numeric_keys` to its index among the one-hot encoded features."""
    return dict(zip(get_numeric_keys(schema), get_numeric_features(schema).tolist(), strict=True))
