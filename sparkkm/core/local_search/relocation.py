"""Moving the centers of empty or useless clusters onto rows."""

import numpy as np

from sparkkm.core.kernels.arrays import Floats, Ints, Matrix, to_dense


def find_costliest_rows(row_costs: Floats, count: int) -> Ints:
    """Return the indices of the `count` highest `row_costs`, descending. Ties keep their order."""
    return np.argsort(-row_costs, kind="stable")[:count]


def relocate_centers(centers: Floats, clusters: Ints, rows: Matrix) -> Floats:
    """Return a copy of `centers` in which the center of `clusters[i]` is `rows[i]`.

    If there are fewer `rows` than `clusters`, the remaining clusters keep their centers.
    """
    relocated = centers.copy()
    relocated[clusters[: rows.shape[0]]] = to_dense(rows)
    return relocated
