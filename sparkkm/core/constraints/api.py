"""Everything that other packages may import from `sparkkm.core.constraints`.

Layers below this package use the interface in `sparkkm.core.fitted_constraints` instead.
"""

from sparkkm.core.constraints.assigner import ConstrainedAssigner
from sparkkm.core.constraints.bootstrap import cluster_bootstrap_sample
from sparkkm.core.constraints.dual_solution import WEIGHT_PER_DEMAND_RANGE
from sparkkm.core.constraints.fit import ConstrainedAlgorithm, ConstrainedFitTuning
from sparkkm.core.constraints.problem_builder import create_attribute_reader
from sparkkm.core.constraints.state import ConstraintState

__all__ = [
    "WEIGHT_PER_DEMAND_RANGE",
    "ConstrainedAlgorithm",
    "ConstrainedAssigner",
    "ConstrainedFitTuning",
    "ConstraintState",
    "cluster_bootstrap_sample",
    "create_attribute_reader",
]
