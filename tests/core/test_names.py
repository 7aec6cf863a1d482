"""Automatic names, the report's distinctions, and featureImportances."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkkm
from benchmarks.explanation_checks import score_name
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.description.distinctions import find_distinctions
from sparkkm.core.description.moments import get_feature_moments
from sparkkm.core.description.names import generate_cluster_names
from sparkkm.core.description.profiles import describe_clusters
from tests.helpers import DATA, make_frame

EXAMPLES = DATA.parents[1] / "examples"
SERVICES = ["security", "backup", "protection", "support", "tv", "movies"]


def make_subscribers():
    """Return rows of three segments, of which the two without internet differ only in tenure."""
    rng = np.random.default_rng(0)
    segments = np.repeat([0, 1, 2], [500, 300, 200])
    has_internet = segments == 0
    tenure = rng.normal(np.array([33, 12, 55])[segments], 4).round()
    monthly = rng.normal(np.where(has_internet, 40, 30), 3)
    rows = make_frame(internet=np.where(has_internet, "fiber", "none"), tenure=tenure)
    for name in SERVICES:
        rows[name] = np.where(
            has_internet, rng.choice(["yes", "no"], 1000, p=[0.9, 0.1]), "no internet service"
        )
    return rows.assign(total_charges=tenure * monthly)


def list_distinctions(model, rows, columns):
    """Return the report's distinctions of each cluster, as (column, neighbor) pairs."""
    with model.core.open_described_dataset(PandasTable(rows), columns, ()) as (dataset, described):
        description = dataset.run_coroutine(
            describe_clusters(model.state.assigner, described, False)
        )
    clusters = find_distinctions(model.state, description.profiles, model.core.training.sample)
    return [[(profile.column, neighbor) for profile, neighbor in cluster] for cluster in clusters]


def assert_names_are_exclusive(model, rows):
    """Assert that each name is true of its cluster alone, and fits its rows best."""
    assigned = model.transform(rows).dropna(subset="prediction")
    for cluster, name in model.clusterNames.items():
        true_of, fractions = score_name(name, assigned, assigned["prediction"], cluster)
        assert true_of == [cluster], name
        assert fractions[cluster] > fractions.drop(cluster).max(), name


def test_names_and_distinctions_with_twin_columns_use_one_of_each_and_separate_the_neighbor():
    rows = make_subscribers()
    model = KMeans(k=3, featuresCols=list(rows), scaling="standard").fit(rows)
    assert model.summary.clusterSizes == [500, 300, 200]
    assert_names_are_exclusive(model, rows)
    distinctions = list_distinctions(model, rows, list(rows))
    for cluster, neighbor in ((1, 2), (2, 1)):
        columns = [column for column, _ in distinctions[cluster]]
        assert distinctions[cluster][0] in {("tenure", neighbor), ("total_charges", neighbor)}
        assert len(columns) == 2
        assert columns[1] in {"internet", *SERVICES}
        assert {name for name in rows if name in model.clusterNames[cluster]} == set(columns)


@pytest.mark.parametrize(
    "estimator",
    [
        KMeans(k=6, distanceMeasure="gower"),
        KMeans(k=7, scaling="auto", handleInvalid="impute"),
        KMedoids(k=4, scaling="standard", handleInvalid="keep"),
        BisectingKMeans(k=5, scaling="standard", handleInvalid="skip"),
    ],
    ids=["gower", "imputed", "medoids", "bisecting"],
)
def test_names_of_penguins_are_true_of_one_cluster(estimator):
    rows = pd.read_csv(EXAMPLES / "penguins.csv")
    assert_names_are_exclusive(estimator.setFeaturesCols(list(rows)).fit(rows), rows)


