"""The search for each cluster's rule on a sample, which runs on the driver.

A decision tree separates the cluster from all others, and the path to its node of the highest
F1 score becomes the rule. The thresholds are then optimized for that score, and rounded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.description.contrasts import find_nearest_clusters
from sparkkm.core.description.moments import draw_stratified_sample
from sparkkm.core.description.rules import CategoryCondition, Condition, RangeCondition, Rule
from sparkkm.core.description.trees import fit_tree
from sparkkm.core.kernels.arrays import Bools, Floats, Ints, group_by_label
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import CATEGORY, TIME, UNSEEN
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tolerances import MIN_DIVISOR

# A tree sees up to this many rows of its cluster, of the nearest clusters, and of the others.
_STRATUM_ROWS = 1200
_NEAREST_CLUSTER_COUNT = 16
_MAX_TREE_FEATURES = 32
# The unit of a tree's input, as a fraction of the mean deviation. It merges values within 1e-7.
_TREE_UNIT = 1e-9
# A second tree sees only the rows that match the rule from the first.
_TREE_COUNT = 2
_MAX_CONDITION_COUNT = 5
# The gain in F1 score for which a rule gets a further condition, or a condition a further value.
_MIN_CONDITION_GAIN = 0.015
_MIN_VALUE_GAIN = 0.004
# A rounder threshold may raise 1 - F1 by this fraction.
_ROUNDING_LOSS = 0.03
# Undoing the scaling leaves errors beyond this many digits of a column's range.
_EXACT_DIGITS = 9
# A day, an hour, a minute, a second and a millisecond.
_TIME_STEPS = (86_400, 3600, 60, 1, 0.001)


class _TrainingRows(NamedTuple):
    """The column values of some rows, and their weights in all and in one cluster."""

    values: Floats
    weights: Floats
    member_weights: Floats

    def match_rule(self, rule: Rule) -> Bools:
        """Return a mask of the rows that satisfy `rule`."""
        is_match = np.ones(len(self.weights), bool)
        for condition in rule:
            is_match &= condition.match_values(self.values[:, condition.column_index])
        return is_match

    def compute_f1(self, matched_member_weights: Any, matched_weights: Any) -> Any:
        """Return the F1 scores of rules that match these weights of members and of all rows."""
        return 2 * matched_member_weights / (matched_weights + self.member_weights.sum())

    def score_rule(self, rule: Rule) -> float:
        """Return the F1 score of `rule`."""
        is_match = self.match_rule(rule)
        return float(self.compute_f1(self.member_weights @ is_match, self.weights @ is_match))


def find_rules(
    state: ModelState, features: Floats, labels: Ints, weights: Floats, clusters: Ints
) -> list[Rule | None]:
    """Return the rule of each index in `clusters`, or None if the sample has none of its rows.

    Args:
        state: The model.
        features: The sampled rows in input units, with one-hot categories.
        labels: Their cluster indices.
        weights: The number of input rows that each represents.
        clusters: The clusters to explain.
    """
    search = _RuleSearch.from_pipeline(state.pipeline)
    values = _convert_to_column_values(state.pipeline, features)
    _round_values(values)
    row_sets = _generate_training_rows(state, values, labels, weights, clusters)
    return [None if rows is None else search.find_rule(rows) for rows in row_sets]


def _convert_to_column_values(pipeline: FeaturePipeline, features: Floats) -> Floats:
    """Return `features` as column values. Fractional indicators, which are imputed, give NaN."""
    schema = pipeline.schema
    if schema.is_vector:
        return np.array(features, np.float64)
    values = features[:, [span.start for span in schema.feature_slices]]
    for index, span in enumerate(schema.feature_slices):
        if schema.columns[index].kind == CATEGORY:
            maxima = features[:, span].max(axis=1)
            cases = [np.isclose(maxima, 1), np.isclose(maxima, 0)]
            values[:, index] = np.select(cases, [features[:, span].argmax(axis=1), UNSEEN], np.nan)
    return values


def _round_values(values: Floats) -> None:
    """Round each column of `values` in place, so that 2.9999999999 is 3 again."""
    ranges = np.fmax.reduce(values) - np.fmin.reduce(values)
    for index in np.flatnonzero(ranges > 0):
        decimals = _EXACT_DIGITS - math.ceil(math.log10(ranges[index]))
        values[:, index] = values[:, index].round(min(decimals, 100))


def _generate_training_rows(
    state: ModelState, values: Floats, labels: Ints, weights: Floats, clusters: Ints
) -> Iterator[_TrainingRows | None]:
    """Yield a weighted subsample for each of `clusters`, dense in and near that cluster."""
    k = state.assigner.k
    rows_by_cluster = dict(group_by_label(labels))
    nearest = find_nearest_clusters(state, min(_NEAREST_CLUSTER_COUNT, k - 1)).tolist()
    background, background_weights = draw_stratified_sample(0 * labels, weights, _STRATUM_ROWS)
    for cluster in clusters.tolist():
        if cluster not in rows_by_cluster:
            yield None
            continue
        local_clusters = [
            other for other in (cluster, *nearest[cluster]) if other in rows_by_cluster
        ]
        local = np.concatenate([rows_by_cluster[other] for other in local_clusters])
        strata = (labels[local] == cluster).astype(np.int64)
        drawn, drawn_weights = draw_stratified_sample(strata, weights[local], _STRATUM_ROWS)
        is_distant = ~np.isin(labels[background], local_clusters)
        indices = np.concatenate([local[drawn], background[is_distant]])
        row_weights = np.concatenate([drawn_weights, background_weights[is_distant]])
        yield _TrainingRows(
            values[indices], row_weights, row_weights * (labels[indices] == cluster)
        )


@dataclass(frozen=True)
class _RuleSearch:
    """Finds rules on the columns of one pipeline.

    Attributes:
        kinds: The `Column.kind` of each column.
        feature_columns: The column index of each one-hot encoded feature.
        feature_codes: The category code of each such feature, or NaN for a number.
        imputed_values: The column value that replaces a missing one, or NaN.
    """

    kinds: list[str]
    feature_columns: Ints
    feature_codes: Floats
    imputed_values: Floats

    @staticmethod
    def from_pipeline(pipeline: FeaturePipeline) -> "_RuleSearch":
        """Return the search for the columns of `pipeline`."""
        schema = pipeline.schema
        columns = schema.columns * schema.feature_count if schema.is_vector else schema.columns
        code_lists: list[Any] = [range(len(column.categories)) or [np.nan] for column in columns]
        imputed_values = np.full(len(columns), np.nan)
        # A row without any value is invalid, and not imputed.
        if pipeline.imputer.is_enabled and pipeline.imputer.values is not None and len(columns) > 1:
            [imputed_values] = _convert_to_column_values(pipeline, pipeline.imputer.values[None])
        return _RuleSearch(
            kinds=[column.kind for column in columns],
            feature_columns=np.repeat(np.arange(len(columns)), list(map(len, code_lists))),
            feature_codes=np.concatenate(code_lists).astype(float),
            imputed_values=imputed_values,
        )

    def find_rule(self, rows: _TrainingRows) -> Rule:
        """Return a short rule with a high F1 score on `rows`."""
        rule: Rule = ()
        for _ in range(_TREE_COUNT):
            grown = self._grow_rule(rows, rule)
            if grown == rule:
                break
            rule = self._refine_rule(rows, _prune_rule(rows, self._refine_rule(rows, grown)))
        return tuple(map(self._apply_imputation, _prune_rule(rows, rule)))

    def _grow_rule(self, rows: _TrainingRows, rule: Rule) -> Rule:
        """Fit a tree to the `rows` that match `rule`, and add the path to its best node."""
        is_match = rows.match_rule(rule)
        matches = _TrainingRows(*(array[is_match] for array in rows))
        is_member = matches.member_weights > 0
        if is_member.all() or not is_member.any():
            return rule
        features, matrix, offsets, scales = self._create_tree_input(matches)
        nodes = fit_tree(matrix, is_member, matches.weights)
        conditions_by_node = {0: {condition.column_index: condition for condition in rule}}
        for index, node in enumerate(nodes):
            if node.left >= 0:
                threshold = float(node.threshold * scales[node.feature] + offsets[node.feature])
                conditions = conditions_by_node[index]
                left, right = self._split_condition(conditions, features[node.feature], threshold)
                conditions_by_node[node.left] = conditions | {left.column_index: left}
                conditions_by_node[node.right] = conditions | {right.column_index: right}
        scores = [rows.compute_f1(node.member_weight, node.weight) for node in nodes]
        return tuple(conditions_by_node[int(np.argmax(scores))].values())

    def _create_tree_input(self, rows: _TrainingRows) -> tuple[Ints, Any, Floats, Floats]:
        """Return the most promising features' indices, float32 values, offsets and scales.

        Unshifted times and unscaled tiny values would be constant to the tree. The offsets are the
        members' means, and stand in for missing numbers.
        """
        values = rows.values[:, self.feature_columns]
        values = np.where(np.isnan(self.feature_codes), values, values == self.feature_codes)
        is_known = ~np.isnan(values)
        known_weights = np.maximum(rows.member_weights @ is_known, MIN_DIVISOR)
        offsets = rows.member_weights @ np.where(is_known, values, 0) / known_weights
        values = np.where(is_known, values - offsets, 0)
        features = np.arange(values.shape[1])
        if len(features) > _MAX_TREE_FEATURES:
            member_variances = rows.member_weights @ values**2 / known_weights
            spreads = (values**2).mean(axis=0)
            variance_ratios = np.where(spreads > 0, member_variances, 1) / (spreads + MIN_DIVISOR)
            # A rare category is constant in most clusters, but excludes few other rows.
            gains = (1 - np.minimum(variance_ratios, 2)) * np.where(
                np.isnan(self.feature_codes), 1, np.minimum(2 * spreads, 1)
            )
            features = np.sort(np.argsort(-gains, kind="stable")[:_MAX_TREE_FEATURES])
        values = values[:, features]
        scales = np.maximum(np.abs(values).mean(axis=0) * _TREE_UNIT, MIN_DIVISOR)
        return features, np.asfortranarray(values / scales, np.float32), offsets[features], scales

    def _split_condition(
        self, conditions: dict[int, Condition], feature: int, threshold: float
    ) -> tuple[Condition, Condition]:
        """Return the conditions on a column for `feature` below and above `threshold`.

        They restrict the one that `conditions` may have for that column index.
        """
        index = int(self.feature_columns[feature])
        condition = conditions.get(index) or self._create_true_condition(index)
        if isinstance(condition, RangeCondition):
            return replace(condition, upper=threshold), replace(condition, lower=threshold)
        codes = frozenset([int(self.feature_codes[feature])])
        return replace(condition, codes=condition.codes - codes), CategoryCondition(index, codes)

    def _create_true_condition(self, index: int) -> Condition:
        """Return the condition on the column `index` that every known value satisfies."""
        if self.kinds[index] != CATEGORY:
            return RangeCondition(index)
        category_count = int((self.feature_columns == index).sum())
        return CategoryCondition(index, frozenset(range(UNSEEN, category_count)))

    def _refine_rule(self, rows: _TrainingRows, rule: Rule) -> Rule:
        """Optimize each condition of `rule` in turn, with the others fixed."""
        conditions = list(rule)
        for index, condition in enumerate(conditions):
            is_candidate = rows.match_rule((*conditions[:index], *conditions[index + 1 :]))
            if isinstance(condition, RangeCondition):
                is_time = self.kinds[condition.column_index] == TIME
                conditions[index] = _refine_range(rows, is_candidate, condition, is_time)
            else:
                conditions[index] = _refine_categories(rows, is_candidate, condition)
        return tuple(conditions)

    def _apply_imputation(self, condition: Condition) -> Condition:
        """Return `condition`, true of a missing value if it is true of the imputed one."""
        value = self.imputed_values[[condition.column_index]]
        return replace(condition, includes_missing=bool(condition.match_values(value)[0]))


def _prune_rule(rows: _TrainingRows, rule: Rule) -> Rule:
    """Drop the least useful condition of `rule` until each is worth its length. One remains."""
    while len(rule) > 1:
        shorter_rules = [rule[:index] + rule[index + 1 :] for index in reversed(range(len(rule)))]
        best = max(shorter_rules, key=rows.score_rule)
        loss = rows.score_rule(rule) - rows.score_rule(best)
        if loss >= _MIN_CONDITION_GAIN and len(rule) <= _MAX_CONDITION_COUNT:
            break
        rule = best
    return rule


def _refine_categories(
    rows: _TrainingRows, is_candidate: Bools, condition: CategoryCondition
) -> CategoryCondition:
    """Add or remove each value of `condition` that raises the F1 score on the candidate rows."""
    values = np.nan_to_num(rows.values[is_candidate, condition.column_index], nan=UNSEEN - 1)
    codes, inverse = np.unique(values, return_inverse=True)
    weights = np.bincount(inverse, rows.weights[is_candidate])
    member_weights = np.bincount(inverse, rows.member_weights[is_candidate])
    is_missing = codes < UNSEEN
    is_included = condition.match_values(np.where(is_missing, np.nan, codes))
    matched = member_weights @ is_included, weights @ is_included
    signs = np.where(is_included, -1, 1)
    scores = rows.compute_f1(matched[0] + signs * member_weights, matched[1] + signs * weights)
    is_toggled = scores - rows.compute_f1(*matched) > np.where(is_missing, 0, _MIN_VALUE_GAIN)
    return CategoryCondition(
        condition.column_index,
        condition.codes ^ set(codes[is_toggled & ~is_missing].astype(int).tolist()),
        condition.includes_missing ^ bool((is_toggled & is_missing).any()),
    )


def _refine_range(
    rows: _TrainingRows, is_candidate: Bools, condition: RangeCondition, is_time: bool
) -> RangeCondition:
    """Move each bound of `condition` to a round value of nearly the highest F1 score."""
    values = rows.values[is_candidate, condition.column_index]
    order = np.argsort(values, kind="stable")
    values = values[order][: np.count_nonzero(~np.isnan(values))]
    if len(values) == 0:
        return condition
    weight_pairs = np.array([rows.member_weights, rows.weights])[:, is_candidate][:, order]
    sums = np.pad(weight_pairs.cumsum(axis=1), ((0, 0), (1, 0)))
    missing_sums = sums[:, [-1]] - sums[:, [len(values)]]

    def score_ranges(lowers: Any, uppers: Any) -> Floats:
        """Return the F1 score of each range without the missing values, and with them."""
        starts = np.searchsorted(values, np.atleast_1d(lowers))
        stops = np.maximum(np.searchsorted(values, np.atleast_1d(uppers)), starts)
        matched = sums[:, stops] - sums[:, starts]
        return np.array([rows.compute_f1(*matched), rows.compute_f1(*(matched + missing_sums))])

    distinct = np.unique(values)
    cuts = (distinct[1:] + distinct[:-1]) / 2
    bounds = [condition.lower, condition.upper]
    for side, infinity in enumerate((-np.inf, np.inf)):

        def score_bounds(candidates: Any, side: int = side) -> Floats:
            """Return the F1 score with each of `candidates` in place of `bounds[side]`."""
            ranges = (candidates, bounds[1]) if side == 0 else (bounds[0], candidates)
            return np.asarray(score_ranges(*ranges).max(axis=0))

        scores = score_bounds(cuts)
        min_gain = _MIN_VALUE_GAIN if math.isinf(bounds[1 - side]) else _MIN_CONDITION_GAIN
        if scores.max(initial=0) < score_bounds(infinity)[0] + min_gain:
            bounds[side] = infinity
            continue
        candidates = _list_round_numbers(cuts[scores.argmax()], np.ptp(distinct), is_time)
        min_score = scores.max() - _ROUNDING_LOSS * max(1 - scores.max(), 0)
        bounds[side] = float(candidates[np.argmax(score_bounds(candidates) >= min_score)])
    score_without_missing, score_with_missing = score_ranges(*bounds)[:, 0]
    includes_missing = bool(score_with_missing > score_without_missing)
    return RangeCondition(condition.column_index, bounds[0], bounds[1], includes_missing)


def _list_round_numbers(number: float, span: float, is_time: bool) -> Floats:
    """Return roundings of `number`, from about the size of `span` down, and last `number`."""
    if is_time:
        steps = list(_TIME_STEPS)
    else:
        top_exponent = math.floor(math.log10(span))
        exponents = range(top_exponent, top_exponent - _EXACT_DIGITS, -1)
        steps = [factor * 10.0**exponent for exponent in exponents for factor in (1, 0.5)]
    roundings = []
    for step in steps:
        multiples = [math.floor(number / step) * step, math.ceil(number / step) * step]
        roundings += sorted(multiples, key=lambda multiple: abs(multiple - number))
    # As text and back, 0.30000000000000004 is 0.3.
    return np.array([*(float(f"{rounding:.15g}") for rounding in roundings), number])
