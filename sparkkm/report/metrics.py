"""The report's measurements of a model on a table: profiles, rules, stability and silhouette."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import ClusterStats
from sparkkm.core.config import FitConfig
from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.input_stats import InputStats
from sparkkm.core.data.sampling import Sample
from sparkkm.core.data.table import TableAdapter
from sparkkm.core.description.distinctions import Distinction, find_distinctions
from sparkkm.core.description.moments import has_named_features
from sparkkm.core.description.profiles import ClusterDescription, describe_clusters
from sparkkm.core.description.rule_counts import CountedRule, explain_clusters
from sparkkm.core.engine.coroutines import Coroutine, run_concurrently
from sparkkm.core.evaluation.baseline import Baseline, estimate_fit_baselines
from sparkkm.core.evaluation.scoring import SampledModel, run_with_model_sample
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.core.training import ALGORITHMS
from sparkkm.report.columns import ProfiledColumns
from sparkkm.report.plot_data import PlotData, find_largest_clusters
from sparkkm.report.row_counts import RowCounts, count_rows
from sparkkm.sql.rules import format_rules

# The time of the silhouette and of the rules grows with k, beyond what a report is worth.
MAX_SILHOUETTE_CLUSTERS = 200
_MAX_RULE_COUNT = 50


class RuleText(NamedTuple):
    """A cluster's rule as a SQL condition, with its precision and recall on all rows."""

    text: str
    precision: float
    recall: float


class DistanceSummary(NamedTuple):
    """By cluster: the rows' weight, the sum of their weighted distances, and the greatest one."""

    weights: Floats
    costs: Floats
    max_distances: Floats
    excludes_outliers: bool


@dataclass(frozen=True)
class ReportMetrics:
    """Measurements of a model on the rows of a table. Clusters are given by their indices.

    Attributes:
        columns: The profiled columns.
        input_stats: The counts of valid and invalid rows.
        cluster_stats: The sizes and weights in the table, or if `is_update` in the model.
        description: Exact per-cluster statistics and column profiles.
        row_counts: The loads, outliers and diverted rows, if the model can have any.
        plot_data: The data behind the figures.
        rules: The rules of the largest clusters, if columns can describe the clusters.
        distinctions: The columns that distinguish each cluster.
        stability: Each cluster's mean Jaccard similarity under resampling, or NaN if not measured.
        silhouette: That of `evaluate`, or None if not measured.
        baseline: What random rows without clusters score, or None if not measured.
        is_update: Whether the table has only the rows that an update added to the model.
    """

    columns: ProfiledColumns
    input_stats: InputStats
    cluster_stats: ClusterStats
    description: ClusterDescription
    row_counts: RowCounts | None
    plot_data: PlotData
    rules: dict[int, RuleText]
    distinctions: list[list[Distinction]]
    stability: Floats
    silhouette: float | None = None
    baseline: Baseline | None = None
    is_update: bool = False

    @property
    def baseline_silhouette(self) -> float | None:
        """The mean silhouette of random rows without clusters, or None if not measured."""
        return None if self.baseline is None else self.baseline.silhouette

    def summarize_distances(self, state: ModelState) -> DistanceSummary:
        """Return the distances that the page shows for the model `state`."""
        counts = self.row_counts
        # A distance table need not have any distance for an unserved row.
        if state.locations and state.outliers and counts:
            return DistanceSummary(
                counts.inlier_weights, counts.inlier_costs, counts.max_inlier_distances, True
            )
        stats = self.description.cluster_stats
        return DistanceSummary(stats.weights, stats.costs, self.description.max_distances, False)

    @staticmethod
    def from_model(
        model: FittedModel,
        table: TableAdapter,
        described_columns: Sequence[str],
        category_columns: Sequence[str],
    ) -> "ReportMetrics":
        """Measure `model` on `table`, which has the rows of the fit or update that just made it.

        `described_columns` are profiled before the features. Those among them in
        `category_columns` are treated as categorical.
        """
        assert model.training is not None
        columns = ProfiledColumns.from_model(model, table, described_columns, category_columns)
        with model.input.open_dataset(table, columns.extra_columns) as dataset:
            return ReportMetrics.from_dataset(model, table, dataset, columns, model.training.sample)

    @staticmethod
    def from_dataset(
        model: FittedModel,
        table: TableAdapter,
        dataset: EncodedDataset,
        columns: ProfiledColumns,
        training_sample: Sample | None = None,
    ) -> "ReportMetrics":
        """Measure `model` on `dataset`, which reads `table` with `columns.extra_columns`.

        `training_sample` is given if `dataset` has the rows of the fit or update. It saves a pass.
        """
        state = model.state
        k = len(state.cluster_ids)
        measurements: list[Coroutine[object]] = [
            describe_clusters(state.assigner, columns.by_alias, with_medians=False),
            count_rows(state),
            _find_rules(state, dataset, training_sample),
        ]
        (description, row_counts, rules), sampled = run_with_model_sample(
            state, dataset, model.config.seed, run_concurrently(measurements)
        )
        stats = description.cluster_stats
        is_update = training_sample is not None and stats.sizes.sum() < state.stats.sizes.sum()
        cluster_stats = state.stats if is_update else stats
        if training_sample is None:
            rules = dataset.run_coroutine(_find_rules(state, dataset, sampled.sample))
        sampled_model = replace(model, state=sampled.state)
        assert sampled.dataset.input_stats is not None
        metrics = ReportMetrics(
            columns=columns,
            input_stats=sampled.dataset.input_stats,
            cluster_stats=cluster_stats,
            description=description,
            row_counts=row_counts,
            plot_data=PlotData.from_sample(sampled_model, sampled.sample, cluster_stats.sizes),
            rules={},
            distinctions=[[] for _ in range(k)],
            stability=np.full(k, np.nan),
            is_update=is_update,
        )
        if is_update:  # the other measurements would need the rows of the earlier runs too
            return metrics
        silhouette, baseline = _measure_separation(sampled, stats, model.config)
        return replace(
            metrics,
            rules=_format_rules(rules, table),
            distinctions=find_distinctions(state, description.profiles, sampled.sample),
            stability=sampled_model.compute_stability(sampled.sample),
            silhouette=silhouette,
            baseline=baseline,
        )


