"""The phrases of an automatic name, such as "high spend", "town=Lyon" and "tenure around 12".

Each is as plain as it can be while the name stays false of every other cluster.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from enum import IntEnum
from functools import cached_property

import numpy as np

from sparkkm.core.description.contrasts import (
    MAX_FEATURE_COUNT,
    MIN_EFFECT_SIZE,
    SUFFICIENT_SEPARATION,
    ClusterContrasts,
    Selection,
)
from sparkkm.core.description.rules import convert_to_instant
from sparkkm.core.distances.measures import COSINE
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.categories import normalize_category
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, ORDINAL, TIME, Column
from sparkkm.core.preprocessing.times import parse_time_zone
from sparkkm.errors import InputError


class _Form(IntEnum):
    """How a phrase refers to its feature. For a category, LOW is absent and HIGH is present."""

    LOW = 0
    HIGH = 1
    LOWEST = 2
    HIGHEST = 3
    VALUE = 4


# By kind of feature, in the order of `_Form`.
_PHRASE_TEMPLATES = {
    TIME: ("early {}", "late {}", "earliest {}", "latest {}"),
    CATEGORY: ("not {}", "{}"),
    NUMBER: ("low {}", "high {}", "lowest {}", "highest {}"),
    ORDINAL: ("low {}", "high {}", "lowest {}", "highest {}"),
}
_VALUE_SEPARATOR = " around "
_ZERO_PREFIX = "no "
# A name has this many phrases if enough features reach MIN_EFFECT_SIZE, or more if needed.
_DEFAULT_PHRASE_COUNT = 2
# A value is rounded to at most this fraction of its distance from the nearest neighbor's.
_VALUE_RESOLUTION = 0.2
# A mean below this many deviations is that of a flag which under 4% of the rows have.
_MAX_ZERO_MEAN = 0.2
# An inherited name may miss a threshold by this factor, so that noise cannot change it.
_HYSTERESIS = 2.0
_SECONDS_PER_DAY = 86_400


class PhraseWriter:
    """Writes the phrases of a model that `has_named_features`, and checks earlier ones."""

    def __init__(self, state: ModelState) -> None:
        self._pipeline = state.pipeline
        self._contrasts = ClusterContrasts.from_state(state)
        self._selection = _select_name_features(self._contrasts.select_features())
        schema = state.pipeline.schema
        self._feature_names = schema.get_feature_names()
        self._columns = [schema.columns[index] for index in self._contrasts.feature_columns]
        moments = self._contrasts.moments
        scaler = state.pipeline.scaler
        unscale = scaler.inverse_transform if scaler else np.asarray
        # By cluster and feature, in input units: the typical value, and about one deviation.
        self._values = unscale(moments.means)
        self._spreads = unscale(moments.means + np.sqrt(moments.variances)) - self._values
        self._is_nonnegative = np.fmin.reduce(self._values) >= 0

    def write_phrases(self) -> list[tuple[str, ...]]:
        """Return each cluster's phrases, with the feature that stands out most first."""
        features = self._selection.features
        clusters = np.arange(len(features))
        forms = self._choose_forms().tolist()
        resolutions = (_VALUE_RESOLUTION * self._compute_value_differences()).tolist()
        is_absent = self._contrasts.is_absent[clusters[:, None], features]
        magnitudes = np.abs(self._contrasts.effect_sizes[clusters[:, None], features]) * ~is_absent
        orders = np.argsort(-magnitudes.round(6), axis=1, kind="stable").tolist()
        return [
            tuple(
                self._format_phrase(
                    cluster, row[position], forms[cluster][position], resolutions[cluster][position]
                )
                for position in orders[cluster]
                if row[position] >= 0
            )
            for cluster, row in enumerate(features.tolist())
        ]

    def is_still_accurate(self, cluster: int, phrases: Sequence[str]) -> bool:
        """Return whether `phrases` are true of the index `cluster`, and still separate it."""
        is_excluded = np.zeros(self._contrasts.neighbors.shape[1], bool)
        for phrase in phrases:
            excluded_by_phrase = self._check_phrase(cluster, phrase)
            if excluded_by_phrase is None:
                return False
            is_excluded |= excluded_by_phrase
        return bool((is_excluded >= self._selection.is_separated[cluster].any(axis=1)).all())

    def _choose_forms(self) -> Ints:
        """Return the `_Form` of each selected feature, in the shape of `Selection.features`."""
        contrasts = self._contrasts
        features, _, is_separated = self._selection
        clusters = np.arange(len(features))
        selected = clusters[:, None], features
        is_category = contrasts.is_category[features]
        is_high = np.where(
            is_category, contrasts.is_present[selected], contrasts.sides[selected] > 0
        )
        plain_forms = np.where(is_high, _Form.HIGH, _Form.LOW)
        has_min_effect = np.abs(contrasts.effect_sizes[selected]) >= MIN_EFFECT_SIZE
        is_extreme = has_min_effect & self._is_extreme[selected]
        forms = np.where(is_extreme, np.where(is_high, _Form.HIGHEST, _Form.LOWEST), _Form.VALUE)
        if self._pipeline.measure == COSINE:  # a direction has no value in input units
            forms = np.where(is_extreme, forms, plain_forms)
        forms = np.where(is_category, plain_forms, forms)
        if not contrasts.has_all_neighbors:  # "high" could be true of a distant cluster
            return forms

        is_covered = is_separated.any(axis=2)
        is_excluded = is_separated.copy()
        is_excluded_by_side = is_separated & contrasts.is_opposite_side(clusters, features)
        # Values read worst, so they are simplified first.
        for is_candidate in (forms == _Form.VALUE, is_extreme & ~is_category):
            for position in reversed(range(MAX_FEATURE_COUNT)):
                simplified = is_excluded.copy()
                simplified[:, :, position] = is_excluded_by_side[:, :, position]
                is_plain = (simplified.any(axis=2) == is_covered).all(axis=1)
                is_plain &= is_candidate[:, position] & has_min_effect[:, position]
                forms[is_plain, position] = plain_forms[is_plain, position]
                is_excluded[is_plain] = simplified[is_plain]
        return forms

    @cached_property
    def _is_extreme(self) -> Bools:
        """Whether no other cluster's mean is as far out on the same side, scaled or unscaled."""
        moments = self._contrasts.moments
        is_extreme = np.ones(moments.means.shape, bool)
        for means in (moments.means, moments.input_means):
            is_maximum = means == np.fmax.reduce(means)
            is_minimum = means == np.fmin.reduce(means)
            is_maximum &= is_maximum.sum(axis=0) == 1
            is_minimum &= is_minimum.sum(axis=0) == 1
            is_extreme &= np.where(self._contrasts.sides > 0, is_maximum, is_minimum)
        return is_extreme

    def _compute_value_differences(self) -> Floats:
        """Return each selected feature's distance, in input units, to a separated neighbor."""
        features, _, is_separated = self._selection
        cluster_index, neighbor_index = self._contrasts.create_indices(
            np.arange(len(features)), features
        )
        differences = np.abs(self._values[cluster_index] - self._values[neighbor_index])
        ranges = np.fmax.reduce(self._values) - np.fmin.reduce(self._values)
        return np.asarray(np.where(is_separated, differences, ranges[cluster_index[1]]).min(axis=1))

    def _format_phrase(self, cluster: int, feature: int, form: int, resolution: float) -> str:
        """Return the text of a phrase. A value is rounded to about `resolution`."""
        column = self._columns[feature]
        if form != _Form.VALUE:
            return _PHRASE_TEMPLATES[column.kind][form].format(self._feature_names[feature])
        value = float(self._values[cluster, feature])
        spread = float(self._spreads[cluster, feature])
        # Values that are not negative have such a spread only if nearly all are 0.
        is_zero = value <= min(_MAX_ZERO_MEAN * spread, _VALUE_RESOLUTION * resolution)
        if is_zero and column.kind == NUMBER and self._is_nonnegative[feature]:
            return f"{_ZERO_PREFIX}{column.name}"
        resolution = min(resolution, max(spread, _VALUE_RESOLUTION * abs(value)))
        text = _format_value(column, value, resolution)
        return f"{column.name}{_VALUE_SEPARATOR}{text}"

    @cached_property
    def _forms_by_phrase(self) -> dict[str, tuple[int, _Form]]:
        """The feature and the form of each phrase without a value, by its `_normalize_phrase`."""
        return {
            self._normalize_phrase(template.format(name)): (feature, _Form(form))
            for feature, name in enumerate(self._feature_names)
            for form, template in enumerate(_PHRASE_TEMPLATES[self._columns[feature].kind])
        }

    def _normalize_phrase(self, phrase: str) -> str:
        """Return a key for `phrase`, since the spelling of a category can change between fits."""
        return phrase if self._columns[0].skip_normalization else normalize_category(phrase)

    def _check_phrase(self, cluster: int, phrase: str) -> Bools | None:
        """Return a mask of the neighbors that `phrase` excludes, or None if it is false."""
        contrasts = self._contrasts
        if (match := self._forms_by_phrase.get(self._normalize_phrase(phrase))) is None:
            return self._check_value_phrase(cluster, phrase)
        feature, form = match
        is_high = form in (_Form.HIGH, _Form.HIGHEST)
        is_separated = self._find_separated_neighbors(cluster, feature)
        if contrasts.is_category[feature]:
            is_true = contrasts.is_present if is_high else contrasts.is_absent
            return is_separated if is_true[cluster, feature] else None
        effect_sizes = contrasts.effect_sizes[:, feature] * (1 if is_high else -1)
        if effect_sizes[cluster] < MIN_EFFECT_SIZE / _HYSTERESIS:
            return None
        if form in (_Form.LOW, _Form.HIGH):
            is_other_side: Bools = effect_sizes[contrasts.neighbors[cluster]] < MIN_EFFECT_SIZE
            return is_separated & is_other_side
        return is_separated if self._is_extreme[cluster, feature] else None

    def _check_value_phrase(self, cluster: int, phrase: str) -> Bools | None:
        """Return what `_check_phrase` does, for a phrase such as "tenure around 12"."""
        name, _, text = phrase.rpartition(_VALUE_SEPARATOR)
        if name not in self._feature_names and phrase.startswith(_ZERO_PREFIX):
            name, text = phrase.removeprefix(_ZERO_PREFIX), "0"
        if name not in self._feature_names:
            return None
        feature = self._feature_names.index(name)
        value = _parse_value(self._columns[feature], text)
        is_separated = self._find_separated_neighbors(cluster, feature)
        errors = np.abs(self._values[:, feature] - value)
        neighbor_errors = errors[self._contrasts.neighbors[cluster][is_separated]]
        if len(neighbor_errors) and errors[cluster] <= _VALUE_RESOLUTION * neighbor_errors.min():
            return is_separated
        return None

    def _find_separated_neighbors(self, cluster: int, feature: int) -> Bools:
        """Return a mask of the neighbors that `feature` separates, or nearly does."""
        features = np.array([[feature, *self._selection.features[cluster]]])
        [separations] = self._contrasts.compute_separations(np.array([cluster]), features)
        selected = separations[:, 1:] * self._selection.is_separated[cluster]
        thresholds = np.minimum(selected.max(axis=1), SUFFICIENT_SEPARATION) / _HYSTERESIS
        return np.asarray(separations[:, 0] > thresholds)


