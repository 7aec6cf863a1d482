"""The comparison of the silhouette with a null of no structure, and the report's verdict."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from sklearn.isotonic import isotonic_regression

from sparkkm import BisectingKMeans, KMeans, KMedoids, choose_k, evaluate
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.evaluation.null_distribution import _fit_increasing_slopes
from sparkkm.core.evaluation.silhouette import SilhouetteTuning
from sparkkm.core.stability import StabilityTuning
from sparkkm.ml.tables import create_table_adapter
from sparkkm.report.metrics import ReportMetrics
from sparkkm.report.summary_sentences import build_summary_sentences
from tests.helpers import make_blobs, make_frame

NO_STRUCTURE = "no structure"
MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
NOISE_GENERATORS = {
    "gaussian": lambda rng: rng.normal(size=(600, 2)),
    "correlated": lambda rng: rng.normal(size=(600, 4)) + 3 * rng.normal(size=(600, 1)),
    "uniform": lambda rng: rng.random((600, 2)),
    "skewed": lambda rng: rng.exponential(size=(600, 3)),
    "counts": lambda rng: rng.poisson(9, (600, 1)),
    "bimodal column": lambda rng: np.c_[
        rng.normal(rng.choice([-1, 1], 600), 0.1), rng.normal(0, 0.8, (600, 12))
    ],
    "coin flips": lambda rng: rng.integers(2, size=(600, 3)),
}
PENGUIN_CASES = [
    (KMeans, {"scaling": "auto"}),
    (KMeans, {"scaling": "auto", "trim": 0.05}),
    (KMeans, {"scaling": "auto", "distanceMeasure": "cosine"}),
    (KMeans, {"distanceMeasure": "gower"}),
    (KMeans, {"distanceMeasure": "hamming"}),
    (BisectingKMeans, {"scaling": "auto"}),
    (KMedoids, {"scaling": "auto"}),
]


@pytest.fixture(scope="module")
def penguin_rows(request):
    return pd.read_csv(request.config.rootpath / "examples" / "penguins.csv")


@pytest.fixture(autouse=True)
def skip_stability(set_tuning):
    """The bootstrap would take most of the time, and has no part in the verdict."""
    set_tuning(StabilityTuning(max_refit_ns=0))


def measure_model(model, rows):
    return ReportMetrics.from_model(model.core, create_table_adapter(rows), [], [])


def get_verdict(estimator, rows):
    model = estimator.fit(rows)
    return build_summary_sentences(model.core, measure_model(model, rows))[0]


def make_numeric_frame(values):
    return pd.DataFrame(values).add_prefix("x")


@pytest.mark.parametrize("k", [2, 8])
@pytest.mark.parametrize("name", NOISE_GENERATORS)
def test_verdict_on_noise_is_no_structure(name, k):
    rows = make_numeric_frame(NOISE_GENERATORS[name](np.random.default_rng(k)))
    assert NO_STRUCTURE in get_verdict(KMeans(k=k, featuresCols=list(rows)), rows)


@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize(
    ("name", "estimator", "params"),
    [
        ("coin flips", BisectingKMeans, {}),
        ("coin flips", KMedoids, {}),
        ("gaussian", KMeans, {"trim": 0.3}),
        ("uniform", KMeans, {"balanced": True, "effort": 0}),
    ],
)
def test_verdict_on_noise_with_other_algorithms_is_no_structure(name, estimator, params, k):
    rows = make_numeric_frame(NOISE_GENERATORS[name](np.random.default_rng(k)))
    assert NO_STRUCTURE in get_verdict(estimator(k=k, featuresCols=list(rows), **params), rows)


@pytest.mark.parametrize(("estimator", "params"), PENGUIN_CASES)
def test_verdict_on_penguins_is_no_structure_only_after_shuffling(estimator, params, penguin_rows):
    estimator = estimator(k=3, featuresCols=list(penguin_rows), handleInvalid="impute", **params)
    rng = np.random.default_rng(0)
    shuffled = penguin_rows.apply(lambda column: rng.permutation(column))
    assert "for random rows)." in get_verdict(estimator, penguin_rows)
    assert NO_STRUCTURE in get_verdict(estimator, shuffled)


def test_verdict_on_correlated_measurements_of_penguins_is_structure(penguin_rows):
    estimator = KMeans(k=3, featuresCols=MEASUREMENTS, scaling="standard", handleInvalid="skip")
    assert get_verdict(estimator, penguin_rows).startswith("The clusters overlap: ")


def test_verdict_on_rotated_box_is_distinct_only_with_gap():
    points = np.random.default_rng(0).random((1500, 2)) * [3, 1]
    rotation = np.array([[1, 1], [-1, 1]])
    estimator = KMeans(k=2, featuresCols=["x0", "x1"])
    assert "distinct" not in get_verdict(estimator, make_numeric_frame(points @ rotation))
    points[points[:, 0] > 1.5, 0] += 1
    assert "distinct" in get_verdict(estimator, make_numeric_frame(points @ rotation))


@pytest.mark.parametrize(("side", "feature_count"), [(5, 2), (3, 1)])
def test_verdict_on_grid_with_independent_columns_is_structure(side, feature_count):
    rng = np.random.default_rng(0)
    shape = (1500, feature_count)
    rows = make_numeric_frame(rng.integers(side, size=shape) + rng.normal(0, 0.18, shape))
    verdict = get_verdict(KMeans(k=side**feature_count, featuresCols=list(rows)), rows)
    assert verdict.endswith("for random rows).")


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("topic_count", [1, 4])
def test_verdict_on_sparse_rows_is_structure_only_with_topics(topic_count, distance):
    rng = np.random.default_rng(0)
    starts = 40 * rng.integers(topic_count, size=400)
    words = [start + np.sort(rng.choice(40, 8, replace=False)) for start in starts]
    rows = make_frame(features=[Vectors.sparse(1000, indices, np.ones(8)) for indices in words])
    verdict = get_verdict(KMeans(k=4, distanceMeasure=distance), rows)
    assert (NO_STRUCTURE in verdict) == (topic_count == 1)


@pytest.mark.parametrize("params", [{}, {"trim": 0.1}, {"balanced": True}, {"weightCol": "weight"}])
def test_report_silhouette_beyond_the_sample_equals_that_of_evaluate(params, set_tuning):
    set_tuning(
        SamplingTuning(default_rows=600, rows_per_cluster=10),
        SilhouetteTuning(scored_row_count=200),
    )
    rows = make_numeric_frame(make_blobs(3000, 4, spread=3)).assign(weight=np.arange(3000) % 7)
    model = KMeans(k=4, featuresCols=["x0", "x1"], effort=0, **params).fit(rows)
    scores = evaluate(model, rows)
    assert scores["silhouette_error"] > 0
    assert measure_model(model, rows).silhouette == scores["silhouette"]


def test_baseline_of_rows_across_the_antimeridian_is_that_of_rows_elsewhere():
    points = np.random.default_rng(0).normal(0, 3, (300, 2))
    estimator = KMeans(featuresCols=["lat", "lon"], distanceMeasure="haversine")
    baselines = []
    for longitude in (0, 180):
        rows = make_frame(lat=points[:, 0], lon=points[:, 1] + longitude)
        baselines.append(choose_k(estimator, rows, [3]).table[0]["baseline_silhouette"])
    assert baselines[0] == pytest.approx(baselines[1], abs=0.03)


def test_baseline_of_reordered_rows_and_columns_is_the_same(penguin_rows):
    baselines = []
    for rows in (penguin_rows, penguin_rows.iloc[::-1, ::-1]):
        model = KMeans(featuresCols=list(rows), scaling="auto", handleInvalid="skip").fit(rows)
        baselines.append(measure_model(model, rows).baseline)
    assert baselines[0] == baselines[1] is not None


@pytest.mark.parametrize("seed", range(5))
def test_increasing_slopes_match_sklearn_isotonic_regression(seed):
    rises, widths = np.random.default_rng(seed).uniform(0.01, 1, (2, 1 + 7 * seed))
    expected = isotonic_regression(rises / widths, sample_weight=widths)
    np.testing.assert_allclose(_fit_increasing_slopes(rises, widths), expected)
