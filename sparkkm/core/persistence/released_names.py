"""The automatic names of format versions 1 and 2, which stored only the centers behind them.

A model's nameCol must not change when it is loaded by a later release, so this formula is part of
those formats. It is separate from `description.phrases`, whose names are free to change.
"""

from collections import Counter

import numpy as np

from sparkkm.core.description.moments import has_named_features, scale_features
from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME
from sparkkm.core.tolerances import MIN_DIVISOR

_TEMPLATES = {
    TIME: ("early {}", "late {}"),
    CATEGORY: ("not {}", "{}"),
    NUMBER: ("low {}", "high {}"),
}
_MIN_SALIENCE = 0.25
_RARE_CATEGORY_DISCOUNT = 0.4


def compute_released_phrases(state: ModelState) -> dict[int, tuple[str, ...]]:
    """Return each cluster's two most salient phrases by id, or three if another has the same."""
    if not has_named_features(state):
        return {}
    schema = state.pipeline.schema
    names = schema.get_feature_names()
    kinds = schema.get_used_feature_kinds()
    effect_sizes = _estimate_effect_sizes(state)
    is_rare_category = (np.array(kinds) == CATEGORY) & (effect_sizes < 0)
    saliences = np.abs(effect_sizes) * np.where(is_rare_category, _RARE_CATEGORY_DISCOUNT, 1)
    column_features = np.column_stack(
        [span.start + saliences[:, span].argmax(axis=1) for span in schema.feature_slices]
    )
    column_saliences = np.take_along_axis(saliences, column_features, axis=1)
    top_columns = np.argsort(-column_saliences, axis=1, kind="stable")[:, :3]
    phrase_lists = [
        tuple(
            _TEMPLATES[kinds[feature]][int(effect_sizes[cluster, feature] > 0)].format(
                names[feature]
            )
            for feature in features
            if saliences[cluster, feature] >= _MIN_SALIENCE
        )
        for cluster, features in enumerate(np.take_along_axis(column_features, top_columns, axis=1))
    ]
    prefix_counts = Counter(phrases[:2] for phrases in phrase_lists)
    return {
        cluster_id: phrases if prefix_counts[phrases[:2]] > 1 else phrases[:2]
        for cluster_id, phrases in zip(state.cluster_ids.tolist(), phrase_lists, strict=True)
    }


def _estimate_effect_sizes(state: ModelState) -> Floats:
    """Return each scaled center minus the weighted mean, in estimated standard deviations."""
    centers = scale_features(state.pipeline, state.original_centers)
    weights = np.where(np.isnan(centers), 0, state.stats.weights[:, None])
    fractions = weights / np.maximum(weights.sum(axis=0), MIN_DIVISOR)
    means = (fractions * np.nan_to_num(centers)).sum(axis=0)
    deviations = np.where(fractions > 0, centers - means, 0)
    between_variances = (fractions * deviations**2).sum(axis=0)
    stds = np.sqrt(between_variances + between_variances.mean())
    return np.asarray(deviations / np.where(stds > 0, stds, np.inf))
