"""Times, intervals and ordered categories give the same clusters on Spark as in pandas."""

from datetime import timedelta

import pyarrow as pa
import pytest

from sparkkm import KMeans
from tests.helpers import get_centers, get_column, make_spark_frame
from tests.time_cases import make_time_case

pytestmark = pytest.mark.portable


def convert_to_spark(spark, rows):
    """Convert a pandas frame. A naive column becomes TimestampNTZ, and a zoned one Timestamp."""
    return make_spark_frame(spark, **{name: pa.array(rows[name]) for name in rows})


@pytest.mark.parametrize(("seed", "is_zoned"), [(1, False), (1, True), (2, True)])
@pytest.mark.long
def test_transform_in_any_session_and_machine_zone_gives_same_clusters(
    spark, seed, is_zoned, set_session_time_zone, set_machine_time_zone
):
    case = make_time_case(seed, is_zoned)
    set_session_time_zone(case.zone)
    model = case.estimator.fit(convert_to_spark(spark, case.training_rows))
    assert get_centers(model) == pytest.approx(get_centers(case.estimator.fit(case.training_rows)))
    expected = case.compute_expected_clusters(model)
    set_machine_time_zone(case.other_zone)
    naive, zoned = case.equivalent_tables[:2]
    assert model.predict(naive).tolist() == expected
    for rows in (naive, zoned):
        # A model of naive times reads an instant in the session's time zone.
        set_session_time_zone(case.zone if rows is zoned and not is_zoned else case.other_zone)
        dataset = convert_to_spark(spark, rows)
        assert get_column(model.transform(dataset)) == expected
        dataset.createOrReplaceTempView("visits")
        assert get_column(spark.sql(model.toSQL("visits"))) == expected
        if (rows is zoned) == is_zoned:
            assert model.predict(dataset.collect()).tolist() == expected


def test_fit_with_interval_column_reads_seconds(spark):
    dataset = spark.sql("SELECT INTERVAL '1' MINUTE * id * id * id AS wait FROM RANGE(3)")
    model = KMeans(featuresCols=["wait"]).fit(dataset)
    assert get_centers(model).tolist() == [[30], [480]]
    assert model.predict([timedelta(minutes=7)]) == 1


def test_fit_with_category_orders_groups_by_level(spark):
    dataset = make_spark_frame(spark, size=["XS"] * 3 + ["S"] * 2 + ["XL"] * 2 + ["XXL"])
    orders = {"size": ["XS", "S", "M", "L", "XL", "XXL"]}
    estimator = KMeans(featuresCols=["size"], distanceMeasure="gower", categoryOrders=orders)
    assert get_column(estimator.fit(dataset).transform(dataset)) == [0] * 5 + [1] * 3
