"""`choose_k`: its table, its notes, and its handling of isolated rows."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids, choose_k, evaluate
from sparkkm.core.evaluation.silhouette import SilhouetteTuning
from tests.helpers import make_blobs, make_vector_frame

ESTIMATORS = [KMeans, BisectingKMeans, KMedoids]


@pytest.mark.parametrize(
    ("estimator", "expected_costs"),
    [
        (KMeans, [202, 102, 2, 1.5]),
        (BisectingKMeans, [202, 102, 2, 1.5]),
        (KMedoids, [40, 21, 4, 3]),
    ],
)
def test_choose_k_four_pairs_selects_four(estimator, expected_costs):
    choice = choose_k(estimator(), make_vector_frame([0, 1, 10, 11, 20, 21, 30, 31]), range(2, 6))
    assert [row["cost"] for row in choice.table] == expected_costs
    assert choice.k == choice.model.getK() == len(choice.model.clusterCenters()) == 4
    assert [row["k"] for row in choice.table if row["elbow"]] == [4]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.long
def test_choose_k_input_beyond_sample_shares_passes_and_has_decreasing_costs(
    small_sample, estimator
):
    df = make_vector_frame(np.random.default_rng(0).normal(30 * np.eye(5)[np.arange(9000) % 5]))
    choice = choose_k(estimator(maxIter=2), df, range(1, 10))
    costs = [row["cost"] for row in choice.table]
    assert costs == sorted(costs, reverse=True)
    assert choice.k == 5
    assert choice.model.summary.clusterSizes == [1800] * 5
    separate_passes = sum(estimator(k=k, maxIter=2).fit(df).summary.passes for k in range(1, 10))
    assert choice.model.summary.passes < separate_passes / 2
    expected = evaluate(choice.model, df)["davies_bouldin"]
    assert choice.table[4]["davies_bouldin"] == pytest.approx(expected)


def test_choose_k_more_clusters_than_distinct_rows_are_omitted():
    choice = choose_k(KMeans(), make_vector_frame([0, 0, 5, 5, 20, 20]), range(2, 7))
    assert [row["k"] for row in choice.table] == [2, 3]


@pytest.mark.parametrize(
    ("ks", "message"),
    [
        ([], "1 to 100 values"),
        ([0, 2], "k must be at least 1"),
        (range(2, 10**9), "1 to 100 values to try, not over"),
        (itertools.count(2), "1 to 100 values to try, not over"),
        (itertools.cycle([2, 3]), "1 to 100 values to try, not over"),
    ],
)
def test_choose_k_invalid_ks_raise_input_error(ks, message):
    with pytest.raises(InputError, match=message):
        choose_k(KMeans(), make_vector_frame([0, 1, 2]), ks)


@pytest.mark.parametrize("params", [{}, {"weightCol": "w"}, {"distanceMeasure": "cosine"}])
def test_choose_k_table_row_matches_evaluate(params):
    df = make_vector_frame(make_blobs(300, 4, spread=3), w=[0.5, 1.5, 4] * 100)
    choice = choose_k(KMeans(**params), df, [3])
    assert 0 < choice.table[0].pop("baseline_silhouette") < 1
    assert choice.table[0] == pytest.approx({"k": 3, "elbow": False, **evaluate(choice.model, df)})


def test_choose_k_best_at_end_of_range_adds_note():
    choice = choose_k(KMeans(), make_vector_frame(make_blobs(300, 6, spread=60)), [2, 3])
    assert choice.notes[0].endswith("a larger k may score better.")


def test_choose_k_silhouettes_within_error_adds_note(set_tuning):
    set_tuning(SilhouetteTuning(max_exact_rows=50, scored_row_count=50))
    noise = make_vector_frame(np.random.default_rng(0).random((300, 2)))
    assert "within the error" in repr(choose_k(KMeans(), noise, range(6, 10)))


@pytest.mark.parametrize("metric", ["silhouette", "davies_bouldin", "calinski_harabasz"])
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("row_count", "far_rows"),
    [
        (30, [[900, 900], [901, 900]]),
        pytest.param(1500, [[9000, 0], [0, -7000]], marks=pytest.mark.long),
    ],
    ids=["pair", "single rows"],
)
def test_choose_k_few_far_rows_separates_the_groups(
    small_sample, estimator, metric, row_count, far_rows
):
    groups = np.arange(row_count) % 3
    rows = np.random.default_rng(0).normal(np.array([[0, 0], [12, 0], [6, 11]])[groups])
    df = make_vector_frame(np.concatenate([rows, far_rows]))
    choice = choose_k(estimator(), df, range(2, 7), metric)
    assert adjusted_rand_score(groups, choice.model.predict(rows)) == 1
    assert "only isolates rows cannot win: k=2" in choice.notes[0]
    assert "random rows" not in " ".join(choice.notes)


def test_choose_k_every_k_isolates_rows_adds_note():
    df = make_vector_frame(np.concatenate([make_blobs(100, 1), [[1e4, 0], [0, 1e4]]]))
    assert choose_k(KMeans(), df, [2, 3]).notes[0].startswith("Every k that was tried only")


def test_choose_k_few_heavy_rows_count_as_a_cluster():
    rows = np.concatenate([make_blobs(100, 1), [[1e4, 0], [1e4, 1]]])
    df = make_vector_frame(rows, weight=[1] * 100 + [50, 50])
    assert choose_k(KMeans(weightCol="weight"), df, [2, 3, 4]).k == 2


def test_choose_k_on_noise_notes_that_no_k_beats_its_baseline():
    noise = make_vector_frame(np.random.default_rng(0).normal(size=(400, 3)))
    choice = choose_k(KMeans(), noise, range(1, 7))
    assert choice.notes[-1].startswith("The rows show no structure")
    assert choice.table[0]["baseline_silhouette"] is None
    for row in choice.table[1:]:
        assert row["baseline_silhouette"] == pytest.approx(row["silhouette"], abs=0.03)


def test_choose_k_on_six_rows_notes_that_they_are_too_few():
    choice = choose_k(KMeans(), make_vector_frame([0, 3, 10, 13, 20, 23]), [2, 3, 4])
    assert choice.notes[-1].startswith("There are too few rows")


def test_choose_k_winner_at_its_baseline_names_the_ks_above_theirs():
    rng = np.random.default_rng(0)
    grid = make_vector_frame(rng.integers(3, size=(900, 2)) + rng.normal(0, 0.15, (900, 2)))
    choice = choose_k(KMeans(), grid, [9, 90], by="cost")
    assert choice.notes[-1].endswith("random rows, unlike that of k=9.")


@pytest.mark.parametrize("is_refit", [False, True])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_choose_k_models_cover_all_rows_for_every_k(estimator, is_refit):
    rows = make_blobs(200, 3)
    previous = estimator(k=3).fit(make_vector_frame(rows)) if is_refit else None
    df = make_vector_frame(np.concatenate([rows, [[900, 900]]]))
    choice = choose_k(estimator(), df, [2, 3, 4, 5], previous=previous)
    assert list(choice.models) == [2, 3, 4, 5]
    assert choice.models[choice.k] is choice.model
    for k, model in choice.models.items():
        assert model.getK() == len(model.clusterIds) == k
        sizes = model.transform(df).prediction.value_counts()[model.clusterIds]
        assert model.summary.clusterSizes == sizes.tolist()
        assert model.summary.trainingCost == pytest.approx(model.computeCost(df))


def make_towns():
    """Return 40 weighted towns, and a table of asymmetric distances that are not Euclidean."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 100, (40, 2))
    towns = pd.DataFrame(points, columns=["x", "y"]).assign(id=range(40), w=rng.integers(1, 9, 40))
    distances = np.abs(points[:, None] - points).sum(axis=2) * rng.uniform(1, 1.5, (40, 40))
    return towns, pd.DataFrame(distances)


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("params", [{}, {"maxDistance": 30}, {"capacity": 70}])
def test_choose_k_medoid_service_levels_match_transform(params, has_table):
    towns, distances = make_towns()
    source = {"distanceTable": distances} if has_table else {"featuresCols": ["x", "y"]}
    estimator = KMedoids(idCol="id", weightCol="w", distanceCol="d", effort=0, **source, **params)
    choice = choose_k(estimator, towns, [3, 4, 5])
    assert [row["k"] for row in choice.table] == [3, 4, 5]
    for row in choice.table:
        model = choice.models[row["k"]]
        scored = model.transform(towns)
        is_served = scored.d <= params.get("maxDistance", np.inf)
        assert len(model.medoidIds) == row["k"]
        assert row["mean_distance"] == pytest.approx(np.average(scored.d, weights=scored.w))
        assert row["max_distance"] == pytest.approx(scored.d.max())
        assert row["served_share"] == pytest.approx(np.average(is_served, weights=scored.w))
        assert row["cost"] == pytest.approx(scored.d @ scored.w)
        for name in ("silhouette", "baseline_silhouette", "davies_bouldin", "calinski_harabasz"):
            assert (row[name] is None) == has_table
    assert choice.notes[0].startswith("A distanceTable gives no silhouette") == has_table


def test_choose_k_table_with_missing_pairs_omits_ks_that_leave_rows_without_a_medoid():
    regions = np.arange(9) // 3
    distances = pd.DataFrame(np.where(regions[:, None] == regions, 1 - np.eye(9), np.nan))
    towns = pd.DataFrame({"id": range(9)})
    estimator = KMedoids(idCol="id", distanceTable=distances)
    assert list(choose_k(estimator, towns, [2, 3, 4]).models) == [3, 4]
    with pytest.raises(InputError, match="no k=2 medoids that can serve every row"):
        choose_k(estimator, towns, [1, 2])
    [row] = choose_k(estimator.setMaxDistance(5), towns, [2]).table
    assert (row["mean_distance"], row["max_distance"], row["served_share"]) == (4 / 6, 1, 6 / 9)
