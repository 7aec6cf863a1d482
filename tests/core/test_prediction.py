"""`predict` and `transform` on every form of input, and the list of nearest clusters."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import Row
from scipy import sparse

from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from tests.helpers import (
    ROOT,
    compute_distances,
    get_centers,
    get_column,
    make_blobs,
    make_frame,
    make_vector_frame,
)


def get_nearest_field(scored, field):
    """Return `field` of each entry of the column "nearest", as a (rows, topN) matrix."""
    return np.array([[entry[field] for entry in entries] for entries in scored["nearest"]])


def test_fit_with_initial_centers_disables_refine_and_rejects_restarts():
    df = make_vector_frame([0, 2, 50, 52])
    assert KMeans(initialCenters=[[0], [50]]).fit(df).getRefine() is False
    with pytest.raises(InputError, match="restarts=2 would repeat"):
        KMeans(initialCenters=[[0], [50]], restarts=2).fit(df)


def test_predict_with_pandas_or_numpy_row_reads_by_name():
    model = KMeans(featuresCols=["a", "b"]).fit(make_frame(a=[0.0, 10.0], b=[10.0, 0.0]))
    expected = model.predict([0, 10])
    assert expected != model.predict([10, 0])
    swapped = make_frame(b=[10], a=[0])
    rows = swapped.iloc[0], next(swapped.itertuples()), swapped.to_records()[0], pd.Series([0, 10])
    assert {model.predict(row) for row in rows} == {expected}
    with pytest.raises(InputError, match="no column 'a'"):
        model.predict(pd.Series({"b": 10, "c": 0}))


def test_predict_with_pandas_or_numpy_scalars_reads_times_and_nulls():
    days = [date(2024, 1, 1), date(2024, 1, 1), date(2024, 3, 1)]
    df = make_frame(day=days, kind=["a", "a", "nan"])
    model = KMeans(featuresCols=list(df), scaling="range", handleInvalid="keep").fit(df)
    for day in (
        pd.Timestamp("2024-03-01"),
        np.datetime64("2024-03-01"),
        np.datetime64("2024-03-01T00:00:00.000000000"),
    ):
        assert model.predict([day, np.str_("nan")]) == 1
    null_rows = [[pd.NaT, "a"], [np.datetime64("NaT"), "a"], [days[0], np.nan], [days[0], pd.NA]]
    assert [model.predict(row) for row in null_rows] == [None] * 4


def test_predict_with_matrix_of_any_type_finds_nearest_centers():
    rows = make_blobs(300, 4, features=70)
    model = KMeans(k=4).fit(make_vector_frame(rows))
    expected = compute_distances(rows, get_centers(model), "euclidean").argmin(axis=1)
    for matrix in (
        rows,
        np.asfortranarray(rows),
        rows.tolist(),
        list(rows),
        sparse.coo_array(rows),
        pd.DataFrame(rows),
        make_vector_frame(rows),
    ):
        np.testing.assert_array_equal(model.predict(matrix), expected)
    assert model.predict(rows[:0]).shape == (0,)
    with pytest.raises(InputError, match="has 70 features, but the rows have 2"):
        model.predict(rows[:, :2])


def test_predict_with_scalar_columns_matches_by_name_or_else_by_position():
    df = make_frame(x=[0, 0, 9], kind=list("aab"))
    model = KMeans(featuresCols=["x", "kind"], scaling="range", handleInvalid="keep").fit(df)
    assert model.predict(df[["kind", "x"]]).tolist() == [0, 0, 1]
    assert model.predict([[9, "b"], [None, "a"], [0, "a"]]).tolist() == [1, -1, 0]


def test_transform_with_distance_col_equal_to_prediction_col_raises():
    df = make_vector_frame([0, 10])
    with pytest.raises(InputError, match="different names"):
        KMeans().fit(df).setDistanceCol("prediction").transform(df)


def test_predict_with_default_index_series_and_numeric_names_reads_by_name():
    df = pd.DataFrame([[0.0, 10.0], [10.0, 0.0]])
    model = KMeans(featuresCols=["1", "0"]).fit(df)
    assert [model.predict(row) for _, row in df.iterrows()] == get_column(model.transform(df))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("feature_count", "k"),
    [(1, 1), (2, 150), (7, 30), (32, 5), (33, 9), (90, 64), (600, 10), (600, 30)],
)
def test_predict_with_margins_below_float32_precision_finds_nearest_center(feature_count, k, dtype):
    rng = np.random.default_rng(k)
    centers = rng.normal(size=(k, feature_count))
    first, second = centers[rng.integers(k, size=(2, 3000))]
    fractions = 0.5 + rng.choice([-1, 1], (3000, 1)) * 10.0 ** rng.uniform(-9, 0, (3000, 1))
    rows = (fractions * first + (1 - fractions) * second).astype(dtype)
    model = KMeans(initialCenters=centers, maxIter=0).fit(make_vector_frame(centers))
    expected = compute_distances(rows, centers, "sqeuclidean").argmin(axis=1)
    np.testing.assert_array_equal(model.predict(rows), expected)


def test_predict_with_invalid_values_does_not_modify_matrix():
    model = KMeans(handleInvalid="keep", missingValues=[-1]).fit(make_vector_frame([0, 10]))
    rows = np.array([[np.nan], [-1], [np.inf], [9]])
    assert model.predict(rows).tolist() == [-1, -1, -1, 1]
    np.testing.assert_array_equal(rows, [[np.nan], [-1], [np.inf], [9]])
    with pytest.raises(InputError, match="at least 3 invalid rows"):
        model.setHandleInvalid("error").predict(rows)
    with pytest.raises(InputError, match="'features' has a value that is null or NaN"):
        model.predict(rows[0])


@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans, KMedoids])
@pytest.mark.parametrize("measure", ["euclidean", "manhattan", "cosine", "gower", "hamming"])
def test_predict_with_single_rows_matches_transform(estimator_class, measure):
    penguins = pd.read_csv(ROOT / "examples/penguins.csv")
    model = estimator_class(
        k=5,
        featuresCols=["bill_length_mm", "body_mass_g", "island", "sex"],
        distanceMeasure=measure,
        scaling="none" if measure in ("gower", "hamming") else "auto",
        handleInvalid="keep" if measure == "gower" else "impute",
    ).fit(penguins)
    penguins.loc[::7, "island"] = "Elsewhere"
    expected = get_column(model.setDistanceCol("distance").transform(penguins))
    assert [model.predict(row) for row in penguins.to_dict("records")] == expected
    assert model.predict(penguins).tolist() == expected


@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans])
@pytest.mark.parametrize("measure", ["euclidean", "manhattan"])
def test_predict_with_midpoint_under_any_rounding_chooses_lower_center(estimator_class, measure):
    estimator = estimator_class(k=2, distanceMeasure=measure)
    for low, high in np.sort(np.random.default_rng(0).uniform(0, 9, (20, 2))):
        model = estimator.fit(make_vector_frame([low, high, high]))
        midpoints = [low + (high - low) / 2, high - (high - low) / 2]
        assert get_column(model.transform(make_vector_frame(midpoints))) == [1, 1]
        assert model.predict(midpoints[:1]) == 1


def test_predict_with_constraints_identifies_single_row_by_id():
    df = make_frame(x=[0.0] * 8 + [9.0] * 2, id=range(10))
    model = KMeans(featuresCols=["x"], idCol="id", balanced=True).fit(df)
    assert np.bincount([model.predict(row) for row in df.to_dict("records")]).tolist() == [5, 5]
    for method in (model.predict, model.transform, model.computeCost):
        with pytest.raises(InputError, match=r"no id column 'id'.*setIdCol\(None\)"):
            method(df[["x"]])
    cluster_ids = model.setIdCol(None).predict(make_frame(x=[-1.0, 10.0]))
    assert cluster_ids.tolist() == [model.predict([-1]), model.predict([9])]


@pytest.mark.parametrize(
    ("estimator_class", "measure", "feature_count", "k"),
    [
        (KMeans, "euclidean", 40, 60),
        (KMeans, "euclidean", 1, 900),
        (KMeans, "cosine", 5, 4),
        (KMeans, "haversine", 2, 12),
        (KMedoids, "manhattan", 3, 12),
        (BisectingKMeans, "euclidean", 3, 12),
    ],
)
@pytest.mark.long
def test_nearest_col_with_any_measure_matches_brute_force(
    estimator_class, measure, feature_count, k
):
    rows = np.random.default_rng(0).normal(0, 9, (1000, feature_count))
    df = make_vector_frame(rows)
    model = estimator_class(k=k, distanceMeasure=measure, nearestCol="nearest", topN=5).fit(df)
    scored = model.transform(df)
    all_distances = compute_distances(rows, get_centers(model), measure)
    clusters = get_nearest_field(scored, "cluster")
    distances = get_nearest_field(scored, "distance")
    assert distances == pytest.approx(np.sort(all_distances)[:, :5], abs=1e-7)
    assert np.take_along_axis(all_distances, clusters, 1) == pytest.approx(distances, abs=1e-7)
    assert get_column(scored) == model.predict(rows).tolist()


def test_nearest_col_after_refit_lists_cluster_ids_and_null_for_invalid_row():
    previous = KMeans(k=3).fit(make_vector_frame([0, 0, 0, 10, 10, 20]))
    estimator = KMeans(k=2, nearestCol="nearest", handleInvalid="keep")
    model = estimator.refit(make_vector_frame([0, 0, 20]), previous)
    nearest = model.transform(make_vector_frame([10, np.nan, 19]))["nearest"]
    assert nearest.isna().tolist() == [False, True, False]
    assert nearest[0] == [{"cluster": 0, "distance": 10}, {"cluster": 2, "distance": 10}]
    assert nearest[2] == [{"cluster": 2, "distance": 1}, {"cluster": 0, "distance": 19}]


def test_nearest_col_saved_to_parquet_is_readable_by_pandas(tmp_path):
    model = KMeans(nearestCol="nearest").fit(make_vector_frame([0, 10]))
    scored = model.transform(make_vector_frame([1, 7]))
    pd.concat([scored[:1], scored[scored.prediction == 1].copy()]).to_parquet(tmp_path / "scored")
    loaded = pd.read_parquet(tmp_path / "scored")
    assert list(map(list, loaded["nearest"])) == list(scored["nearest"])


@pytest.mark.parametrize("top_n", [1, 4, 30])
def test_nearest_col_with_tied_clusters_orders_them_by_coordinates(top_n):
    centers = np.array([[x, y] for x in range(7) for y in range(7)], float)
    rows = np.concatenate([centers, centers + 0.5, centers * 1e3])
    estimator = KMeans(initialCenters=centers, maxIter=0, nearestCol="nearest", topN=top_n)
    scored = estimator.fit(make_vector_frame(centers)).transform(make_vector_frame(rows))
    expected = compute_distances(rows, centers, "sqeuclidean").argsort(axis=1, kind="stable")
    np.testing.assert_array_equal(get_nearest_field(scored, "cluster"), expected[:, :top_n])


def test_predict_with_collection_of_named_rows_reads_by_name():
    df = make_frame(x=[0.0, 100.0], y=[100.0, 0.0])
    model = KMeans(featuresCols=["x", "y"]).fit(df)
    swapped = df[["y", "x"]]
    records = swapped.to_dict("records")
    for rows in (
        [Row(**record) for record in records],
        records,
        list(swapped.itertuples()),
        swapped.to_records(),
        pa.table(swapped),
    ):
        assert model.predict(rows).tolist() == get_column(model.transform(df))


@pytest.mark.parametrize("value", ["12", {1, 2}, 3, None])
def test_predict_with_neither_row_nor_matrix_raises(value):
    model = KMeans(featuresCols=["x", "y"]).fit(make_frame(x=[0.0, 100.0], y=[100.0, 0.0]))
    with pytest.raises(InputError, match="takes a row or a matrix"):
        model.predict(value)


def test_predict_with_masked_value_treats_it_as_missing():
    model = KMeans(handleInvalid="keep").fit(make_vector_frame([0, 9]))
    masked = np.ma.masked_equal([[9], [1]], 1)
    assert model.predict(masked).tolist() == [1, -1]
    assert model.predict(masked[1]) is None
