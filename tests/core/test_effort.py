"""The Param `effort`, which trades the time of a search for the cost of its result."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.cluster import KMeans as ScikitKMeans

from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids, load
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.kmeans.hartigan.search import HartiganSearch
from tests.helpers import compute_inertia, get_centers, make_blobs, make_vector_frame

ROWS = np.random.default_rng(0).lognormal(size=(600, 3))


@pytest.mark.parametrize("estimator_type", [KMeans, BisectingKMeans, KMedoids])
@pytest.mark.parametrize("distance", ["euclidean", "manhattan"])
def test_fit_effort_zero_gives_k_clusters_at_higher_cost_than_default(estimator_type, distance):
    df = make_vector_frame(ROWS)
    quick = estimator_type(k=15, distanceMeasure=distance, effort=0).fit(df)
    default = estimator_type(k=15, distanceMeasure=distance).fit(df)
    assert len(quick.clusterIds) == 15
    assert default.summary.trainingCost < quick.summary.trainingCost
    assert quick.summary.trainingCost < 1.25 * default.summary.trainingCost


def test_fit_effort_zero_costs_less_than_one_scikit_learn_run_on_average():
    df = make_vector_frame(ROWS)
    costs = [
        compute_inertia(ROWS, get_centers(KMeans(k=15, effort=0, seed=seed).fit(df)))
        for seed in range(8)
    ]
    peer_costs = [ScikitKMeans(15, random_state=seed).fit(ROWS).inertia_ for seed in range(8)]
    assert np.mean(costs) < np.mean(peer_costs)


@pytest.fixture
def count_trials(monkeypatch):
    """Return a function that fits `KMeans(**params)` to `rows`, and counts the search's trials."""
    run_trial = HartiganSearch._run_trial
    calls = []

    def record_trial(*arguments):
        calls.append(None)
        return run_trial(*arguments)

    def fit_and_count(rows, **params):
        calls.clear()
        KMeans(**params).fit(rows)
        return len(calls)

    monkeypatch.setattr(HartiganSearch, "_run_trial", record_trial)
    return fit_and_count


def test_fit_trial_count_grows_with_effort_and_with_k(count_trials):
    cases = [(3, 0), (3, 1), (10, 1), (10, 4)]
    trial_counts = [count_trials(ROWS, k=k, effort=effort) for k, effort in cases]
    assert trial_counts[0] == 0
    assert (np.diff(trial_counts) > 0).all()


def test_fit_large_sparse_input_makes_trials_at_any_positive_effort(count_trials, set_tuning):
    set_tuning(SamplingTuning(default_rows=100, rows_per_cluster=10))
    rows = sparse.random(600, 50, density=0.1, format="csr", random_state=0)
    assert count_trials(rows, k=5, effort=0) == 0
    assert count_trials(rows, k=5, effort=0.1) > 0


def test_fit_separated_clusters_of_many_features_stops_after_few_trials(count_trials):
    rows = make_blobs(8000, 40, 64, spread=10)
    trial_counts = [count_trials(rows, k=40, effort=effort) for effort in (1, 4)]
    assert 0 < trial_counts[0] <= 5 < trial_counts[1]


def test_effort_is_saved_with_model(tmp_path):
    KMeans(k=2, effort=0.5).fit(make_vector_frame(ROWS)).save(str(tmp_path / "model"))
    assert load(str(tmp_path / "model")).getEffort() == 0.5


@pytest.mark.parametrize("effort", [-1, float("nan"), float("inf"), "high"])
def test_effort_invalid_value_raises_error_that_names_it(effort):
    with pytest.raises((InputError, TypeError), match="effort"):
        KMeans(effort=effort).fit(make_vector_frame(ROWS))
