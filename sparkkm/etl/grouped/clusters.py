"""Decoding each group's model and naming its clusters, which takes milliseconds for each group."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from sparkkm.core.distances.measures import DistanceMeasure
from sparkkm.core.distances.registry import register_measure
from sparkkm.core.grouped.model import GroupedModel
from sparkkm.core.model import FittedModel
from sparkkm.etl.engines.engine import Engine
from sparkkm.etl.writers.cluster_table import collect_attribute_columns, format_centers

# This many take longer than the start of a Spark task.
_GROUPS_PER_TASK = 500


class GroupClusters(NamedTuple):
    """The clusters of one group in order of id, as clusters.csv has them."""

    # By heading. Only the rows give "mean_distance" and "max_distance", so those start empty.
    attributes: dict[str, Sequence[Any]]
    feature_names: Sequence[str]
    centers: list[list[Any]]


def describe_group_clusters(engine: Engine, model: GroupedModel) -> list[GroupClusters]:
    """Return the clusters of each fitted group of `model`, in order.

    Many groups are divided among Spark's executors. Threads would only contend for the GIL.
    """
    groups = np.flatnonzero(model.state.is_fitted)
    task_count = math.ceil(len(groups) / _GROUPS_PER_TASK) if engine.runs_tasks_in_processes else 1
    measure = model.template.pipeline.measure
    if task_count == 1:
        return _describe_groups(model, measure)
    states = map(model.state.select_groups, np.array_split(groups, task_count))
    tasks = [
        partial(_describe_groups, GroupedModel(state, model.config), measure) for state in states
    ]
    return list(chain.from_iterable(engine.run_tasks(tasks)))


def _describe_groups(model: GroupedModel, measure: DistanceMeasure) -> list[GroupClusters]:
    """Describe the fitted groups of `model`. A stored model has only the name of `measure`."""
    register_measure(measure)
    descriptions = []
    for state in filter(None, map(model.state.get_state, range(model.state.group_count))):
        extra_columns = {
            "weight": state.stats.weights.tolist(),
            "mean_distance": [],
            "max_distance": [],
        }
        attributes = collect_attribute_columns(FittedModel(state, model.config), extra_columns)
        descriptions.append(GroupClusters(attributes, *format_centers(state)))
    return descriptions
