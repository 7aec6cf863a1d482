"""The columns that the report lists for each cluster, with exact statistics from their profiles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkkm.core.cluster_stats import FeatureMoments
from sparkkm.core.data.sampling import Sample
from sparkkm.core.description.contrasts import ClusterContrasts, find_neighbors
from sparkkm.core.description.moments import (
    add_feature_moments,
    find_correlated_features,
    get_cluster_fractions,
    has_named_features,
    subtract_overall_means,
)
from sparkkm.core.description.profiles import FeatureProfile
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import CATEGORY

# A cluster has this many distinctions if enough features reach MIN_EFFECT_SIZE, or more if needed.
_DEFAULT_DISTINCTION_COUNT = 3


class Distinction(NamedTuple):
    """A column or category that distinguishes a cluster.

    Attributes:
        profile: Its statistics in all clusters.
        neighbor: The index of the nearest cluster from which it separates this one.
    """

    profile: FeatureProfile
    neighbor: int


def find_distinctions(
    state: ModelState, profiles: Sequence[FeatureProfile], sample: Sample
) -> list[list[Distinction]]:
    """Return what distinguishes each cluster, starting with the features of its automatic name.

    Args:
        state: The model. Unless it `has_named_features`, the choice is among all `profiles`.
        profiles: Those of the feature columns, and of any others.
        sample: Rows from which to measure the features of a model that stores no moments.
    """
    k = len(state.cluster_ids)
    if k == 1 or not profiles or not state.pipeline.measure.input_spec.has_coordinates:
        return [[] for _ in range(k)]
    candidates: Sequence[FeatureProfile | None] = profiles
    if has_named_features(state):
        if state.feature_moments is None:
            state = add_feature_moments(state, sample)
        contrasts = ClusterContrasts.from_state(state)
        candidates = _match_profiles(state, profiles)
    else:
        contrasts = _compare_profiles(state, profiles)
    selection = contrasts.select_features()
    counts = np.maximum(selection.required_counts, _DEFAULT_DISTINCTION_COUNT)
    neighbors = np.take_along_axis(
        contrasts.neighbors, selection.is_separated.argmax(axis=1), axis=1
    )
    return [
        [
            Distinction(profile, int(neighbors[cluster, position]))
            for position, feature in enumerate(features[: counts[cluster]])
            if feature >= 0 and (profile := candidates[feature])
        ]
        for cluster, features in enumerate(selection.features.tolist())
    ]


def _match_profiles(
    state: ModelState, profiles: Sequence[FeatureProfile]
) -> list[FeatureProfile | None]:
    """Return the profile of each feature of `state`, or None if it has none.

    An ordinal column has a profile for each level, and is matched to the one that varies most.
    """
    profiles_by_name = {profile.name: profile for profile in profiles}
    for column in state.pipeline.schema.columns:
        names = [f"{column.name}={level}" for level in column.levels]
        if levels := [profiles_by_name[name] for name in names if name in profiles_by_name]:
            profiles_by_name[column.name] = max(
                levels, key=lambda profile: np.abs(profile.effect_sizes).sum()
            )
    return [profiles_by_name.get(name) for name in state.pipeline.schema.get_feature_names()]


def _compare_profiles(state: ModelState, profiles: Sequence[FeatureProfile]) -> ClusterContrasts:
    """Return the contrasts of the clusters of `state` in the columns of `profiles`."""
    fractions = get_cluster_fractions(state)
    means = np.column_stack([profile.cluster_means for profile in profiles])
    variances = np.nan_to_num([profile.overall_std**2 for profile in profiles])
    deviations = subtract_overall_means(means, fractions)
    pooled_variances = np.maximum(variances - fractions @ deviations**2, 0)
    # Profiles have no covariances within clusters, so only that between clusters counts.
    is_correlated = find_correlated_features(deviations, fractions, variances)
    is_category = np.array([profile.kind == CATEGORY for profile in profiles])
    column_names = [profile.column for profile in profiles]
    cluster_variances = np.broadcast_to(pooled_variances, means.shape)
    return ClusterContrasts(
        moments=FeatureMoments(means, cluster_variances, means, is_correlated),
        fractions=fractions,
        is_category=is_category,
        feature_columns=np.unique(column_names, return_inverse=True)[1],
        neighbors=find_neighbors(state, len(profiles)),
    )