def test_names_of_customers_with_dates_and_skewed_amounts_are_true_of_one_cluster():
    file = EXAMPLES / "customers/day=2027-01-01/customers.csv"
    rows = pd.read_csv(file, parse_dates=["last_order"]).drop(columns="customer_id")
    model = KMeans(k=8, featuresCols=list(rows), scaling="auto", handleInvalid="impute").fit(rows)
    assert_names_are_exclusive(model, rows)


@given(st.integers(0, 2**16), st.integers(2, 9))
def test_names_of_random_blobs_are_true_of_one_cluster(seed, k):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(k, 4)).repeat(40, axis=0) * 10 + rng.normal(size=(40 * k, 4))
    rows = pd.DataFrame(points, columns=list("abcd"))
    assert_names_are_exclusive(KMeans(k=k, featuresCols=list(rows)).fit(rows), rows)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            [0, 12, 20, 55, 70],
            ["lowest x", "x around 12", "x around 20", "x around 55", "highest x"],
        ),
        (
            pd.to_datetime(["2020-01-01", "2020-03-01", "2027-01-01"]),
            ["earliest x", "x around 2020-03-01", "late x"],
        ),
    ],
)
def test_names_of_clusters_on_one_side_of_the_mean_have_values(values, expected):
    rows = make_frame(x=values)
    model = KMeans(k=len(rows), featuresCols=["x"]).fit(rows)
    assert list(model.clusterNames.values()) == expected


def test_names_never_mention_a_constant_column():
    rows = make_frame(x=np.random.default_rng(1).normal(size=120), constant=1.1)
    model = KMeans(k=4, featuresCols=list(rows), scaling="none").fit(rows)
    for names in (model.clusterNames, model.update(rows[:50]).clusterNames):
        assert not any("constant" in name for name in names.values())


def test_feature_moments_columns_constant_but_for_rounding_are_uncorrelated():
    x = np.arange(100.0)
    rows = make_frame(x=x, a=np.where(x < 50, 0.3, 0.1 + 0.2), b=np.where(x < 50, 0.8, 0.7 + 0.1))
    model = KMeans(k=2, featuresCols=list(rows), scaling="none").fit(rows)
    assert not np.triu(get_feature_moments(model.state).is_correlated, 1).any()


def test_names_under_trimming_ignore_the_outliers():
    rows = make_frame(x=[*range(10), *range(100, 108), -1e9])
    model = KMeans(k=2, featuresCols=["x"], trim=0.1).fit(rows)
    assert model.clusterNames == {0: "low x", 1: "high x"}


def test_names_with_values_survive_a_refit_until_the_value_moves():
    rng = np.random.default_rng(0)
    estimator = KMeans(k=4, featuresCols=["x"])

    def make_rows(means):
        return make_frame(x=rng.normal(np.repeat(means, [90, 80, 70, 60]), 2))

    first = estimator.fit(make_rows([10, 30, 100, 130]))
    second = estimator.refit(make_rows([10, 31, 100, 130]), first)
    assert second.clusterNames == first.clusterNames
    third = estimator.refit(make_rows([10, 39, 100, 130]), second)
    assert (first.clusterNames[1], third.clusterNames[1]) == ("x around 30", "x around 39")


def test_names_of_many_clusters_are_distinct_without_ids():
    points = np.random.default_rng(0).random((3000, 3))
    rows = pd.DataFrame(points, columns=list("abc"))
    estimator = KMeans(k=900, featuresCols=list(rows), initialCenters=points[:900], maxIter=1)
    names = estimator.fit(rows).clusterNames.values()
    assert not any(name.endswith(")") for name in names)


