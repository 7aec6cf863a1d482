"""Ordered categories under Gower's distance, against the definition of R's daisy."""

import numpy as np
import pandas as pd
import pytest

import sparkkm
from sparkkm import BisectingKMeans, InputError, KMeans, KMedoids, plot
from tests.helpers import get_centers, get_column, make_frame

LEVELS = ["lowest", "low", "lower middle", "middle", "upper middle", "high", "highest"]
RATINGS = ["lowest"] * 5 + ["low"] * 4 + ["high"] * 2 + ["highest"] * 3
GOWER = {"k": 2, "featuresCols": ["rating"], "distanceMeasure": "gower", "distanceCol": "distance"}


@pytest.mark.parametrize("estimator_class", [KMeans, BisectingKMeans, KMedoids])
def test_fit_with_ordered_categorical_or_category_orders_groups_by_level(estimator_class, tmp_path):
    text_rows = make_frame(rating=RATINGS)
    ordered_rows = make_frame(rating=pd.Categorical(RATINGS, LEVELS, ordered=True))
    estimator_class(**GOWER).fit(ordered_rows).save(tmp_path)
    param_model = estimator_class(**GOWER, categoryOrders={"rating": LEVELS}).fit(text_rows)
    for model in (sparkkm.load(tmp_path), param_model):
        scored = model.transform(text_rows)
        assert get_column(scored) == [0] * 9 + [1] * 5
        assert get_column(scored, "distance") == pytest.approx([0] * 5 + [1 / 6] * 6 + [0] * 3)
        assert get_centers(model).tolist() == [[0], [6]]
        assert model.predict({"rating": "Upper middle"}) == 1
        assert model.clusterNames == {0: "low rating", 1: "high rating"}
    assert param_model.describe(text_rows)["rating=low"].tolist() == pytest.approx([4 / 9, 0])


@pytest.mark.parametrize(
    "values",
    [
        pd.cut([1, 1, 2, 8, 9], range(10)),
        pd.Categorical([10, 10, 1000, 20, 5], [10, 1000, 1, 2, 3, 20, 5], ordered=True),
        pd.Categorical(list("aaAzZ"), list("aAbcdzZ"), ordered=True),
    ],
    ids=["intervals", "numbers", "letter case"],
)
def test_fit_with_ordered_categorical_of_any_type_groups_by_level(values):
    rows = make_frame(rating=values)
    assert get_column(KMeans(**GOWER).fit(rows).transform(rows)) == [0, 0, 0, 1, 1]


def test_plot_profile_with_ordinal_column_prints_mean_level():
    model = KMeans(**GOWER, categoryOrders={"rating": LEVELS}).fit(make_frame(rating=RATINGS))
    [axes] = plot.profile(model).axes
    assert [float(text.get_text()) for text in axes.texts] == pytest.approx([4 / 9, 5.6], abs=0.01)


def test_fit_with_category_cols_ignores_order():
    rows = make_frame(rating=pd.Categorical(RATINGS, LEVELS, ordered=True))
    model = KMeans(**GOWER, categoryCols=["rating"]).fit(rows)
    assert set(get_column(model.transform(rows), "distance")) == {0, 1}


def test_refit_with_inserted_levels_keeps_ids():
    rows = make_frame(rating=RATINGS)
    previous = KMeans(**GOWER, categoryOrders={"rating": LEVELS}).fit(rows)
    model = KMeans(**GOWER, categoryOrders={"rating": [*"abcdef", *LEVELS]}).refit(rows, previous)
    assert [(match.id, match.drift) for match in model.alignment] == [(0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"categoryOrders": {"rating": LEVELS[1:]}, "handleInvalid": "keep"}, "category 'lowest'"),
        ({"categoryOrders": {"other": LEVELS}}, "not among featuresCols"),
        ({"categoryOrders": {"rating": LEVELS}, "distanceMeasure": "hamming"}, "needs.*gower"),
    ],
)
def test_fit_with_invalid_category_orders_raises(params, message):
    with pytest.raises(InputError, match=message):
        KMeans(**GOWER | params).fit(make_frame(rating=RATINGS))


@pytest.mark.parametrize("prices", [[500, 500], [500, 510]])
def test_transform_with_number_outside_fitted_range_scores_at_most_one(prices):
    rows = make_frame(price=prices, plan=["basic", "basic"])
    model = KMeans(**GOWER | {"k": 1, "featuresCols": list(rows)}).fit(rows)
    scored = model.transform(make_frame(price=[900, -np.float64(1e30)], plan=["basic", "basic"]))
    assert get_column(scored, "distance") == [0.5, 0.5]
