"""The fitted model: prediction, incremental update, description and evaluation, without Spark.

The pyspark.ml classes, the ETL job, the report and the MLflow wrapper are adapters over it.
"""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkkm.core.bisecting.hierarchy import cut_tree
from sparkkm.core.cluster_stats import ClusterStatsAggregator
from sparkkm.core.config import FitConfig
from sparkkm.core.data.adapters import create_local_table
from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.data.sampling import Sample, SampleSize, draw_sample
from sparkkm.core.data.table import TableAdapter
from sparkkm.core.data.value_prediction import ValuePredictor
from sparkkm.core.data.values import is_read_by_name, to_row_collection
from sparkkm.core.description.contrasts import compute_column_importances
from sparkkm.core.description.dataframe import create_description_dataframe
from sparkkm.core.description.names import generate_cluster_names
from sparkkm.core.description.profiles import describe_clusters, resolve_described_columns
from sparkkm.core.description.rule_counts import CountedRule, check_explainable, explain_clusters
from sparkkm.core.engine.coroutines import run_aggregator, run_concurrently
from sparkkm.core.evaluation.scoring import compute_scores
from sparkkm.core.evaluation.spread import compute_anomaly_scales
from sparkkm.core.incremental import check_updatable, update_incrementally
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model_input import ModelInput
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.refit.alignment import ClusterMatch, align_clusters, match_updated_clusters
from sparkkm.core.stability import compute_stability
from sparkkm.core.training import TrainingInfo
from sparkkm.errors import InputError
from sparkkm.params import DECAY_PARAM, OUTPUT_FIELD_BY_PARAM, check_distinct_columns


