"""The rules of explainClusters, found on Spark DataFrames and run in Spark SQL."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from benchmarks.explanation_checks import measure_rule_errors
from sparkkm import KMeans
from sparkkm.sql.rules import _quote_name
from tests.sql.rule_cases import get_params, make_columns


def explain_and_check(spark, model, df):
    """Return the rules of `model` on `df`, after asserting that Spark counts as they state."""
    rules = model.explainClusters(df)
    model.transform(df).createOrReplaceTempView("scored")
    errors = measure_rule_errors(rules, lambda query: spark.sql(query).first())
    assert not errors.any(), rules[errors > 0].to_dict()
    return rules


@pytest.fixture
def typed_rows(spark, tmp_path):
    """A DataFrame with a column of each type, a struct, and a name that looks like a variable."""
    columns = make_columns()
    columns["wait"] = columns["wait"].cast(pa.int64())
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    df = spark.read.parquet(str(tmp_path / "rows.parquet"))
    zero = F.lit(0)
    df = df.withColumn("wait", F.make_dt_interval(zero, zero, zero, F.col("wait") / 1e6))
    df = df.withColumn("nested", F.struct(F.col("price").alias("unit price")))
    return df.withColumn("${env:HOME}", F.col("price")).withColumn("other", F.lit(1))


@pytest.mark.portable
def test_rules_on_mixed_columns_have_the_stated_counts_on_any_partitioning(spark, typed_rows):
    names = ["order", "flag", "instant", "text"]
    estimator = KMeans(k=5, **get_params(names, "keep"))
    model = estimator.fit(typed_rows)
    rules = explain_and_check(spark, model, typed_rows)
    assert model.explainClusters(typed_rows.repartition(3)).equals(rules)


@pytest.mark.long
@pytest.mark.parametrize("name", [*make_columns(), "nested.`unit price`", "${env:HOME}"])
def test_rules_on_each_column_type_are_exact(spark, typed_rows, name):
    k = 2 if name == "flag" else 3
    params = get_params([name, "other"], "impute")
    model = KMeans(k=k, **params).fit(typed_rows)
    rules = explain_and_check(spark, model, typed_rows)
    assert (rules[["precision", "recall"]] == 1).all(axis=None), rules.to_dict()


@pytest.mark.long
def test_quote_name_for_every_spark_keyword_refers_to_the_column(spark):
    words = [row.keyword for row in spark.sql("SELECT * FROM sql_keywords()").collect()]
    for start in range(0, len(words), 40):  # Spark's planning time grows faster than a query
        chunk = words[start : start + 40]
        columns = ", ".join(f"7 AS `{word}`" for word in chunk)
        names = [_quote_name(word, "spark") for word in chunk]
        terms = ", ".join(f"({name} IN (7) OR {name} IS NULL) AND {name} < 8" for name in names)
        assert all(spark.sql(f"SELECT {terms} FROM (SELECT {columns})").first())
