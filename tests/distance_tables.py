"""Random facility location problems with distance tables, and their exact solutions."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import milp
from scipy.spatial.distance import cdist


class Problem(NamedTuple):
    """Input rows with `id`, `weight`, `demand`, `x` and `y`, and distances by origin and site."""

    rows: pd.DataFrame
    table: pd.DataFrame

    def to_pairs(self):
        """Return the table as (origin, site, distance) rows, without the missing pairs."""
        pairs = self.table.rename_axis("origin").reset_index()
        return pairs.melt("origin", var_name="site", value_name="distance").dropna()

    def look_up_distances(self, model, scored):
        """Return the table's distance from each row of `scored` to its cluster's medoid."""
        medoid_ids = model.medoidIds
        pairs = zip(scored["id"], scored["prediction"], strict=True)
        return np.array([self.table.loc[origin, medoid_ids[label]] for origin, label in pairs])


def make_problem(seed, row_count, site_count=None, is_spatial=False, missing_fraction=0.0):
    """Return a problem whose first `site_count` rows are sites, with an asymmetric table.

    Distances are uniform noise, even on the diagonal, or if `is_spatial`, Euclidean distances with
    a random detour for each direction.
    """
    rng = np.random.default_rng(seed)
    site_count = site_count or row_count
    points = rng.uniform(0, 100, (row_count, 2))
    distances = rng.uniform(1, 100, (row_count, site_count))
    if is_spatial:
        distances = cdist(points, points[:site_count]) * (1 + distances / 200)
    is_missing = rng.random(distances.shape) < missing_fraction
    np.fill_diagonal(is_missing, False)
    distances[is_missing] = np.nan
    ids = [f"town {index}" for index in range(row_count)]
    columns = {"weight": rng.uniform(1, 5, row_count), "demand": rng.integers(1, 8, row_count)}
    rows = pd.DataFrame({"id": ids, **columns, "x": points[:, 0], "y": points[:, 1]})
    return Problem(rows, pd.DataFrame(distances, ids, ids[:site_count]))


def solve_exactly(costs, k, demands=None, capacities=None):
    """Return the least cost of `k` columns of `costs` by SciPy's MILP, or None if infeasible.

    Each row takes one open column whose cost is not NaN, within the columns' `capacities`.
    """
    row_count, site_count = costs.shape
    sites = sparse.eye(site_count)

    def join_blocks(assignments, openings):
        return sparse.hstack([sparse.coo_array(assignments), sparse.coo_array(openings)])

    row_sums = sparse.kron(sparse.eye(row_count), np.ones((1, site_count)))
    constraints = [
        (join_blocks(row_sums, np.zeros((row_count, site_count))), 1, 1),
        (join_blocks(np.zeros((1, costs.size)), np.ones((1, site_count))), k, k),
        (join_blocks(sparse.eye(costs.size), -sparse.vstack([sites] * row_count)), -np.inf, 0),
    ]
    if capacities is not None:
        loads = sparse.kron(np.array([demands], float), sites)
        limits = np.diag(np.broadcast_to(capacities, site_count).astype(float))
        constraints.append((join_blocks(loads, -limits), -np.inf, 0))
    upper_bounds = np.append(~np.isnan(costs.ravel()), np.ones(site_count))
    return milp(
        np.append(np.nan_to_num(costs.ravel()), np.zeros(site_count)),
        constraints=constraints,
        integrality=1,
        bounds=(0, upper_bounds),
        options={"mip_rel_gap": 0},
    ).fun
