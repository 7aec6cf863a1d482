"""Tests of the data that each function in `sparkkm.plot` draws."""

from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnchoredOffsetbox
from matplotlib.text import Annotation, Text
from pyspark.ml.linalg import Vectors
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import haversine_distances

from sparkkm import BisectingKMeans, InputError, KMeans, KMeansModel, KMedoids, choose_k, plot
from tests.helpers import get_centers, make_blobs, make_frame, make_vector_frame


def test_scatter_with_haversine_has_longitude_on_x_and_latitude_on_y():
    rows = [50, -100] + make_blobs(60, 2) / 10
    model = KMeans(distanceMeasure="haversine").fit(make_vector_frame(rows))
    [axes] = plot.scatter(model).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("longitude", "latitude")
    np.testing.assert_allclose(
        np.sort(axes.collections[0].get_offsets()[:, 0]), np.sort(rows[:, 1])
    )
    np.testing.assert_allclose(
        [text.get_position() for text in axes.texts], get_centers(model)[:, ::-1]
    )


def test_scatter_with_many_features_matches_sklearn_pca():
    rows = make_blobs(200, 3, features=20)
    [axes] = plot.scatter(KMeans(k=3).fit(make_vector_frame(rows))).axes
    np.testing.assert_allclose(
        np.std(axes.collections[0].get_offsets(), axis=0), PCA(2).fit_transform(rows).std(axis=0)
    )


def test_scatter_with_sparse_rows_matches_dense_pca():
    rows = make_blobs(200, 3, features=80) * (np.random.default_rng(0).random((200, 80)) < 0.2)
    vectors = [Vectors.sparse(80, np.flatnonzero(row), row[row != 0]) for row in rows]
    [axes] = plot.scatter(KMeans(k=3).fit(make_frame(features=vectors))).axes
    stds = np.std(axes.collections[0].get_offsets(), axis=0)
    np.testing.assert_allclose(stds, PCA(2).fit_transform(rows).std(axis=0))


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_scatter_with_up_to_three_rows_preserves_distances(row_count):
    [axes] = plot.scatter(KMeans(k=1).fit(make_vector_frame(np.eye(4)[:row_count]))).axes
    assert pdist(axes.collections[0].get_offsets()) == pytest.approx([2**0.5] * comb(row_count, 2))


SIX_ROWS = make_vector_frame([0, 1, 10, 11, 12, 30])


def get_bar_heights(figure):
    return [bar.get_height() for bar in figure.axes[0].patches]


def test_sizes_with_loaded_model_requires_dataset(tmp_path):
    KMeans(k=3).fit(SIX_ROWS).save(tmp_path / "model")
    loaded = KMeansModel.load(tmp_path / "model")
    assert get_bar_heights(plot.sizes(loaded, SIX_ROWS[:5])) == [3, 2, 0]
    with pytest.raises(InputError, match="Pass a DataFrame"):
        plot.sizes(loaded)


def test_profile_with_one_feature_shows_cluster_means():
    [axes] = plot.profile(KMeans(k=3).fit(SIX_ROWS)).axes
    assert [text.get_text() for text in axes.texts] == ["11", "0.5", "30"]


def test_cost_history_with_initial_centers_shows_every_pass():
    model = KMeans(initialCenters=[[0], [1]]).fit(SIX_ROWS)
    [line] = plot.cost_history(model).axes[0].lines
    assert list(line.get_ydata()) == model.summary.costHistory
    assert line.get_ydata()[0] == 9**2 + 10**2 + 11**2 + 29**2


def test_sweep_with_three_ks_marks_chosen_k():
    choice = choose_k(KMeans(), SIX_ROWS, [2, 3, 4])
    silhouette_axes, cost_axes = plot.sweep(choice).axes
    assert list(cost_axes.lines[0].get_ydata()) == pytest.approx([134.8, 2.5, 1])
    assert list(silhouette_axes.lines[1].get_xdata()) == [choice.k] == [3]


def test_dendrogram_with_three_leaves_joins_at_cost_before_each_split():
    [axes] = plot.dendrogram(BisectingKMeans(k=3).fit(SIX_ROWS)).axes
    join_heights = [line[1, 1] for lines in axes.collections for line in lines.get_segments()]
    assert sorted(join_heights) == pytest.approx([134.8, 6 * np.var([0, 1, 10, 11, 12, 30])])


def test_drift_after_refit_has_bar_per_cluster_and_renders_png():
    figure = plot.drift(
        KMeans().refit(make_vector_frame([1, 10]), KMeans().fit(make_vector_frame([0, 10])))
    )
    assert get_bar_heights(figure) == [0.1, 0]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name", ["scatter", "sizes", "profile", "cost_history", "dendrogram", "drift"]
)
def test_plot_with_ax_draws_only_on_those_axes(name):
    model = BisectingKMeans(k=3).fit(SIX_ROWS)
    figure = Figure()
    other_axes, axes = figure.subfigures(1, 2)[0].subplots(2)
    assert getattr(plot, name)(model.alignTo(model), ax=axes) is figure
    assert axes.has_data()
    assert not other_axes.has_data()
    assert len(figure.axes) == 2


