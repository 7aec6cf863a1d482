"""Incremental updates of a k-means model."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from tests.helpers import get_centers, make_blobs, make_frame, make_vector_frame


@pytest.mark.parametrize("decay", [1, 0.3])
@pytest.mark.parametrize("distance", ["euclidean", "cosine", "haversine"])
def test_update_with_separated_clusters_equals_full_fit(tmp_path, distance, decay):
    rng = np.random.default_rng(0)
    rows = rng.normal(np.array([[40, 5], [-30, 60], [5, -70]])[np.arange(300) % 3], 3)
    rows[200:] += 2
    estimator = KMeans(k=3, distanceMeasure=distance, weightCol="weight")
    estimator.fit(make_vector_frame(rows[:200], weight=1)).withNames({1: "Kept"}).save(tmp_path)
    initial_model = sparkkm.load(tmp_path)
    updated = initial_model.update(make_vector_frame(rows[200:], weight=1), decay)
    weights = np.where(np.arange(300) < 200, decay, 1)
    expected = estimator.fit(make_vector_frame(rows, weight=weights)).alignTo(initial_model)
    assert get_centers(updated) == pytest.approx(get_centers(expected))
    assert updated.summary.clusterCosts == pytest.approx(expected.summary.clusterCosts)
    assert updated.summary.clusterSizes == [100] * 3
    assert updated.clusterNames[1] == "Kept"


def test_update_in_eight_batches_costs_within_one_percent_of_full_fit():
    from sklearn.datasets import load_sample_image

    all_pixels = load_sample_image("china.jpg").reshape(-1, 3)
    pixels = np.random.default_rng(0).permutation(all_pixels)[:27_000]
    first_batch, *later_batches = np.array_split(pixels, 9)
    model = KMeans(k=8).fit(make_vector_frame(first_batch))
    for batch in later_batches:
        model = model.update(make_vector_frame(batch))
    rows = make_vector_frame(pixels)
    assert model.computeCost(rows) < 1.01 * KMeans(k=8).fit(rows).summary.trainingCost


def test_update_with_new_sparse_feature_extends_centers():
    old_rows = make_frame(features=[Vectors.sparse(100, {3: 2.0})])
    new_rows = make_frame(features=[Vectors.sparse(100, {70: 2.0})])
    [center] = KMeans(k=1).fit(old_rows).update(new_rows).clusterCenters()
    assert (center[3], center[70], center.sum()) == (1, 1, 2)


@pytest.mark.parametrize(
    "estimator",
    [
        KMedoids(),
        BisectingKMeans(),
        KMeans(distanceMeasure="manhattan"),
        KMeans(balanced=True),
        KMeans(trim=0.1),
    ],
)
def test_update_of_unsupported_model_suggests_refit(estimator):
    rows = make_vector_frame(make_blobs(20, 2))
    with pytest.raises(InputError, match="Use refit"):
        estimator.fit(rows).update(rows)
