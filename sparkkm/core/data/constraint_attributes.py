"""Reads the attributes that constraints need: each row's key, demand, capacity and candidacy.

Rows with equal keys form a must-link group, which is assigned to one cluster. Models store keys, so
the hash values must not change.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparkkm.core.data.id_text import format_ids
from sparkkm.core.kernels.arrays import Floats, Hashes, Matrix
from sparkkm.core.kernels.block import ConstraintAttributes
from sparkkm.core.kernels.hashing import combine_hashes, hash_rows, hash_strings
from sparkkm.core.preprocessing.categories import format_category
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.vectors import to_float_array

_NUMERIC_ROLES = ("weight", "demand", "capacity", "candidate")
# An array for each numeric role that the input has, and under "id" the hashes of the ids.
AttributeValues: TypeAlias = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class AttributeReader:
    """Derives `ConstraintAttributes` from input columns. An absent column has a default value.

    Attributes:
        uses_id: Whether a row's key includes its id, so that equal rows can be separated.
        uses_weight_and_demand: Whether the key includes the weight and the demand. The row's
            cluster then depends on them.
        demand_is_weight: Whether the demand is the weight. Otherwise it is the demand column, or 1.
    """

    uses_id: bool = False
    uses_weight_and_demand: bool = False
    demand_is_weight: bool = False

    def extract_values(self, batch: pa.RecordBatch) -> AttributeValues:
        """Convert the attribute columns of `batch`, which are named by role, to arrays."""
        names = batch.schema.names
        values: AttributeValues = {
            role: to_float_array(batch[role]) for role in _NUMERIC_ROLES if role in names
        }
        if self.uses_id and "id" in names:
            values["id"] = hash_ids(batch["id"])
        return values

    def read_attributes(
        self, pipeline: FeaturePipeline, values: AttributeValues, features: Matrix, weights: Floats
    ) -> ConstraintAttributes:
        """Return the must-link key, demand, capacity and candidate flag of each valid row.

        Args:
            pipeline: The pipeline that encoded the rows.
            values: The result of `extract_values`, restricted to the valid rows.
            features: The encoded features before scaling. Keys are hashes of these, because scaled
                values may round differently on another processor.
            weights: The weight of each row.
        """

        def get_values(role: str, default: float) -> Floats:
            return values[role] if role in values else np.full(len(weights), default)

        demands = weights if self.demand_is_weight else get_values("demand", 1)
        keys = hash_rows(
            pipeline.encoder.reorder_features(features), pipeline.schema.nonzero_features
        )
        if "id" in values:
            keys = combine_hashes(keys, values["id"])
        if self.uses_weight_and_demand:
            keys = combine_hashes(keys, hash_rows(np.column_stack([weights, demands])))
        is_candidate = np.abs(get_values("candidate", 1)) > 0  # false for NaN
        return ConstraintAttributes(keys, demands, get_values("capacity", np.nan), is_candidate)


def hash_id(text: str) -> Hashes:
    """Return the hash of one id, given as text, with shape (1,)."""
    encoded = text.encode()
    return hash_strings(np.frombuffer(encoded, np.uint8), np.array([0, len(encoded)]))


def hash_ids(ids: pa.Array) -> Hashes:
    """Hash `ids` by their text, so that the hashes do not depend on the column's type."""
    texts = format_ids(ids, format_category).fill_null("")
    _, offset_buffer, text_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return hash_strings(np.frombuffer(text_buffer or b"", np.uint8), offsets)
