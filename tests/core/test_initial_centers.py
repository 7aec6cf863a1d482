"""With `maxIter=0`, a model has exactly its `initialCenters`."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from scipy.spatial.distance import cdist

import sparkkm
from sparkkm import KMeans
from tests.helpers import get_centers, make_frame, make_vector_frame

pytestmark = pytest.mark.filterwarnings("error::sparkkm.FewerClustersWarning")


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"scaling": "auto"},
        {"scaling": "standard"},
        {"trim": 0.1},
        {"maxSize": 15},
        *({"distanceMeasure": name} for name in ("cosine", "haversine", "manhattan", "gower")),
    ],
    ids=str,
)
def test_initial_centers_empty_clusters_are_returned_in_order(tmp_path, params):
    initial_centers = [[15.1, 15], [-80, -170], [0.3, 1], [0.3, 1], [7, 3]]
    df = make_vector_frame(np.random.default_rng(0).uniform(0, 20, (30, 2)))
    model = KMeans(initialCenters=initial_centers, maxIter=0, **params).fit(df)
    model.save(tmp_path)
    assert get_centers(model).tolist() == initial_centers
    assert get_centers(sparkkm.load(tmp_path)).tolist() == initial_centers
    assert model.summary.clusterSizes == np.bincount(model.predict(df), minlength=5).tolist()


def test_initial_centers_features_unused_by_sparse_rows_are_kept():
    initial_centers = np.zeros((3, 200))
    initial_centers[[0, 1, 1, 2], [3, 5, 90, 150]] = [1, 2, 3, 4]
    vectors = [Vectors.sparse(200, {feature: 2.0}) for feature in (3, 5, 7)]
    model = KMeans(initialCenters=initial_centers, maxIter=0).fit(make_frame(features=vectors))
    assert get_centers(model).tolist() == initial_centers.tolist()
    rows = [vector.toArray() for vector in vectors]
    squared_distances = cdist(rows, initial_centers, "sqeuclidean")
    assert model.summary.trainingCost == pytest.approx(squared_distances.min(axis=1).sum())
    assert model.predict(Vectors.sparse(200, {150: 4.0})) == 2
