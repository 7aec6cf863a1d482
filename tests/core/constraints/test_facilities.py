"""k-medoids as facility location: candidates, fixed medoids, capacityCol and maxDistance."""

import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sparkkm import KMedoids, choose_k
from tests.core.constraints.helpers import compute_loads, compute_optimal_cost, predict_labels
from tests.helpers import make_frame, make_vector_frame

COLUMN_PARAMS = {
    "featuresCols": ["x", "y"],
    "idCol": "id",
    "weightCol": "weight",
    "scaling": "none",
}
# More than any distance, so that the reference minimizes the weight of the outliers first.
OUTLIER_PENALTY = 1e4


def make_locations(seed, row_count=14):
    """Return random locations, of which those with an odd id are candidates."""
    rng = np.random.default_rng(seed)
    return make_frame(
        x=rng.random(row_count) * 100,
        y=rng.random(row_count) * 100,
        id=range(row_count),
        weight=rng.integers(0, 9, row_count),
        demand=rng.integers(1, 9, row_count),
        capacity=rng.integers(15, 40, row_count),
        allowed=np.arange(row_count) % 2 == 1,
    )


@pytest.mark.parametrize(("seed", "max_distance"), [(0, None), (1, 45), (2, 45)])
def test_kmedoids_all_constraints_together_match_brute_force(seed, max_distance):
    df = make_locations(seed)
    threshold = max_distance or np.inf
    distances = cdist(df[["x", "y"]], df[["x", "y"]], "cityblock")
    costs = (distances + OUTLIER_PENALTY * (distances > threshold)) * df[["weight"]].to_numpy()
    medoid_sets = [[0, *others] for others in itertools.combinations(range(1, 14, 2), 2)]
    optima = [
        compute_optimal_cost(costs[:, medoids], df.demand, 0, df.capacity[medoids], integral=True)
        for medoids in medoid_sets
    ]
    model = KMedoids(
        k=3,
        fixedIds=[0],
        candidateCol="allowed",
        capacityCol="capacity",
        demandCol="demand",
        maxDistance=max_distance,
        outlierCol="is_outlier",
        distanceCol="distance",
        **COLUMN_PARAMS,
    ).fit(df)
    output = model.transform(df)
    summary = model.summary
    expected = min(optimum for optimum in optima if optimum is not None)
    assert summary.trainingCost + OUTLIER_PENALTY * summary.outlierWeight == pytest.approx(expected)
    assert (compute_loads(model, df, df.demand) <= df.capacity[model.medoidIds]).all()
    assert summary.clusterCapacities == df.capacity[model.medoidIds].tolist()
    assert output.is_outlier.equals(output.distance > threshold)
    assert output.weight[output.is_outlier].sum() == summary.outlierWeight


@pytest.mark.parametrize("seed", range(3))
def test_kmedoids_candidates_and_max_distance_match_brute_force(seed):
    df = make_locations(seed, 30)
    table = cdist(df[["x", "y"]], df[["x", "y"]], "cityblock")
    medoid_sets = itertools.combinations(range(1, 30, 2), 3)
    nearest = (table[:, medoids].min(axis=1) for medoids in medoid_sets)
    expected = min(
        (df.weight[distances > 30].sum(), df.weight @ distances) for distances in nearest
    )
    summary = KMedoids(k=3, candidateCol="allowed", maxDistance=30, **COLUMN_PARAMS).fit(df).summary
    assert (summary.outlierWeight, summary.trainingCost) == pytest.approx(expected)


@pytest.mark.parametrize("size_params", [{}, {"maxSize": 0.21}])
@pytest.mark.parametrize("candidate_fraction", [0.02, 0.5])
@pytest.mark.long
def test_refit_partial_sample_chooses_only_candidates(
    partial_samples, size_params, candidate_fraction
):
    df = make_locations(0, 3000).assign(allowed=lambda df: df.x > 100 * (1 - candidate_fraction))
    estimator = KMedoids(k=5, candidateCol="allowed", fixedIds=[1], **COLUMN_PARAMS, **size_params)
    previous = estimator.fit(df)
    new_df = df[~df.id.isin(set(previous.medoidIds) - {1})]
    refitted = estimator.refit(new_df, previous)
    for model, rows in ((previous, df), (refitted, new_df)):
        assert set(model.medoidIds) - set(rows.id[rows.allowed]) == {1}
        max_size = size_params.get("maxSize", 1) * len(rows)
        assert np.bincount(predict_labels(model, rows)).max() <= max_size


def test_choose_k_few_candidates_omits_larger_k():
    df = make_vector_frame([0, 1, 5, 6], allowed=[True, True, True, False])
    choice = choose_k(KMedoids(candidateCol="allowed"), df, [2, 3, 4])
    assert [row["k"] for row in choice.table] == [2, 3]
