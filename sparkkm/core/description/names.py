"""Cluster names: the user's, a medoid's, or automatic ones such as "high spend, town=Lyon".

An automatic name is a list of phrases. A refit or an update keeps it while it is still accurate.
"""

from collections import Counter
from dataclasses import replace

from sparkkm.core.description.moments import has_named_features
from sparkkm.core.description.phrases import PhraseWriter
from sparkkm.core.model_state import ModelState


def generate_cluster_names(state: ModelState) -> list[str]:
    """Return the name of each cluster: its custom name, its medoid's name, or an automatic one.

    A repeated name that is not a custom name gets the cluster id as a suffix.
    """
    cluster_ids = state.cluster_ids.tolist()
    overrides = {**state.medoid_names, **state.custom_names}
    names = {
        cluster_id: overrides.get(cluster_id, name)
        for cluster_id, name in zip(cluster_ids, _generate_automatic_names(state), strict=True)
    }
    name_counts = Counter(names.values())
    return [
        name
        if name_counts[name] == 1 or cluster_id in state.custom_names
        else f"{name} ({cluster_id})"
        for cluster_id, name in names.items()
    ]


def inherit_phrases(state: ModelState, previous: ModelState) -> ModelState:
    """Return `state` with those automatic names of `previous` that are accurate for the same id."""
    if not (has_named_features(state) and has_named_features(previous)):
        return replace(state, inherited_phrases={})
    previous_phrases = _choose_phrases(previous)
    writer = PhraseWriter(state)
    inherited = {
        cluster_id: previous_phrases[cluster_id]
        for cluster, cluster_id in enumerate(state.cluster_ids.tolist())
        if cluster_id in previous_phrases
        and writer.is_still_accurate(cluster, previous_phrases[cluster_id])
    }
    return replace(state, inherited_phrases=inherited)


def _generate_automatic_names(state: ModelState) -> list[str]:
    """Return each cluster's name from its features, its coordinates, its medoid's id or its id."""
    if has_named_features(state):
        return [", ".join(phrases) or "typical" for phrases in _choose_phrases(state).values()]
    if state.locations is not None:
        assert state.medoid_labels is not None
        return state.medoid_labels
    if state.pipeline.measure.input_spec.is_geographic:
        return [_format_coordinates(*center) for center in state.original_centers]
    return [f"cluster {cluster_id}" for cluster_id in state.cluster_ids.tolist()]


def _choose_phrases(state: ModelState) -> dict[int, tuple[str, ...]]:
    """Return the phrases of each cluster's automatic name, by ascending cluster id."""
    phrase_lists = PhraseWriter(state).write_phrases()
    phrases_by_id = dict(zip(state.cluster_ids.tolist(), phrase_lists, strict=True))
    return phrases_by_id | dict(state.inherited_phrases)


def _format_coordinates(latitude: float, longitude: float) -> str:
    """Return a position in degrees as text, such as "48.86°N 2.35°E"."""
    north_south = "N" if latitude >= 0 else "S"
    east_west = "E" if longitude >= 0 else "W"
    return f"{abs(latitude):.2f}°{north_south} {abs(longitude):.2f}°{east_west}"
