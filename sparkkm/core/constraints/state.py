"""The state that a constrained fit stores in its model."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkkm.core.constraints.assigner import ConstrainedAssigner
from sparkkm.core.constraints.dual_solution import AssignmentCost, AssignmentOverrides, DualSolution
from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.fitted_constraints import FittedConstraints
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.preprocessing.json_arrays import decode_floats, decode_indices, encode_array


@dataclass(frozen=True)
class ConstraintState(FittedConstraints):
    """Constraints that are enforced by the prices and overrides of `dual_solution`."""

    dual_solution: DualSolution

    @property
    def requires_attributes(self) -> bool:
        """Whether the features alone cannot reproduce the cluster of every training row.

        A row's cluster may also depend on its key (a hash that may include its id), its weight or
        its demand.
        """
        assignment_cost = self.dual_solution.assignment_cost
        return self.overridden_row_count > 0 or assignment_cost.uses_row_weight_per_demand

    def create_assigner(
        self, measure: DistanceMeasure, centers: Floats, clusters: Ints | None = None
    ) -> ConstrainedAssigner:
        """Return the assigner for `centers`, which are those of `clusters` if that is given."""
        if clusters is None:
            return ConstrainedAssigner(measure, centers, self.dual_solution)
        return ConstrainedAssigner(measure, centers, self.dual_solution.select_clusters(clusters))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a saved model stores under "limits"."""
        dual_solution = self.dual_solution
        assignment_cost = dual_solution.assignment_cost
        row_hash_bytes = dual_solution.overrides.keys.astype("<u8").tobytes()
        return {
            "tariff": {
                "by_length": assignment_cost.cost_is_distance,
                "reach": assignment_cost.outlier_threshold,
                "usual_rate": assignment_cost.mean_weight_per_demand,
                "own_rates": assignment_cost.uses_row_weight_per_demand,
                "jitter": assignment_cost.tie_break_scale,
            },
            "reader": {
                "by_id": self.reader.uses_id,
                "by_amounts": self.reader.uses_weight_and_demand,
                "demand_is_weight": self.reader.demand_is_weight,
            },
            "prices": encode_array(dual_solution.prices),
            "tieBreakSeeds": encode_array(dual_solution.tie_break_seeds),
            "loads": encode_array(self.loads),
            "capacities": encode_array(self.capacities),
            "pinnedKeys": base64.b64encode(row_hash_bytes).decode(),
            "pinnedNodes": encode_array(dual_solution.overrides.labels),
            "unpricedRows": self.overridden_row_count,
        }

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "ConstraintState":
        """Invert `to_dict`. The caller must have validated the types and lengths in `stored`."""
        row_hashes = np.frombuffer(base64.b64decode(stored["pinnedKeys"]), "<u8").astype(np.uint64)
        dual_solution = DualSolution(
            assignment_cost=AssignmentCost(
                cost_is_distance=stored["tariff"]["by_length"],
                outlier_threshold=stored["tariff"]["reach"],
                mean_weight_per_demand=stored["tariff"]["usual_rate"],
                uses_row_weight_per_demand=stored["tariff"]["own_rates"],
                tie_break_scale=stored["tariff"]["jitter"],
            ),
            prices=decode_floats(stored["prices"]),
            tie_break_seeds=decode_indices(stored["tieBreakSeeds"]),
            overrides=AssignmentOverrides(
                keys=row_hashes, labels=decode_indices(stored["pinnedNodes"])
            ),
        )
        return ConstraintState(
            dual_solution=dual_solution,
            reader=AttributeReader(
                uses_id=stored["reader"]["by_id"],
                uses_weight_and_demand=stored["reader"]["by_amounts"],
                demand_is_weight=stored["reader"]["demand_is_weight"],
            ),
            loads=decode_floats(stored["loads"]),
            capacities=decode_floats(stored["capacities"]),
            overridden_row_count=stored["unpricedRows"],
        )
