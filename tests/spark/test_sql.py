"""`toSQL` in Spark SQL."""

import os

import pyarrow.parquet as pq
import pytest

from sparkkm import KMeans
from tests.helpers import make_frame
from tests.spark.cases import mark_long
from tests.sql.cases import assert_equals_transform, make_random_case

pytestmark = pytest.mark.portable

SEEDS = range(int(os.environ.get("EXAMPLES", "18")))


@pytest.mark.parametrize("seed", [*SEEDS[:6], *mark_long(*SEEDS[6:])])
def test_to_sql_on_random_mixed_table_equals_transform(
    spark, set_session_time_zone, tmp_path, seed
):
    set_session_time_zone("Europe/Paris")
    model, table = make_random_case(seed)
    pq.write_table(table, tmp_path / "rows.parquet")
    spark.read.parquet(str(tmp_path)).createOrReplaceTempView("scored_by_sql")
    sql_rows = spark.sql(model.toSQL("scored_by_sql")).collect()
    assert_equals_transform(model, table, [row.asDict() for row in sql_rows])


def test_to_sql_with_invalid_row_fails_query(spark):
    spark.sql("VALUES (8), (NULL) AS t(x)").createOrReplaceTempView("scored_by_sql")
    query = KMeans(featuresCols=["x"]).fit(make_frame(x=[0, 9])).toSQL("scored_by_sql")
    with pytest.raises(Exception, match="'x' is null or NaN"):
        spark.sql(query).collect()
