"""Normalization of categories, and the checks on categorical columns."""

import unicodedata
from decimal import Decimal

import pytest

from sparkkm import InputError, KMeans, KMeansModel
from tests.helpers import get_column, make_frame

CITIES = ["Lyon", "Lyon", "lyon", "Lyon ", "Zürich", unicodedata.normalize("NFD", "ZÜRICH\u00a0")]


def test_fit_with_category_variants_merges_them_under_most_frequent(tmp_path):
    df = make_frame(city=[*CITIES, "Zürich"])
    KMeans(featuresCols=["city"], distanceCol="distance").fit(df).save(str(tmp_path / "model"))
    model = KMeansModel.load(str(tmp_path / "model"))
    assert model.featureNames == ["city=Lyon", "city=Zürich"]
    scored = model.transform(make_frame(city=[" LYON", "zürich."]))
    assert get_column(scored, "distance") == [0, 0]


def test_fit_with_exact_categories_keeps_variants_distinct():
    model = KMeans(featuresCols=["city"], exactCategories=True).fit(make_frame(city=CITIES))
    assert model.numFeatures == 5


def test_transform_with_code_of_another_type_matches_its_category():
    estimator = KMeans(featuresCols=["code"], categoryCols=["CODE"], distanceCol="distance")
    model = estimator.fit(make_frame(code=[1.0, 1.0, 2e7]))
    decimals = [Decimal("1.000"), Decimal("20000000.000")]
    for codes in ([1, 20_000_000], ["1", "20000000"], decimals):
        scored = model.transform(make_frame(code=codes))
        assert get_column(scored) == [0, 1]
        assert get_column(scored, "distance") == [0, 0]
    assert [model.predict([code]) for code in (1, 2e7)] == [0, 1]


def test_fit_with_leading_or_trailing_zeros_keeps_codes_distinct():
    df = make_frame(code=["7", "007", "7.000", "7.1", "7.10"])
    assert KMeans(featuresCols=["code"], categoryCols=["code"]).fit(df).numFeatures == 5


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "30"],
        ["0", "1", "NA"],
        ["1,5", " 2,5", "1e3"],
        ["USD 12.50", "USD 3.00"],
        ["unknown"] * 9 + ["20", "30"],
        ["2024-01-01", "2024-01-02"],
    ],
)
def test_fit_with_numbers_or_dates_as_text_raises_unless_categories_are_requested(values):
    df = make_frame(x=values)
    with pytest.raises(InputError, match=r"'x' holds (numbers|dates).*categoryCols"):
        KMeans(featuresCols=["x"]).fit(df)
    for params in ({"categoryCols": ["x"]}, {"distanceMeasure": "hamming"}):
        assert KMeans(featuresCols=["x"], **params).fit(df).numFeatures == len(set(values))


def test_fit_with_category_col_outside_features_raises():
    with pytest.raises(InputError, match="names 'y', which is not among"):
        KMeans(featuresCols=["x"], categoryCols=["y"]).fit(make_frame(x=[1], y=[2]))


def test_transform_with_imputation_enabled_after_hamming_fit_imputes_mode():
    df = make_frame(size=[1.0, 1.0, 2.0], kind=list("aab"))
    estimator = KMeans(featuresCols=list(df), distanceMeasure="hamming", distanceCol="distance")
    model = estimator.fit(df).setHandleInvalid("impute")
    assert get_column(model.transform(make_frame(size=[None], kind=["a"])), "distance") == [0]
