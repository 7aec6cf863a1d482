"""The two ways in which `sparkkm fit` trains: a fit on all the rows, or an incremental update."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.model_state import ModelState
from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.gates import check_scorable
from sparkkm.etl.previous_run import PreviousRun
from sparkkm.etl.readers.columns import (
    list_weight_and_demand_columns,
    resolve_input_column,
    select_feature_columns,
)
from sparkkm.etl.readers.distance_table import read_distance_table
from sparkkm.etl.readers.input_table import InputTable
from sparkkm.etl.readers.preparing import (
    parse_input,
    parse_input_for_model,
    read_text_formats,
    select_column_kinds,
)
from sparkkm.etl.readers.text.parsing import ParsedInput
from sparkkm.etl.readers.text.planning import TrainingSchema
from sparkkm.etl.rows import INPUT_CHANGED_MESSAGE
from sparkkm.etl.update_checks import prepare_model_for_update
from sparkkm.etl.writers.metrics import WriteMetrics
from sparkkm.ml.bisecting import BisectingKMeans
from sparkkm.ml.estimator import ClusteringEstimator
from sparkkm.ml.kmeans import KMeans
from sparkkm.ml.kmedoids import KMedoids
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.selection import Choice, choose_k
from sparkkm.progress import start_phase

_ESTIMATOR_CLASSES: dict[str, type[ClusteringEstimator[Any]]] = {
    "kmeans": KMeans,
    "bisecting": BisectingKMeans,
    "kmedoids": KMedoids,
}
# Relative. The write and the fit add the demands in different orders.
_DEMAND_CHECKSUM_TOLERANCE = 1e-9

log = logging.getLogger("sparkkm")


class TrainingResult(NamedTuple):
    """A trained model, and the scores of each k if `--k` gave several."""

    model: ClusteringModel
    k_choice: Choice[Any] | None = None


@dataclass(frozen=True)
class FullTrainer:
    """Fits a model on all the input rows, starting from the previous model if there is one."""

    job: JobConfig
    feature_columns: list[str]
    parsed_input: ParsedInput
    estimator: ClusteringEstimator[Any]
    previous_model: ClusteringModel | None
    # False in a rerun of a first run: it repeats that fit, and takes only the cluster ids.
    is_warm_start: bool

    @staticmethod
    def from_input(
        table: InputTable, job: JobConfig, previous: PreviousRun[ClusteringModel] | None
    ) -> "FullTrainer":
        """Create the estimator, and parse `table` for it."""
        previous_model = previous.model if previous else None
        distance_table = _select_distance_table(table, job, previous_model)
        features, estimator, parsed_input = prepare_fit(table, job, distance_table)
        is_warm_start = previous is not None and previous.is_earlier_run
        return FullTrainer(job, features, parsed_input, estimator, previous_model, is_warm_start)

    @property
    def param_values(self) -> dict[str, Any]:
        """The Params of the model to be trained, by name."""
        return self.estimator.get_param_values()

    def get_input_sizes(self, model: ClusteringModel) -> Ints:
        """Return the number of input rows in each cluster of the trained `model`."""
        return model.state.stats.sizes

    def train_model(self, dataset: Any) -> TrainingResult:
        """Fit or refit on `dataset`, choosing the best k if the job gives several."""
        if self.is_warm_start or self.previous_model is None:
            return self._fit_model(dataset, self.previous_model)
        result = self._fit_model(dataset, None)
        return result._replace(model=result.model.alignTo(self.previous_model))

    def _fit_model(self, dataset: Any, start_model: ClusteringModel | None) -> TrainingResult:
        """Fit on `dataset`, with a warm start from `start_model` if there is one."""
        k_values = self.job.k
        assert k_values
        if len(k_values) > 1:
            choice = choose_k(self.estimator, dataset, k_values, self.job.choose_by, start_model)
            return TrainingResult(choice.model, choice)
        estimator = self.estimator.setK(k_values[0])
        if start_model:
            return TrainingResult(estimator.refit(dataset, start_model))
        return TrainingResult(estimator.fit(dataset))

    def check_assignments(self, model: ClusteringModel, metrics: WriteMetrics) -> None:
        """Raise InputError unless the written rows have the cluster sizes and loads of the fit."""
        sizes = model.summary.clusterSizes
        written_sizes = [metrics.sizes_by_cluster_id[cluster_id] for cluster_id in model.clusterIds]
        if written_sizes != sizes:
            raise InputError(INPUT_CHANGED_MESSAGE)
        check_demand_checksum(metrics, [model.state])


@dataclass(frozen=True)
class IncrementalTrainer:
    """Updates the previous model with the input rows, without reading the earlier rows."""

    job: JobConfig
    feature_columns: list[str]
    parsed_input: ParsedInput
    previous_model: ClusteringModel

    @staticmethod
    def from_input(
        table: InputTable, job: JobConfig, previous: PreviousRun[ClusteringModel]
    ) -> "IncrementalTrainer":
        """Check `job` against the previous model, and parse `table` as that model's fit did."""
        features = [
            resolve_input_column(table, column.name)
            for column in previous.model.state.pipeline.schema.columns
        ]
        requested_features = select_feature_columns(table, job) if job.features else None
        params = _build_estimator_params(table, job, features)
        model = prepare_model_for_update(previous.model, job, params, requested_features)
        kinds = select_column_kinds(table, features, replace(job, weight=model.getWeightCol()))
        directory = previous.directory
        parsed_input = parse_input_for_model(model.core, directory, table, kinds, job)
        # One run's rows may not reveal a decimal mark or a date order, so the fit's formats win.
        formats = parsed_input.formats | read_text_formats(directory)
        return IncrementalTrainer(job, features, replace(parsed_input, formats=formats), model)

    @property
    def param_values(self) -> dict[str, Any]:
        """The Params of the model to be trained, by name."""
        return self.previous_model.get_param_values()

    def get_input_sizes(self, model: ClusteringModel) -> Ints:
        """Return the number of input rows that the update added to each cluster of `model`."""
        return model.state.stats.sizes - self.previous_model.state.stats.sizes

    def train_model(self, dataset: Any) -> TrainingResult:
        """Update the previous model with the rows of `dataset`."""
        start_phase("fit")
        decay = 1.0 if self.job.decay is None else self.job.decay
        return TrainingResult(self.previous_model.update(dataset, decay))

    def check_assignments(self, model: ClusteringModel, metrics: WriteMetrics) -> None:
        """Raise InputError unless the written rows match the update's count and are scorable."""
        if metrics.valid_row_count != self.get_input_sizes(model).sum():
            raise InputError(INPUT_CHANGED_MESSAGE)
        check_scorable(self.job, metrics)