def _find_rules(
    state: ModelState, dataset: EncodedDataset, sample: Sample | None
) -> Coroutine[dict[int, CountedRule]]:
    """Fit rules for the largest clusters to `sample`, if there is one, and count them in a pass."""
    if sample is None or not has_named_features(state):
        return {}
    clusters = find_largest_clusters(state.stats.sizes, _MAX_RULE_COUNT)
    rules = yield from explain_clusters(state, dataset.pipeline, sample, clusters)
    return dict(zip(clusters.tolist(), rules, strict=True))


def _format_rules(rules: dict[int, CountedRule], table: TableAdapter) -> dict[int, RuleText]:
    """Return `rules`, by cluster index, as conditions on the columns of `table`."""
    if not rules:
        return {}
    texts = format_rules(list(rules.values()), table)
    return {
        cluster: RuleText(text, rule.precision, rule.recall)
        for (cluster, rule), text in zip(rules.items(), texts, strict=True)
    }


def _measure_separation(
    sampled: SampledModel, stats: ClusterStats, config: FitConfig
) -> tuple[float | None, Baseline | None]:
    """Return the silhouette that `evaluate` gives and its baseline, or None where not measured.

    `stats` has the cluster sizes of all rows of `sampled.dataset`.
    """
    pipeline = sampled.state.pipeline
    k = len(sampled.state.cluster_ids)
    if k > MAX_SILHOUETTE_CLUSTERS:
        return None, None
    silhouette = sampled.estimate_silhouette(config.seed, sampled.count_inliers(stats)).value
    # The summary of a map gives distances, and needs no baseline.
    if silhouette is None or pipeline.measure.input_spec.is_geographic:
        return silhouette, None
    algorithm_type = ALGORITHMS[config.algorithm]
    baselines = estimate_fit_baselines(
        algorithm_type, config, pipeline, sampled.inlier_sample, [(sampled.state.assigner, stats)]
    )
    return silhouette, baselines.get(k)
