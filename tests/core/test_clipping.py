"""Centers and averages where `scaling="auto"` clips a whole cluster."""

import numpy as np
import pytest

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, plot
from tests.helpers import get_centers, get_column, make_frame, make_vector_frame

DISCOUNTS = np.concatenate([np.zeros(950), np.linspace(0.7, 0.8, 50)])


@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans])
@pytest.mark.parametrize("sign", [1, -1])
def test_fit_with_clipped_cluster_reports_its_mean(estimator_class, sign, tmp_path):
    rows = make_frame(discount=sign * DISCOUNTS)
    estimator_class(k=2, featuresCols=["discount"], scaling="auto").fit(rows).save(tmp_path)
    assert get_centers(sparkkm.load(tmp_path)).ravel() == pytest.approx([0, sign * 0.75])


@pytest.mark.parametrize("seed", range(12))
def test_fit_with_rare_distant_groups_reports_centers_among_members(seed, small_sample):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 1], (1500, 3)) * rng.choice([0, 1, 1], 3) * rng.normal(size=(1500, 3))
    for feature, size in enumerate(rng.integers(3, 60, 3)):
        distant_values = rng.choice([-40, 25, 1000]) * rng.uniform(1, 1.2, size)
        values[rng.choice(1500, size, replace=False), feature] = distant_values
    rows = make_vector_frame(values, weight=rng.integers(1, 4, 1500))
    estimator_class = (KMeans, BisectingKMeans)[seed % 2]
    measure = ("euclidean", "manhattan")[seed // 2 % 2]
    estimator = estimator_class(k=8, scaling="auto", weightCol="weight", distanceMeasure=measure)
    models = [estimator.fit(rows)]
    if estimator_class is BisectingKMeans:
        models.append(models[0].cut(5))
    for model in models:
        labels = np.array(get_column(model.transform(rows)))
        for cluster_id, center in enumerate(model.clusterCenters()):
            members = values[labels == cluster_id]
            assert (members.min(axis=0) - 1e-9 <= center).all()
            assert (center <= members.max(axis=0) + 1e-9).all()


@pytest.mark.parametrize("params", [{"featuresCols": ["spend"]}, {}], ids=["raw", "vector"])
def test_plot_profile_with_clipped_values_prints_unclipped_averages(params):
    spend = np.concatenate([np.zeros(949), [-950.0], np.linspace(700, 800, 50)])
    model = KMeans(scaling="auto", **params).fit(make_vector_frame(spend, spend=spend))
    [axes] = plot.profile(model).axes
    assert [float(text.get_text()) for text in axes.texts] == [-1, 750]


def test_update_with_cluster_already_clipped_tracks_its_mean():
    model = KMeans(featuresCols=["x"], scaling="auto").fit(make_frame(x=DISCOUNTS))
    updated = model.update(make_frame(x=2 * DISCOUNTS)).update(make_frame(x=[0.0]))
    assert get_centers(updated).ravel() == pytest.approx([0, 1.125])


@pytest.mark.parametrize("decay", [0, 0.5])
def test_update_with_growing_groups_tracks_means_until_it_raises(decay):
    values = np.random.default_rng(0).normal([20, 40], 0.1, (200, 2))
    model = KMeans(featuresCols=["x"], scaling="auto").fit(make_frame(x=values.ravel()))
    sums = values.sum(axis=0)
    weight = 200
    while (expected := (decay * sums + 1.05 * values.sum(axis=0)) / (decay * weight + 200))[1] < 60:
        values = 1.05 * values
        weight = decay * weight + 200
        sums = expected * weight
        model = model.update(make_frame(x=values.ravel()), decay)
        assert np.sort(get_centers(model).ravel()) == pytest.approx(expected)
    with pytest.raises(InputError, match=r"beyond the range of 'x'.*Use refit"):
        model.update(make_frame(x=1.05 * values.ravel()), decay)


def test_update_with_one_extreme_row_does_not_move_centers():
    values = np.random.default_rng(0).normal([20, 40], 1, (200, 2)).ravel()
    model = KMeans(featuresCols=["x"], scaling="auto").fit(make_frame(x=values))
    assert get_centers(model.update(make_frame(x=[1e12]))) == pytest.approx(
        get_centers(model), abs=0.2
    )