Trainer: TypeAlias = FullTrainer | IncrementalTrainer


def prepare_fit(
    table: InputTable, job: JobConfig, distance_table: Any = None
) -> tuple[list[str], ClusteringEstimator[Any], ParsedInput]:
    """Return the feature columns of a full fit, its estimator without k, and the parsed `table`."""
    if not job.k:
        raise InputError("--k is missing, and there is no model to update yet.")
    has_table = distance_table is not None
    # With a distance table, features only draw the map.
    features = [] if has_table and job.features is None else select_feature_columns(table, job)
    params = _build_estimator_params(table, job, features)
    if has_table:
        params["distanceTable"] = distance_table
    estimator = _ESTIMATOR_CLASSES[job.algorithm](featuresCols=features or None, **params)
    numeric_columns = [
        resolve_input_column(table, name) for name in list_weight_and_demand_columns(job)
    ]
    # A row without coordinates is only missing from the map.
    model_columns = numeric_columns if has_table else [*features, *numeric_columns]
    kinds = select_column_kinds(table, features, job)
    exact_categories = estimator.getExactCategories()
    parsed_input = parse_input(table, kinds, model_columns, job, exact_categories, TrainingSchema())
    return features, estimator, parsed_input


def check_demand_checksum(metrics: WriteMetrics, states: Iterable[ModelState]) -> None:
    """Raise InputError unless the written rows have the loads of the fitted `states`."""
    checksum = 0.0
    for state in states:
        loads = (
            state.constraints.loads[state.cluster_nodes] if state.constraints else state.stats.sizes
        )
        checksum += float((state.cluster_ids + 1) @ loads)
    if not math.isclose(metrics.demand_checksum, checksum, rel_tol=_DEMAND_CHECKSUM_TOLERANCE):
        raise InputError(INPUT_CHANGED_MESSAGE)


def create_trainer(
    table: InputTable, job: JobConfig, previous: PreviousRun[ClusteringModel] | None
) -> Trainer:
    """Return the trainer for `job`. The first run under `--update` has no model, so it fits one."""
    if job.update and previous and previous.is_earlier_run:
        return IncrementalTrainer.from_input(table, job, previous)
    return FullTrainer.from_input(table, job, previous)


def _select_distance_table(
    table: InputTable, job: JobConfig, previous_model: ClusteringModel | None
) -> Any:
    """Return the table of `--distance-table`, or else that of `previous_model`, or None."""
    if job.distance_table:
        return read_distance_table(table.engine, job)
    locations = previous_model.state.locations if previous_model else None
    if locations is None or job.algorithm != "kmedoids":
        return None
    log.info("previous: its distance table is used again")
    return locations.table


def _build_estimator_params(
    table: InputTable, job: JobConfig, features: list[str]
) -> dict[str, Any]:
    """Return the job's Params, without those `--categories` that are only described."""
    params = job.estimator_params
    if job.categories:
        params["categoryCols"] = [
            name for name in job.categories if resolve_input_column(table, name) in features
        ]
    return params
