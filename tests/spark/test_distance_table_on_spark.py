"""A fit with `distanceTable` gives the same model on Spark as in memory."""

import pytest

from sparkkm import InputError, KMedoids, KMedoidsModel
from sparkkm.core.constraints.fit import ConstrainedFitTuning
from sparkkm.spark.store import SparkModelStore
from tests.distance_tables import make_problem
from tests.helpers import make_spark_frame


@pytest.mark.portable
def test_fit_with_distance_table_and_capacity_equals_fit_in_memory(
    spark, passes_on_executors, set_tuning, tmp_path, monkeypatch
):
    set_tuning(ConstrainedFitTuning(max_budget_seconds=0.1))
    problem = make_problem(0, 60, 10, is_spatial=True, missing_fraction=0.1)
    frame = make_spark_frame(spark, 2, **problem.rows)
    estimator = KMedoids(
        k=3,
        idCol="id",
        featuresCols=["x", "y"],
        weightCol="weight",
        capacity=70,
        distanceCol="distance",
        distanceTable=problem.to_pairs(),
    )
    expected = estimator.fit(problem.rows)
    model = estimator.fit(frame)
    assert model.medoidIds == expected.medoidIds
    assert model.state.original_centers.tolist() == expected.state.original_centers.tolist()

    monkeypatch.setattr("sparkkm.ml.saving.create_store", lambda *_: SparkModelStore(spark))
    model.save(tmp_path / "model")
    scored = KMedoidsModel.load(tmp_path / "model").transform(frame.drop("x", "y"))
    columns = ["id", "prediction", "distance"]
    expected_rows = expected.transform(problem.rows)[columns].itertuples(index=False, name=None)
    assert sorted(map(tuple, scored.select(columns).collect())) == sorted(expected_rows)
    with pytest.raises(InputError, match="duplicate id"):
        estimator.fit(frame.union(frame))
