"""The sample on which the searches run."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from sparkkm import BisectingKMeans, KMeans, KMedoids
from sparkkm.core.data.sampling import SamplingTuning
from tests.helpers import make_blobs, make_frame, make_vector_frame


def fit_and_get_sample(rows, k):
    """Fit k-means to `rows`, and return the `Block` of sampled rows."""
    return KMeans(k=k).fit(make_vector_frame(rows)).summary.training.sample.rows


def test_sample_of_heavy_tailed_rows_favors_tails_before_search(small_sample, caplog):
    caplog.set_level("INFO", "sparkkm")
    rows = np.random.default_rng(0).lognormal(0, 1.5, (100_000, 4))
    sample = fit_and_get_sample(rows, k=5)
    farthest = rows[np.argsort(-np.linalg.norm(rows, axis=1))[:20]]
    assert np.isin(farthest[:, 0], sample.values[:, 0]).mean() > 0.8  # 0.02 for a uniform sample
    assert sample.sampling_weights.sum() == pytest.approx(100_000, rel=0.1)
    assert caplog.text.count("search:") == 1


def test_sample_of_light_tailed_rows_is_uniform(small_sample):
    sample = fit_and_get_sample(make_blobs(20_000, 1, 4), k=5)
    assert np.ptp(sample.sampling_weights) == 0


def test_sample_with_heavily_duplicated_row_has_its_exact_count(small_sample):
    rows = np.concatenate([make_blobs(20_000, 3), np.full((15_000, 2), 7.0)])
    sample = fit_and_get_sample(rows, k=3)
    assert sample.sampling_weights[(sample.values == 7).all(axis=1)].tolist() == [15_000]
    assert sample.sampling_weights.sum() == pytest.approx(35_000, rel=0.1)


@pytest.mark.parametrize("estimator", [KMeans, BisectingKMeans, KMedoids])
@pytest.mark.parametrize("seed", range(3))
def test_fit_with_rare_distant_group_gives_it_a_cluster(small_sample, estimator, seed):
    rows = np.concatenate([make_blobs(60_000, 3, seed=seed), make_blobs(4, 1, spread=0) + 1e5])
    sizes = estimator(k=4, seed=seed).fit(make_vector_frame(rows)).summary.clusterSizes
    assert sizes[-1] == 4
    assert min(sizes[:-1]) > 19_000


@pytest.mark.parametrize("method", ["swap", "alternate"])
@pytest.mark.long
def test_kmedoids_with_distant_rows_makes_each_a_medoid(method):
    rows = [*np.arange(200_000) / 200_000, *1e6 * np.arange(1, 31)]
    model = KMedoids(k=31, method=method).fit(make_vector_frame(rows))
    assert model.summary.trainingCost == pytest.approx(50_000, rel=1e-6)


@pytest.mark.parametrize(
    ("max_elements", "max_rows", "expected_size"),
    [(300, 2000, 100), (1500, 2000, 500), (9000, 2000, 1000), (9000, 400, 400)],
)
def test_sample_of_sparse_rows_grows_to_limits_on_stored_values_and_rows(
    set_tuning, max_elements, max_rows, expected_size
):
    limits = {"max_sparse_elements": max_elements, "max_enlarged_sparse_rows": max_rows}
    set_tuning(SamplingTuning(max_sparse_rows=100, **limits))
    rng = np.random.default_rng(0)
    vectors = [Vectors.sparse(5000, [0, 1 + row % 40, 49], rng.random(3)) for row in range(1000)]
    sample = KMeans(k=3).fit(make_frame(features=vectors)).summary.training.sample
    assert len(sample.rows) == expected_size
    assert sample.rows.sampling_weights.sum() == pytest.approx(1000, rel=0.3)