@dataclass(frozen=True, eq=False)
class FittedModel:
    """An immutable clustering model. Methods that change it return a new one.

    Attributes:
        state: What the fit learned, which is also what is saved.
        config: The current Params.
        training: Statistics of the fit or the latest update. None for a loaded model.
        alignment: How each cluster relates to those of the previous model, if there is one.
    """

    state: ModelState
    config: FitConfig
    training: TrainingInfo | None = None
    alignment: list[ClusterMatch] | None = None

    @cached_property
    def input(self) -> ModelInput:
        """The columns that the model reads, and their encoding."""
        return ModelInput(self.state, self.config)

    @property
    def pipeline(self) -> FeaturePipeline:
        """The fitted pipeline, with the current feature column names and handleInvalid."""
        return self.input.pipeline

    @property
    def weight_and_demand_columns(self) -> dict[str, str]:
        """Map "weight" to weightCol and "demand" to demandCol, omitting any that is unset."""
        return self.input.weight_and_demand_columns

    @property
    def output_columns(self) -> dict[str, str]:
        """The name of each column that `transform` adds, by field: "cluster", "distance" etc."""
        columns = self.config.output.columns_by_param
        check_distinct_columns(columns)
        return {OUTPUT_FIELD_BY_PARAM[param]: name for param, name in columns.items() if name}

    @property
    def cluster_names(self) -> dict[int, str]:
        """By cluster id: the custom name, or else one generated from distinguishing features."""
        return dict(zip(self.state.cluster_ids.tolist(), self._names, strict=True))

    @cached_property
    def _names(self) -> list[str]:
        """The name of each cluster, cached because thousands of them take a second."""
        return generate_cluster_names(self.state)

    @property
    def feature_importances(self) -> pd.Series:
        """Each column's or vector element's share of the variance between the clusters."""
        if self.state.locations is not None:
            raise InputError(
                "featureImportances needs features, but the model was fitted on a distanceTable."
            )
        if not self.state.stats.weights.any():
            raise InputError(
                "featureImportances needs the clusters' weights, which an imported model lacks. "
                "Pass its rows to import_model, or refit it."
            )
        schema = self.pipeline.schema
        names = [column.name for column in schema.columns]
        index = pd.Index(schema.get_feature_names() if schema.is_vector else names, name="column")
        return pd.Series(compute_column_importances(self.state), index, name="importance")

    def with_custom_names(self, names: Mapping[int, str]) -> "FittedModel":
        """Return a copy in which `names`, by cluster id, are added to the custom names."""
        cluster_ids = self.state.cluster_ids.tolist()
        custom_names = dict(self.state.custom_names)
        for cluster_id, name in names.items():
            if cluster_id not in cluster_ids:
                raise InputError(
                    f"No cluster has the id {cluster_id!r}. The ids are "
                    f"{reprlib.repr(cluster_ids)}."
                )
            if not isinstance(name, str) or not name.strip():
                raise InputError(
                    f"The name of cluster {cluster_id} must be a non-blank string, not {name!r}."
                )
            custom_names[int(cluster_id)] = name
        return replace(self, state=replace(self.state, custom_names=custom_names))

    def with_medoid_names(self, names: Mapping[int, str]) -> "FittedModel":
        """Return a copy with `names`, by cluster id, as the display names of the medoid rows."""
        return replace(self, state=replace(self.state, medoid_names=names))

    def add_run_id(self, run_id: str | None) -> "FittedModel":
        """Return a copy that records `run_id` as one of the runs whose rows it includes."""
        return replace(self, state=self.state.add_run_id(run_id))

    def align_to(self, previous: ModelState) -> "FittedModel":
        """Return a copy whose clusters take the ids of their matches in `previous`."""
        state, alignment = align_clusters(self.state, previous)
        return replace(self, state=state, alignment=alignment)

    def cut_tree(self, k: int) -> "FittedModel":
        """Return a bisecting model pruned to its first `k` - 1 splits, with new cluster ids."""
        state, cost = cut_tree(self.state, k)
        training = self.training and replace(self.training, cost_history=[cost])
        return FittedModel(state, self.config, training)

    def create_predictor(self, has_weight_and_demand: bool = False) -> Predictor:
        """Return a predictor of batches. `has_weight_and_demand` is true if they hold both."""
        state = self.state
        has_name_column = bool(self.config.output.columns_by_param["nameCol"])
        has_anomaly_column = bool(self.config.output.columns_by_param["anomalyScoreCol"])
        return Predictor(
            pipeline=self.pipeline,
            assigner=state.assigner,
            cluster_ids=state.cluster_ids,
            centers=state.reference_points,
            raise_on_invalid=self.config.input.handle_invalid == "error",
            outlier_threshold=state.outlier_threshold,
            attribute_reader=self.input.get_attribute_reader(has_weight_and_demand),
            top_n=self.config.output.top_n,
            cluster_names=self._names if has_name_column else (),
            anomaly_scales=compute_anomaly_scales(state) if has_anomaly_column else None,
        )

    def predict(self, value: Any) -> Any:
        """Return the cluster id of one row, or an array of ids for a matrix or in-memory table.

        Unless handleInvalid is "error", an invalid row gives None, or -1 in an array.
        """
        predictor = self._value_predictor
        rows = to_row_collection(value)
        if rows is None:
            return predictor.predict_row(value)
        if not (self.state.constraints and is_read_by_name(self.pipeline, rows)):
            return predictor.predict_matrix(rows)
        # Under constraints, a table's id, weight and demand columns affect the assignment too.
        table = create_local_table(rows)
        batch = table.read_batch(self.input.create_projection(table))
        if self.input.has_weight_and_demand(table):
            return predictor.demand_predictor.predict_ids(batch)
        return predictor.default_predictor.predict_ids(batch)

    def compute_center_distances(self, batch: pa.RecordBatch) -> Floats:
        """Return the distance from each row of `batch` to each center. Invalid rows get NaN."""
        measure = self.pipeline.measure
        distances = np.full((len(batch), len(self.state.cluster_ids)), np.nan)
        start = 0
        for chunk in self.pipeline.split_batch(batch):
            rows = self.pipeline.transform_batch(chunk)
            if rows.invalid_rows:
                self.create_predictor().predict_ids(chunk)  # raises if that is an error
            reduced = measure.compute_reduced_distances(rows.values, self.state.reference_points)
            distances[start : start + len(chunk)][rows.is_valid] = measure.to_distances(reduced)
            start += len(chunk)
        return distances

    @cached_property
    def _value_predictor(self) -> ValuePredictor:
        """The predictor of Python values, cached because building it costs more than one row."""
        default_predictor = self.create_predictor()
        reader = self.input.get_attribute_reader(has_weight_and_demand=True)
        demand_predictor = replace(default_predictor, attribute_reader=reader)
        return ValuePredictor(default_predictor, demand_predictor, self.input.constraint_columns)

    def transform(
        self,
        table: TableAdapter,
        keep_skipped: bool = False,
        extra_columns: Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return the DataFrame that `table` wraps, with `output_columns` appended.

        Args:
            table: The rows to assign.
            keep_skipped: Give a null prediction to the rows that handleInvalid="skip" would drop.
            extra_columns: Column names for further `Predictor` fields, such as "unseen".
            metadata: Additional metadata for the prediction column.
        """
        predictor = self.create_predictor(self.input.has_weight_and_demand(table))
        table.check_output_columns(self.config.output.columns_by_param)
        projection = self.input.create_projection(table)
        columns = {**self.output_columns, **(extra_columns or {})}
        drop_invalid = self.config.input.handle_invalid == "skip" and not keep_skipped
        ml_attribute = {"type": "nominal", "num_vals": self.state.next_cluster_id}
        column_metadata = {"ml_attr": ml_attribute, **(metadata or {})}
        return table.append_predictions(
            projection, predictor, columns, drop_invalid, column_metadata
        )

    def check_updatable(self) -> None:
        """Raise InputError if the model does not support `update`."""
        check_updatable(self.state)

    def update(
        self, table: TableAdapter, decay: float = 1.0, run_id: str | None = None
    ) -> "FittedModel":
        """Return a k-means model that also includes the rows of `table`.

        The weight of the earlier rows is first multiplied by `decay`. If the model already
        includes the run `run_id`, it is returned unchanged.
        """
        decay = DECAY_PARAM.validate_value(decay)
        self.check_updatable()
        if run_id in self.state.run_ids:
            return self
        with self.open_dataset(table) as dataset:
            state, training = update_incrementally(self.state, dataset, decay, self.config)
        alignment = match_updated_clusters(state, self.state)
        return FittedModel(state.add_run_id(run_id), self.config, training, alignment)

    def compute_cost(self, table: TableAdapter) -> float:
        """Return the weighted total cost of the rows of `table` under this model."""
        aggregator = ClusterStatsAggregator(self.state.objective)
        with self.open_dataset(table) as dataset:
            stats, _ = dataset.run_coroutine(run_aggregator(aggregator))
        return stats.total_cost

    def compute_scores(self, table: TableAdapter) -> dict[str, Any]:
        """Return the cost, the silhouette and the other validity indices on `table`, by name."""
        with self.open_dataset(table) as dataset:
            return compute_scores(self.state, dataset, self.config.seed)._asdict()

    def compute_stability(self, sample: Sample) -> Floats:
        """Return each cluster's mean Jaccard similarity to refits on resamples of `sample`."""
        return compute_stability(self.state, self.config, sample)

    def describe_clusters(
        self, table: TableAdapter, column_names: Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Return per-cluster statistics of `table`, with a profile of each of `column_names`.

        By default the raw feature columns are profiled.
        """
        if column_names is None:
            column_names = self._list_feature_columns(table)
        with self.open_described_dataset(table, column_names, ()) as (dataset, columns):
            sample_size = SampleSize(1, self.config.tuning)
            sampling = draw_sample(sample_size, self.config.seed, dataset.source.min_row_count)
            profiling = describe_clusters(self.state.assigner, columns, True)
            description, sample = dataset.run_coroutine(run_concurrently([profiling, sampling]))
        stability = self.compute_stability(sample)
        return create_description_dataframe(self.cluster_names, description, stability)

    def _list_feature_columns(self, table: TableAdapter) -> list[str]:
        """Return the scalar feature columns. Under distanceTable, those of the map in `table`."""
        if self.state.locations is not None:
            return list(filter(table.has_column, self.state.locations.feature_names))
        schema = self.pipeline.schema
        return [] if schema.is_vector else [column.name for column in schema.columns]

    def explain_clusters(self, table: TableAdapter) -> list[CountedRule]:
        """Return a rule for each cluster, from a sample of `table` and counted on all its rows."""
        check_explainable(self.state)
        with self.open_dataset(table) as dataset:
            size = SampleSize(self.state.assigner.k, self.config.tuning)
            sampling = draw_sample(size, self.config.seed, dataset.source.min_row_count)
            sample = dataset.run_coroutine(sampling)
            return dataset.run_coroutine(explain_clusters(self.state, dataset.pipeline, sample))

    def open_dataset(self, table: TableAdapter) -> AbstractContextManager[EncodedDataset]:
        """Open the rows of `table`, encoded and weighted as in the fit, for passes."""
        return self.input.open_dataset(table)

    @contextmanager
    def open_described_dataset(
        self, table: TableAdapter, column_names: Sequence[str], category_names: Sequence[str]
    ) -> Iterator[tuple[EncodedDataset, dict[str, Column]]]:
        """Open `table` for profiling `column_names`, of which `category_names` are categorical.

        Yields:
            The dataset, and the profiled columns by their field name in its batches.
        """
        extra_columns, columns = resolve_described_columns(
            table, self.pipeline.schema.columns, column_names, category_names
        )
        with self.input.open_dataset(table, extra_columns) as dataset:
            yield dataset, columns