def test_sweep_with_one_or_two_axes_draws_silhouette_first():
    choice = choose_k(KMeans(), SIX_ROWS, [2, 3, 4])
    subplots = Figure().subplots(3)
    plot.sweep(choice, ax=subplots[0])
    plot.sweep(choice, ax=subplots[1:])
    assert [axes.get_ylabel() for axes in subplots] == ["silhouette", "silhouette", "cost"]
    with pytest.raises(InputError, match="one Axes or two, but it has 3"):
        plot.sweep(choice, ax=subplots)
    with pytest.raises(InputError, match="one matplotlib Axes, but it is a ndarray"):
        plot.sizes(choice.model, ax=subplots)


def fit_depots(names=None):
    """Fit two depots on a parallel. Town c cannot have its nearest, and f is beyond 60 km."""
    towns = pd.DataFrame(
        {
            "town": names or list("abcdef"),
            "lat": 60.0,
            "lon": [0.0, 0.1, 0.4, 1.0, 1.1, 3.0],
            "people": [50, 40, 20, 30, 10, 5],
        }
    )
    estimator = KMedoids(featuresCols=["lat", "lon"], distanceMeasure="haversine", idCol="town")
    fixed_ids = towns["town"][[0, 3]].tolist()
    estimator.setParams(weightCol="people", capacity=95, maxDistance=60, fixedIds=fixed_ids)
    return estimator.fit(towns), towns


@pytest.mark.parametrize("passes_dataset", [False, True])
def test_scatter_of_depots_sizes_dots_and_marks_diverted_and_unserved_rows(passes_dataset):
    model, towns = fit_depots()
    [axes] = plot.scatter(model, towns if passes_dataset else None).axes
    dots, diverted, lines, unserved = axes.collections
    people = towns.set_index("lon")["people"][dots.get_offsets()[:, 0].round(6)].to_numpy()
    np.testing.assert_allclose(dots.get_sizes() / dots.get_sizes().max(), people / 50)
    np.testing.assert_allclose(diverted.get_offsets(), [[0.4, 60]])
    np.testing.assert_allclose(lines.get_segments(), [[[0.4, 60], [1.0, 60]]])
    np.testing.assert_allclose(unserved.get_offsets(), [[3.0, 60]])
    legend = [text.get_text() for text in axes.get_legend().get_texts()]
    assert legend[:3] == ["not sent to the\nnearest depot", "unserved", "people 50"]


def test_scatter_of_depots_has_true_scale_and_literal_names():
    model, _ = fit_depots(["$a^$", "b", "c", "_d", "e", "f"])
    figure = plot.scatter(model)
    figure._repr_png_()
    [axes] = figure.axes
    names = [text for text in axes.texts if isinstance(text, Annotation) and text.get_visible()]
    assert {name.get_text(): round(name.xy[0], 6) for name in names} == {"$a^$": 0, "_d": 1}
    [scale] = axes.findobj(AnchoredOffsetbox)
    [bar] = scale.findobj(Line2D)
    bar_km = 6371.0088 * haversine_distances(np.radians([[60, x] for x in bar.get_xdata()]))[0, 1]
    assert [text.get_text() for text in scale.findobj(Text)] == [f"{bar_km:.3g} km"]
    x_pixels, y_pixels = np.diff(axes.transData.transform([(0, 60), (1, 61)]), axis=0)[0]
    assert x_pixels / y_pixels == pytest.approx(0.5, rel=0.02)


def test_scatter_with_crowded_depots_shows_names_that_do_not_overlap():
    towns = pd.DataFrame(np.random.default_rng(0).normal(45, 1, (70, 2)), columns=["lat", "lon"])
    towns["town"] = [f"a town with the number {index}" for index in range(70)]
    estimator = KMedoids(k=70, featuresCols=["lat", "lon"], idCol="town")
    figure = plot.scatter(estimator.setDistanceMeasure("haversine").fit(towns))
    FigureCanvasAgg(figure).draw()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_visible()]
    assert 20 < len(boxes) < 70
    assert not any(first.fully_overlaps(second) for first, second in combinations(boxes, 2))


def test_scatter_with_distance_table_plots_coordinates_or_raises():
    towns = pd.DataFrame({"town": list("abc"), "x": [5.0, 7.0, np.nan], "y": [30.0, 20.0, 10.0]})
    table = pd.DataFrame([[0, 1, 8], [2, 0, 8], [8, 8, 0]], towns["town"], towns["town"])
    estimator = KMedoids(idCol="town", distanceTable=table)
    with pytest.raises(InputError, match="no coordinates"):
        plot.scatter(estimator.fit(towns))
    model = estimator.setFeaturesCols(["x", "y"]).fit(towns)
    figure = plot.scatter(model)
    assert sorted(figure.axes[0].collections[0].get_offsets().tolist()) == [[5, 30], [7, 20]]
    assert "1 without coordinates" in figure.axes[0].get_title("left")
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="no features to profile"):
        plot.profile(model)


def test_plot_with_wrong_kind_of_model_raises_error_that_names_it():
    with pytest.raises(TypeError, match=r"takes a sparkkm model.* not a .*\.KMeans\."):
        plot.scatter(KMeans())
    with pytest.raises(InputError, match="model is a KMeansModel"):
        plot.dendrogram(KMeans().fit(SIX_ROWS))