def test_names_and_importances_after_saving_pickling_and_cutting_are_kept(tmp_path):
    rows = make_subscribers()
    model = BisectingKMeans(k=5, featuresCols=list(rows), scaling="standard").fit(rows)
    model.save(tmp_path)
    for copy in (sparkkm.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert copy.clusterNames == model.clusterNames
        pd.testing.assert_series_equal(copy.featureImportances, model.featureImportances)
    cut = sparkkm.load(tmp_path).core.cut_tree(3)
    groups = rows["tenure"].groupby(cut.predict(rows))
    moments = get_feature_moments(cut.state)
    feature = model.featureNames.index("tenure")
    assert moments.input_means[:, feature] == pytest.approx(groups.mean())
    variances = moments.variances[:, feature] * model.state.pipeline.scaler.scales[feature] ** 2
    assert variances == pytest.approx(groups.var(ddof=0))


def test_moments_after_update_cover_old_and_new_rows():
    old_rows, new_rows = make_frame(x=[0.0, 2, 4, 100, 104]), make_frame(x=[7.0, 9])
    model = KMeans(k=2, featuresCols=["x"]).fit(old_rows).update(new_rows)
    moments = get_feature_moments(model.state)
    assert moments.means[:, 0] == pytest.approx([4.4, 102])
    assert moments.variances[:, 0] == pytest.approx([np.var([0, 2, 4, 7, 9]), 4])


def test_pickled_moments_hold_no_rows():
    rows = make_frame(x=np.random.default_rng(0).random(5000))
    assert len(pickle.dumps(KMeans(k=2, featuresCols=["x"]).fit(rows).state.feature_moments)) < 1000


def test_names_without_stored_moments_come_from_the_centers():
    rows = make_frame(a=[0, 0, 0, 9, 9, 9.0], b=[0, 0, 0, 0, 0, 9.0])
    state = KMeans(k=3, featuresCols=["a", "b"]).fit(rows).state
    names = generate_cluster_names(replace(state, feature_moments=None))
    assert names == ["low a, low b", "high a, low b", "high b, high a"]


def test_distinctions_of_a_vector_model_are_among_the_described_columns():
    plans = ["basic"] * 6 + ["premium"] * 4
    vectors = [[0.0]] * 6 + [[9.0]] * 4
    rows = make_frame(features=vectors, noise=[0, 1] * 5, plan=plans, tier=plans)
    distinctions = list_distinctions(KMeans(k=2).fit(rows), rows, ["noise", "plan", "tier"])
    assert distinctions == [[("plan", 1)], [("plan", 0)]]


@pytest.mark.parametrize("estimator_class", [KMeans, KMedoids])
def test_feature_importances_equal_shares_of_the_between_cluster_sum_of_squares(estimator_class):
    rows = make_subscribers()[["tenure", "internet", "backup", "total_charges"]]
    model = estimator_class(k=4, featuresCols=list(rows), scaling="standard").fit(rows)
    numbers = rows.select_dtypes("number")
    scaled = rows.assign(**(numbers - numbers.mean()) / numbers.std(ddof=0))
    scaled = pd.get_dummies(scaled, prefix_sep="=", dtype=float)
    means = scaled.groupby(model.predict(rows)).transform("mean")
    squares = ((means - scaled.mean()) ** 2).sum().groupby(lambda name: name.split("=")[0]).sum()
    assert list(model.featureImportances.index) == list(rows)
    expected = (squares / squares.sum()).to_dict()
    assert model.featureImportances.to_dict() == pytest.approx(expected, abs=2e-3)


def test_feature_importances_of_vectors_have_a_share_for_each_element():
    model = KMeans(k=2).fit(make_frame(features=[[0.0, 5, 0], [3.0, 5, 1]]))
    expected = {"features[0]": 0.9, "features[1]": 0, "features[2]": 0.1}
    assert model.featureImportances.to_dict() == pytest.approx(expected)


def test_load_with_truncated_moments_raises(tmp_path):
    KMeans(k=2, featuresCols=["x"]).fit(make_frame(x=[0, 1, 5])).save(tmp_path)
    [file] = tmp_path.glob("metadata/part-*")
    file.write_text(file.read_text().replace('"values": "', '"values": "AAAA'))
    with pytest.raises(InputError, match="featureMoments"):
        sparkkm.load(tmp_path)
