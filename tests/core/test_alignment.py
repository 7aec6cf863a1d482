"""Matching the clusters of a model to those of the previous one: ids and drift."""

import pytest

from sparkkm import InputError, KMeans, KMeansModel
from tests.helpers import get_centers, get_column, make_frame, make_vector_frame


def make_model(centers):
    """Return a model whose cluster i is at centers[i]."""
    return KMeans(initialCenters=centers).fit(make_vector_frame(centers))


def get_ids_by_center(model):
    return dict(zip(map(tuple, get_centers(model).tolist()), model.clusterIds, strict=True))


def test_align_to_moved_clusters_keep_ids_and_new_cluster_gets_next_id():
    model = make_model([[30, 30], [1, 10], [2, 0]])
    aligned = model.alignTo(make_model([[0, 0], [1, 10]]))
    assert get_ids_by_center(aligned) == {(2, 0): 0, (1, 10): 1, (30, 30): 2}
    matches = [(match.distance, match.is_new) for match in aligned.alignment[:2]]
    assert matches == [(2, False), (0, False)]
    assert model.predict([30, 30]) == 0


def test_align_to_retired_ids_are_never_reused(tmp_path):
    first = make_model([[0, 0], [10, 0], [0, 10]])
    second = make_model([[10, 0], [0, 0], [12, 12]]).alignTo(first)
    assert get_ids_by_center(second) == {(0, 0): 0, (10, 0): 1, (12, 12): 3}
    make_model([[10, 0], [0, 0]]).alignTo(second).save(str(tmp_path / "third"))
    fourth = make_model([[-40, 0], [10, 0]]).alignTo(KMeansModel.load(str(tmp_path / "third")))
    assert get_ids_by_center(fourth) == {(10, 0): 1, (-40, 0): 4}
    assert get_column(fourth.transform(make_vector_frame([[-40, 0], [9, 0]]))) == [4, 1]


def test_refit_reordered_columns_and_new_category_keeps_ids():
    previous_df = make_frame(x=[0, 0, 100], kind=list("bbc"))
    previous = KMeans(featuresCols=["x", "kind"], scaling="range").fit(previous_df)
    df = make_frame(x=[0, 100, 100, 50], kind=list("bcca"))
    model = KMeans(k=3, featuresCols=["kind", "x"], scaling="range").refit(df, previous)
    assert get_column(model.transform(df)) == [0, 1, 1, 2]
    with pytest.raises(InputError, match="other features"):
        KMeans(featuresCols=["x"]).refit(df, previous)


def test_drift_single_cluster_is_relative_to_its_diameter():
    previous = KMeans(k=1).fit(make_vector_frame([-1, 1]))
    [match] = KMeans(k=1).refit(make_vector_frame([0, 2]), previous).alignment
    assert match.drift == 0.5


@pytest.mark.parametrize("distance", ["euclidean", "hamming"])
def test_drift_all_categories_replaced_is_one(distance):
    estimator = KMeans(featuresCols=["kind"], distanceMeasure=distance)
    previous = estimator.fit(make_frame(kind=list("ab")))
    model = estimator.refit(make_frame(kind=list("cd")), previous)
    assert [(match.id, match.drift) for match in model.alignment] == [(2, 1), (3, 1)]
