"""Choosing k: fit every candidate k in shared passes, score them all, and keep the best."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.algorithm import Algorithm, FitResult
from sparkkm.core.cluster_stats import ClusterStats, Objective, get_trim_threshold
from sparkkm.core.config import FitConfig
from sparkkm.core.data.locations import TablePipeline
from sparkkm.core.data.sampling import SampleSize
from sparkkm.core.data.table import TableAdapter
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator, run_concurrently
from sparkkm.core.evaluation.baseline import Baseline, estimate_fit_baselines
from sparkkm.core.evaluation.indices import compute_exact_scores
from sparkkm.core.evaluation.isolation import (
    IsolatedRowFilter,
    find_isolating_clusters,
    find_isolating_fits,
)
from sparkkm.core.evaluation.scoring import Scores
from sparkkm.core.evaluation.service_levels import ServiceLevel, ServiceLevelAggregator
from sparkkm.core.evaluation.silhouette import estimate_silhouettes
from sparkkm.core.fit_context import FitContext, log
from sparkkm.core.kmedoids.table_input import check_rows_are_connected
from sparkkm.core.model_state import ModelState
from sparkkm.core.refit.warm_start import Refit
from sparkkm.core.training import (
    ALGORITHMS,
    PreviousModel,
    TrainingInfo,
    create_algorithm,
    create_model_state,
    finalize_fits,
    open_fit_context,
)
from sparkkm.errors import InfeasibleError
from sparkkm.params import METRIC_IS_LARGER_BETTER

# Two silhouettes are indistinguishable within this many standard errors of their difference.
_SIGNIFICANT_STANDARD_ERRORS = 2


class SelectionResult(NamedTuple):
    """The result of `select_model`.

    Attributes:
        k: The selected number of clusters.
        table: For users, a row for each fit: "k", the fields of `Scores`, "baseline_silhouette",
            for k-medoids the fields of `ServiceLevel`, and "elbow".
        model_state: The model with `k` clusters.
        training_info: The course of its fit.
        notes: Sentences for users on why another k may be as good, or no k is good.
        fits: The model and the course of the fit for each k of `table`, in increasing order.
    """

    k: int
    table: list[dict[str, Any]]
    model_state: ModelState
    training_info: TrainingInfo
    notes: list[str]
    fits: dict[int, tuple[ModelState, TrainingInfo]]


def select_model(
    table: TableAdapter,
    config: FitConfig,
    ks: list[int],
    metric: str,
    previous: PreviousModel | None,
    with_details: bool = True,
) -> SelectionResult:
    """Fit `table` for each of `ks`, and return the model with the best value of `metric`.

    Args:
        table: The input rows.
        config: The Params, with k set to the last of `ks`.
        ks: The numbers of clusters to try, in increasing order.
        metric: A key of `METRIC_IS_LARGER_BETTER`.
        previous: If given, the selected k is refitted from this model, and the outliers of that
            refit do not influence the selection.
        with_details: If false, what the selection does not need is skipped: the baselines, the
            service levels, and the entries of `fits` for the other values of k.
    """
    with open_fit_context(table, config, SampleSize(ks[-1], config.tuning), previous) as context:
        algorithm = create_algorithm(context, config)
        refit = Refit.from_previous(algorithm, previous.state) if previous else None
        sweep_algorithm = refit.inlier_algorithm if refit else algorithm
        sweep = _run_sweep(sweep_algorithm, ks)
        best_k, notes = _select_k(sweep, metric, ks)
        log.info("choose: k=%d has the best %s", best_k, metric)
        results = {best_k: refit.fit(best_k) if refit else sweep.results[best_k]}
        baselines = {}
        if with_details:
            results |= _complete_other_results(algorithm, sweep_algorithm, sweep, best_k)
            baselines = _estimate_baselines(sweep, config)
        notes += _compare_with_baselines(sweep.scores, baselines, best_k)
        for note in notes:
            log.warning("%s", note)
        finalized = finalize_fits(algorithm, list(results.values()), max(best_k, ks[0]))
        fits = dict(sorted(zip(results, finalized, strict=True)))
        service_levels = {}
        if with_details and algorithm.cost_is_distance:
            service_levels = _measure_service_levels(context, fits)
        table_rows = _build_table(sweep.scores, baselines, service_levels)
        return SelectionResult(best_k, table_rows, *fits[best_k], notes, fits)


class _Sweep(NamedTuple):
    """Scored fits. The dicts are keyed by the number of clusters that each fit actually has."""

    # Restricted to the rows that are scored.
    context: FitContext
    results: dict[int, FitResult]
    objectives: dict[int, Objective]
    scores: dict[int, Scores]
    stats: dict[int, ClusterStats]


def _run_sweep(algorithm: Algorithm, ks: list[int]) -> _Sweep:
    """Fit and score each of `ks`. Of fits with equally many clusters, the first is kept."""
    context = algorithm.context
    results = {}
    objectives = {}
    all_results = context.run_coroutine(algorithm.fit_each_k(ks))
    for result in _drop_disconnected_fits(algorithm, all_results):
        assigner = create_model_state(algorithm, result).assigner
        if assigner.k not in results:
            results[assigner.k] = result
            threshold = get_trim_threshold(result.outliers)
            objectives[assigner.k] = Objective(assigner, algorithm.cost_is_distance, threshold)
    last_objective = list(objectives.values())[-1]
    is_trimmed = last_objective.trim_threshold < np.inf
    if is_trimmed:  # all fits are scored on the same rows, to share the distances
        context = context.filter_rows(last_objective.find_inliers)
    scores, stats = _score_fits(context, objectives)
    if is_trimmed:
        scores = {k: scores[k]._replace(cost=result.cost) for k, result in results.items()}
    return _Sweep(context, results, objectives, scores, stats)


def _drop_disconnected_fits(algorithm: Algorithm, results: list[FitResult]) -> list[FitResult]:
    """Return the `results` whose medoids have a distance table's distances from all rows.

    Raises:
        InfeasibleError: If there is no such result.
    """
    pipeline = algorithm.context.dataset.pipeline
    if not isinstance(pipeline, TablePipeline):
        return results

    def find_error(result: FitResult) -> Coroutine[InfeasibleError | None]:
        """Return the error that finalizing `result` would raise, if any."""
        assigner = algorithm.create_objective(result).assigner
        try:
            yield from check_rows_are_connected(pipeline, assigner)
        except InfeasibleError as error:
            return error
        return None

    errors = algorithm.context.run_coroutine(run_concurrently(list(map(find_error, results))))
    if all(errors):
        raise errors[-1]
    return [result for result, error in zip(results, errors, strict=True) if error is None]


def _complete_other_results(
    algorithm: Algorithm, sweep_algorithm: Algorithm, sweep: _Sweep, best_k: int
) -> dict[int, FitResult]:
    """Return the results of `sweep` except for `best_k`, with statistics of all rows.

    In a refit, `sweep_algorithm` excludes some outliers that `algorithm` includes.
    """
    results = {k: result for k, result in sweep.results.items() if k != best_k}
    if sweep_algorithm is algorithm:
        return results

    def recompute_stats(result: FitResult) -> Coroutine[FitResult]:
        """Return `result` unchanged if its constraints cannot be met with the outliers."""
        try:
            return (yield from algorithm.recompute_stats(result))
        except InfeasibleError:
            return result

    recomputations = run_concurrently(list(map(recompute_stats, results.values())))
    return dict(zip(results, algorithm.context.run_coroutine(recomputations), strict=True))


def _estimate_baselines(sweep: _Sweep, config: FitConfig) -> dict[int, Baseline]:
    """Return the baselines of those fits of `sweep` that have a silhouette, by k."""
    context = sweep.context
    fits = [
        (sweep.objectives[k].assigner, sweep.stats[k])
        for k, scores in sweep.scores.items()
        if scores.silhouette is not None
    ]
    algorithm_type = ALGORITHMS[config.algorithm]
    pipeline = context.dataset.pipeline
    return estimate_fit_baselines(algorithm_type, config, pipeline, context.sample, fits)


def _measure_service_levels(
    context: FitContext, fits: Mapping[int, tuple[ModelState, TrainingInfo]]
) -> dict[int, ServiceLevel]:
    """Return the service level of each of `fits` on all rows, by k, from one pass."""
    measurements = []
    for state, _ in fits.values():
        threshold = state.outlier_threshold
        measurements.append(run_aggregator(ServiceLevelAggregator(state.assigner, threshold)))
    return dict(zip(fits, context.run_coroutine(run_concurrently(measurements)), strict=True))


def _score_fits(
    context: FitContext, objectives: Mapping[int, Objective]
) -> tuple[dict[int, Scores], dict[int, ClusterStats]]:
    """Return the scores and the cluster statistics of `objectives`, by k, from shared passes."""
    pipeline = context.dataset.pipeline
    scorings = [compute_exact_scores(objective, pipeline) for objective in objectives.values()]
    exact_scores = context.run_coroutine(run_concurrently(scorings))
    stats = [exact.stats for exact in exact_scores]
    assigners = [objective.assigner for objective in objectives.values()]
    silhouettes = context.run_coroutine(
        estimate_silhouettes(context.sample, assigners, stats, context.seed, context.tuning)
    )
    scores = map(Scores.from_parts, exact_scores, silhouettes)
    return dict(zip(objectives, scores, strict=True)), dict(zip(objectives, stats, strict=True))


def _select_k(sweep: _Sweep, metric: str, ks: list[int]) -> tuple[int, list[str]]:
    """Return the best k and the notes on it.

    If the fit with the best score, or one with a smaller k, isolates a few rows, all fits are
    scored again without those rows.
    """
    has_coordinates = sweep.context.measure.input_spec.has_coordinates
    if not has_coordinates and metric != "cost":
        best_k = _find_elbow(sweep.scores) or list(sweep.scores)[-1]
        return best_k, [
            f"A distanceTable gives no {metric}, so k={best_k} was chosen by the elbow of the "
            "cost. Compare the distances of each k in the table."
        ]
    top_k = _find_best_k(sweep.scores, metric)
    stats_by_fit = list(sweep.stats.values())
    stats_up_to_top = stats_by_fit[: list(sweep.stats).index(top_k) + 1]
    if not any(find_isolating_clusters(stats).any() for stats in stats_up_to_top):
        return top_k, _generate_notes(sweep.scores, top_k, metric, ks)
    is_isolating_fit = find_isolating_fits(stats_by_fit)
    if all(is_isolating_fit):
        note = "Every k that was tried only isolates a few rows. Try a larger k, or set trim."
        return top_k, [note, *_generate_notes(sweep.scores, top_k, metric, ks)]
    is_excluded = dict(zip(sweep.stats, is_isolating_fit, strict=True))
    objectives = {k: objective for k, objective in sweep.objectives.items() if not is_excluded[k]}
    scores, filtered_stats = _score_fits(_exclude_isolated_rows(sweep), objectives)
    best_k = _find_best_k(scores, metric)
    isolated_count = stats_by_fit[0].sizes.sum() - filtered_stats[best_k].sizes.sum()
    note = (
        f"Some fits isolate a few rows, so k={best_k} was chosen by the {metric} without those "
        f"rows ({isolated_count:,} in total)."
    )
    if excluded_ks := [k for k in is_excluded if is_excluded[k]]:
        note += f" A k that only isolates rows cannot win: {_format_ks(excluded_ks)}."
    return best_k, [note, *_generate_notes(scores, best_k, metric, ks)]


def _exclude_isolated_rows(sweep: _Sweep) -> FitContext:
    """Return the context of `sweep` without the rows that any of its fits isolates."""
    context = sweep.context
    for k, objective in sweep.objectives.items():
        is_isolating = find_isolating_clusters(sweep.stats[k])
        if is_isolating.any():
            context = context.filter_rows(IsolatedRowFilter(objective.assigner, is_isolating))
    return context


def _find_best_k(scores: Mapping[int, Scores], metric: str) -> int:
    """Return the first k with the best value of `metric`. An undefined value is the worst."""
    sign = 1 if METRIC_IS_LARGER_BETTER[metric] else -1
    values = [getattr(fit_scores, metric) for fit_scores in scores.values()]
    best_index = np.argmax([-np.inf if value is None else sign * value for value in values])
    return list(scores)[int(best_index)]


def _generate_notes(
    scores: Mapping[int, Scores], best_k: int, metric: str, ks: list[int]
) -> list[str]:
    """Return notes if `best_k` is at an end of `ks`, or its silhouette is not clearly the best."""
    notes = []
    if len(ks) > 1 and best_k in (ks[0], ks[-1]):
        if best_k == ks[-1]:
            consequence = "a larger k may score better"
        elif best_k > 2:
            consequence = "a smaller k may score better"
        else:
            consequence = "the rows may have no clear groups, or finer ones"
        notes.append(f"k={best_k} is at the edge of the range, so {consequence}.")
    if metric == "silhouette":
        tied_ks = [k for k in scores if k != best_k and _is_within_error(scores[best_k], scores[k])]
        if tied_ks:
            notes.append(
                f"The silhouette of k={best_k} is within the error of that of "
                f"{_format_ks(tied_ks)}."
            )
    return notes


def _compare_with_baselines(
    scores: Mapping[int, Scores], baselines: Mapping[int, Baseline], best_k: int
) -> list[str]:
    """Return a note if the silhouette of `best_k` is no evidence of structure."""
    structured_ks = [k for k in baselines if baselines[k].is_exceeded_by(scores[k].silhouette)]
    if best_k not in baselines or best_k in structured_ks:
        return []
    if baselines[best_k].has_few_rows:
        return [f"There are too few rows to tell the silhouette of k={best_k} from chance."]
    if not structured_ks:
        return [
            "The rows show no structure: no k has a silhouette clearly above that of random rows."
        ]
    return [
        f"The silhouette of k={best_k} is not clearly above that of random rows, unlike that of "
        f"{_format_ks(sorted(structured_ks))}."
    ]


def _is_within_error(best: Scores, other: Scores) -> bool:
    """Return whether the silhouette of `other` is not significantly below that of `best`."""
    if best.silhouette is None or other.silhouette is None:
        return False
    standard_error = np.hypot(best.silhouette_error or 0, other.silhouette_error or 0)
    return bool(best.silhouette - other.silhouette <= _SIGNIFICANT_STANDARD_ERRORS * standard_error)


def _format_ks(ks: Sequence[int]) -> str:
    """Return `ks` for a message, as in "k=2, k=3"."""
    return ", ".join(f"k={k}" for k in ks)


def _build_table(
    scores: Mapping[int, Scores],
    baselines: Mapping[int, Baseline],
    service_levels: Mapping[int, ServiceLevel],
) -> list[dict[str, Any]]:
    """Return the rows of `SelectionResult.table`. A k without a baseline gets None."""
    elbow_k = _find_elbow(scores)
    return [
        {
            "k": k,
            **fit_scores._asdict(),
            "baseline_silhouette": baselines[k].silhouette if k in baselines else None,
            **(service_levels[k]._asdict() if service_levels else {}),
            "elbow": k == elbow_k,
        }
        for k, fit_scores in scores.items()
    ]


def _find_elbow(scores: Mapping[int, Scores]) -> int | None:
    """Return the k whose cost lies farthest below the line from the first to the last, if any."""
    ks = list(scores)
    costs = [fit_scores.cost for fit_scores in scores.values()]
    depths = np.interp(ks, [ks[0], ks[-1]], [costs[0], costs[-1]]) - costs
    return ks[int(depths.argmax())] if depths.max() > 0 else None
