"""The interface through which fit results and models see their size and capacity constraints.

`sparkkm.core.constraints` implements it in a higher layer.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from sparkkm.core.assigners import Assigner
from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.kernels.arrays import Floats, Ints


@dataclass(frozen=True)
class FittedConstraints(ABC):
    """What a constrained fit produces besides its centers.

    Attributes:
        reader: Reads the attributes of a row that its cluster may depend on.
        loads: The total demand of each cluster, shape (k,). Under size constraints it is the size.
        capacities: The maximum load of each cluster, shape (k,).
        overridden_row_count: The number of training rows whose cluster is decided by their hash,
            through an override or a tie-break, and not by the prices.
    """

    reader: AttributeReader
    loads: Floats
    capacities: Floats
    overridden_row_count: int

    @property
    @abstractmethod
    def requires_attributes(self) -> bool:
        """Whether the training rows may violate the constraints if assigned by features alone."""

    @abstractmethod
    def create_assigner(
        self, measure: DistanceMeasure, centers: Floats, clusters: Ints | None = None
    ) -> Assigner:
        """Return the assigner under which the training rows satisfy the constraints.

        Args:
            measure: The model's distance measure.
            centers: The centers, in the order of the assigner's labels.
            clusters: The index that each of `centers` had in the fit, if they were reordered.
        """

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a saved model stores under "limits"."""
