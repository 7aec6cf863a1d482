"""Another representation of the same table gives the same clusters and the same scores."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors

from sparkkm import BisectingKMeans, KMeans, KMedoids, evaluate
from tests.helpers import get_column, make_blobs, make_frame, make_vector_frame

ESTIMATOR_TYPES = st.sampled_from([KMeans, BisectingKMeans, KMedoids])
SEEDS = st.integers(0, 10**6)
KS = st.integers(2, 6)
# Each example is quick without Spark.
MORE_EXAMPLES = settings(max_examples=5 * settings().max_examples)


class ScoredClustering(NamedTuple):
    """Each row's cluster, identified by the index of its first row, and the model's scores."""

    labels: list[int]
    scores: dict[str, float]


def fit_and_score(estimator, df):
    """Fit `estimator` to `df`, and return its clusters and scores on `df`."""
    model = estimator.fit(df)
    labels = get_column(model.transform(df))
    return ScoredClustering([labels.index(label) for label in labels], evaluate(model, df))


def assert_same_clustering(expected, actual, cost_ratio=1):
    """Assert equal clusters and scores, with a cost that is `cost_ratio` times the expected."""
    assert actual.labels == expected.labels
    expected_scores = expected.scores | {"cost": expected.scores["cost"] * cost_ratio}
    assert actual.scores == pytest.approx(expected_scores, rel=1e-6, abs=0)


@MORE_EXAMPLES
@given(ESTIMATOR_TYPES, st.sampled_from(["euclidean", "cosine"]), SEEDS, KS)
def test_fit_sparse_vectors_equals_dense_fit(estimator_type, distance, seed, k):
    """The clusters are well separated, since the two representations are searched differently."""
    rng = np.random.default_rng(seed)
    rows = rng.random((60, 100)) * (rng.random((60, 100)) < 0.05)
    rows[np.arange(60), np.arange(60) % k] += 20
    vectors = [Vectors.sparse(100, {i: row[i] for i in np.flatnonzero(row)}) for row in rows]
    estimator = estimator_type(k=k, distanceMeasure=distance)
    dense = fit_and_score(estimator, make_vector_frame(rows))
    sparse = fit_and_score(estimator, make_frame(features=vectors))
    assert_same_clustering(dense, sparse)


@MORE_EXAMPLES
@given(ESTIMATOR_TYPES, st.sampled_from(["euclidean", "manhattan", "cosine"]), SEEDS, KS)
def test_fit_integer_weights_equals_repeated_rows(estimator_type, distance, seed, k):
    rows = make_blobs(80, 3, spread=1, seed=seed)
    weights = np.random.default_rng(seed).integers(0, 5, 80)
    estimator = estimator_type(k=k, distanceMeasure=distance, scaling="standard")
    repeated = estimator.fit(make_vector_frame(np.repeat(rows, weights, axis=0)))
    weighted = estimator.setWeightCol("w").fit(make_vector_frame(rows, w=weights))
    np.testing.assert_allclose(
        sorted(map(tuple, repeated.clusterCenters())), sorted(map(tuple, weighted.clusterCenters()))
    )
    assert weighted.summary.trainingCost == pytest.approx(repeated.summary.trainingCost)


@MORE_EXAMPLES
@given(ESTIMATOR_TYPES, st.sampled_from(["euclidean", "manhattan", "hamming"]), SEEDS, KS)
def test_fit_renamed_categories_and_reordered_columns_gives_same_clustering(
    estimator_type, distance, seed, k
):
    rng = np.random.default_rng(seed)
    codes = {name: rng.permutation(np.repeat(range(4), [30, 25, 15, 10])) for name in "abc"}
    numbers = rng.normal(size=80)
    scaling = "none" if distance == "hamming" else "standard"

    def fit_with_names(category_names, feature_columns):
        categories = {name: np.array(category_names)[codes[name]] for name in codes}
        estimator = estimator_type(
            k=k, featuresCols=feature_columns, distanceMeasure=distance, scaling=scaling
        )
        return fit_and_score(estimator, make_frame(x=numbers, **categories))

    original = fit_with_names(list("pqrs"), list("abcx"))
    renamed = fit_with_names(list("zéAk"), list("cxab"))
    assert_same_clustering(original, renamed)


@MORE_EXAMPLES
@given(
    ESTIMATOR_TYPES,
    st.sampled_from(["none", "standard"]),
    st.sampled_from([1e-30, 1e-6, 2.54, 1e12]),
    SEEDS,
    KS,
)
def test_fit_rescaled_features_gives_same_clustering(estimator_type, scaling, unit, seed, k):
    rows = make_blobs(150, 3, features=3, spread=1, seed=seed)
    estimator = estimator_type(k=k, distanceMeasure="euclidean", scaling=scaling)
    original = fit_and_score(estimator, make_vector_frame(rows))
    rescaled = fit_and_score(estimator, make_vector_frame(rows * unit))
    cost_exponent = 1 if estimator_type is KMedoids else 2
    cost_ratio = unit**cost_exponent if scaling == "none" else 1
    assert_same_clustering(original, rescaled, cost_ratio)