def _select_name_features(selection: Selection) -> Selection:
    """Return `selection` with only the features that the names mention."""
    phrase_counts = np.maximum(selection.required_counts, _DEFAULT_PHRASE_COUNT)
    is_mentioned = np.arange(MAX_FEATURE_COUNT) < phrase_counts[:, None]
    return selection._replace(
        features=np.where(is_mentioned, selection.features, -1),
        is_separated=selection.is_separated & is_mentioned[:, None],
    )


def _format_value(column: Column, value: float, resolution: float) -> str:
    """Return `value` as a level, a time or a number, rounded to about `resolution`."""
    if column.kind == ORDINAL:
        return column.levels[round(value)]
    if column.kind == TIME:
        time = convert_to_instant(value)
        with suppress(InputError):  # Spark also has zones that Python lacks, such as PST
            time = time.astimezone(parse_time_zone(column.time_zone))
        time = time.replace(tzinfo=None)
        if resolution >= _SECONDS_PER_DAY:
            return time.date().isoformat()
        return time.isoformat(" ", "minutes" if resolution >= 60 else "seconds")
    decimals = -math.floor(math.log10(resolution)) if resolution > 0 else 6
    return f"{round(value, decimals) + 0.0:.15g}"


def _parse_value(column: Column, text: str) -> float:
    """Invert `_format_value`. The result is NaN if `text` is not a value of `column`."""
    try:
        if column.kind == ORDINAL:
            return column.levels.index(text)
        if column.kind == TIME:
            return column.convert_datetime(datetime.fromisoformat(text))
        return float(text)
    except ValueError:
        return math.nan
