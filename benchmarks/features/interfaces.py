"""The two ways to use a feature on one input: through the library, or through a job."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
from pyspark.sql import SparkSession

import sparkkm
from benchmarks.features.inputs import FEATURE_COLUMNS, Input, K
from benchmarks.harness import SEED
from sparkkm.etl.cli import main


@dataclass
class Library:
    """The library on `input`, as a DataFrame of `spark`, or of pandas if that is None."""

    input: Input
    spark: SparkSession | None

    @cached_property
    def df(self):
        """The rows. Spark reads them from Parquet in each call."""
        return (
            self.spark.read.parquet(self.input.get_path("rows")) if self.spark else self.input.rows
        )

    @cached_property
    def model(self):
        """The default k-means model."""
        return self.fit()

    def create_estimator(self, estimator_type=sparkkm.KMeans, **params):
        """Return an estimator in which `params` override the defaults. None unsets a Param."""
        params = {"k": K, "featuresCols": FEATURE_COLUMNS, "scaling": "auto", "seed": SEED} | params
        return estimator_type(
            **{name: value for name, value in params.items() if value is not None}
        )

    def fit(self, estimator_type=sparkkm.KMeans, **params):
        """Fit the estimator of `create_estimator`, and return its model."""
        return self.create_estimator(estimator_type, **params).fit(self.df)

    def transform(self, model) -> None:
        """Compute the columns that `model` adds to the rows, and discard them."""
        result = model.transform(self.df)
        if not isinstance(result, pd.DataFrame):
            result.drop(*self.df.columns).write.format("noop").mode("overwrite").save()


@dataclass
class Job:
    """`run_job` on `input`, in the session `spark`, or on the local engine if that is None."""

    input: Input
    spark: SparkSession | None

    @property
    def engine(self) -> str:
        """The value of the option `engine`."""
        return "spark" if self.spark else "local"

    @property
    def table_name(self) -> str:
        """The catalog table for the assignments."""
        return f"features.assignments_{self.input.row_count}"

    def get_output(self, name: str) -> str:
        """Return the path of this engine's output `name`."""
        return self.input.get_path(f"{self.engine}-{name}")

    def run_command(self, command: str, output: str = "scratch", **options) -> None:
        """Run `command` on the Parquet rows, unless `options` name another input."""
        options = {"input": self.input.get_path("rows"), "engine": self.engine} | options
        output_path = self.get_output(output)
        sparkkm.run_job(command, spark=self.spark, output=output_path, overwrite=True, **options)

    def fit(self, **options) -> None:
        """Run a fit in which `options` override the defaults. None unsets an option."""
        defaults = {"k": K, "features": FEATURE_COLUMNS, "scaling": "auto", "seed": SEED}
        self.run_command("fit", **defaults | options)

    def roll_back(self, output: str, run_id: str) -> None:
        """Make the kept run `run_id` of `output` live again."""
        if exit_code := main(["rollback", self.get_output(output), run_id]):
            raise RuntimeError(f"sparkkm rollback exited with code {exit_code}.")
