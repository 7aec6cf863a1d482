"""The rows that a label column names in the report: each cluster's extreme rows, and its medoid.

Executors import this module, so it needs neither pyspark.ml nor the packages that draw the page.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.assigners import Assigner
from sparkkm.core.data.id_text import format_ids
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.model_state import ModelState
from sparkkm.ids import format_id

if TYPE_CHECKING:
    from sparkkm.core.model import FittedModel

_EXTREME_ROW_COUNT = 3
_MAX_LABEL_LENGTH = 200
# The rounding error in a medoid's distance from itself: absolute, or relative to the farthest row.
_MEDOID_DISTANCE_TOLERANCE = 1e-6
_DISTANCE_ORDER_BY_KIND = {"typical": "ascending", "distant": "descending"}

# By cluster id: the labels of its "typical" and of its "distant" rows, most extreme first.
ExtremeRows: TypeAlias = Mapping[int, Mapping[str, list[str]]]


@dataclass
class RowLabels:
    """An accumulator of the labels of extreme rows and of medoids. Blank labels are skipped.

    Attributes:
        cluster_id_by_medoid: By the text of a medoid's id. Empty if the medoids have no ids.
        top_rows: By kind, the "cluster" id, "distance" and "label" of the most extreme rows.
        medoid_labels: By cluster id, the first label in sort order of a row with its medoid's id.
    """

    cluster_id_by_medoid: Mapping[str, int]
    top_rows: dict[str, pa.Table] = field(default_factory=dict)
    medoid_labels: dict[int, str] = field(default_factory=dict)

    @staticmethod
    def from_state(state: ModelState, has_id_column: bool) -> "RowLabels":
        """Return an empty accumulator for the clusters of `state`."""
        if state.medoid_ids is None or state.medoid_ids.null_count or not has_id_column:
            return RowLabels({})
        medoid_ids = map(format_id, state.medoid_ids.take(state.cluster_nodes).to_pylist())
        return RowLabels(dict(zip(medoid_ids, state.cluster_ids.tolist(), strict=True)))

    def create_empty(self) -> "RowLabels":
        """Return an accumulator for the same clusters, without rows."""
        return replace(self, top_rows={}, medoid_labels={})

    def add_rows(
        self, cluster_ids: pa.Array, distances: pa.Array, labels: pa.Array, ids: pa.Array | None
    ) -> None:
        """Add rows whose `labels` are text. `ids` is required if the medoids have ids."""
        labels = pc.utf8_slice_codeunits(labels, 0, _MAX_LABEL_LENGTH)
        has_label = pc.not_equal(pc.utf8_trim_whitespace(labels), "")
        rows = pa.table({"cluster": cluster_ids, "distance": distances, "label": labels})
        labeled_rows = rows.filter(has_label).drop_null()
        self._add_top_rows(dict.fromkeys(_DISTANCE_ORDER_BY_KIND, labeled_rows))
        if not self.cluster_id_by_medoid:
            return
        id_texts = format_ids(ids)
        is_medoid = pc.is_in(id_texts, pa.array(list(self.cluster_id_by_medoid), id_texts.type))
        medoids = pa.table({"id": id_texts, "label": labels}).filter(pc.and_(is_medoid, has_label))
        self._add_medoid_labels(
            (self.cluster_id_by_medoid[row["id"]], row["label"]) for row in medoids.to_pylist()
        )

    def merge(self, other: "RowLabels") -> "RowLabels":
        """Add the rows of `other`, and return this accumulator."""
        self._add_top_rows(other.top_rows)
        self._add_medoid_labels(other.medoid_labels.items())
        return self

    def to_extreme_rows(self, state: ModelState) -> ExtremeRows:
        """Return the labels of the rows nearest to and farthest from each center of `state`."""
        extreme_rows: dict[int, dict[str, list[str]]] = {
            cluster_id: {kind: [] for kind in _DISTANCE_ORDER_BY_KIND}
            for cluster_id in state.cluster_ids.tolist()
        }
        for kind, rows in self.top_rows.items():
            for row in rows.to_pylist():
                extreme_rows[row["cluster"]][kind].append(row["label"])
        return extreme_rows

    def name_medoids(self, model: "FittedModel") -> "FittedModel":
        """Return `model` with any medoids named by their labels.

        Without ids, a medoid is matched to a row at distance 0. An unmatched one keeps its name.
        """
        state = model.state
        if not state.has_medoids:
            return model
        names = self.medoid_labels if self.cluster_id_by_medoid else self._find_center_labels()
        return model.with_medoid_names(dict(sorted({**state.medoid_names, **names}.items())))

    def _find_center_labels(self) -> dict[int, str]:
        """Return, by cluster id, the label of the nearest row if its distance is 0."""
        if not self.top_rows:
            return {}
        distances = self.top_rows["distant"]["distance"].to_numpy()
        tolerance = _MEDOID_DISTANCE_TOLERANCE * distances.max(initial=1)
        rows = reversed(self.top_rows["typical"].to_pylist())
        return {row["cluster"]: row["label"] for row in rows if row["distance"] <= tolerance}

    def _add_top_rows(self, rows_by_kind: Mapping[str, pa.Table]) -> None:
        for kind, rows in rows_by_kind.items():
            top_rows = self.top_rows.get(kind, rows[:0])
            candidates = pa.concat_tables([top_rows, _drop_outranked_rows(rows, top_rows, kind)])
            self.top_rows[kind] = _select_top_rows(candidates, kind)

    def _add_medoid_labels(self, labels: Iterable[tuple[int, str]]) -> None:
        for cluster_id, label in labels:
            self.medoid_labels[cluster_id] = min(label, self.medoid_labels.get(cluster_id, label))


def collect_labels(
    state: ModelState, label_alias: str | None, has_id_column: bool
) -> Coroutine[RowLabels | None]:
    """Collect the labels in the batches' column `label_alias` in one pass, unless that is None."""
    if label_alias is None:
        return None
    empty_labels = RowLabels.from_state(state, has_id_column)
    aggregator = _LabelAggregator(state.assigner, state.cluster_ids, label_alias, empty_labels)
    return (yield from run_aggregator(aggregator))


@dataclass(frozen=True)
class _LabelAggregator(Aggregator[RowLabels, RowLabels]):
    """Assigns the rows of a dataset, and adds them to a `RowLabels`."""

    assigner: Assigner
    cluster_ids: Ints
    label_alias: str
    empty_labels: RowLabels

    needs_raw_batch = True

    def create_buffer(self) -> RowLabels:
        """Return an accumulator without rows."""
        return self.empty_labels.create_empty()

    def add_block(self, buffer: RowLabels, block: Block) -> None:
        """Add the cluster id, distance, label and id of each row of `block`."""
        batch = block.raw_batch.batch
        clusters, reduced_distances = self.assigner.assign_block(block)
        distances = self.assigner.measure.to_distances(reduced_distances)
        values = batch[self.label_alias]
        buffer.add_rows(
            pa.array(self.cluster_ids[clusters]),
            pa.array(distances, pa.float64()),
            pc.if_else(values.is_null(nan_is_null=True), None, format_ids(values)),
            batch["id"] if buffer.cluster_id_by_medoid else None,
        )

    def finish_result(self, buffer: RowLabels) -> RowLabels:
        """Return the labels as they are."""
        return buffer


def _drop_outranked_rows(rows: pa.Table, top_rows: pa.Table, kind: str) -> pa.Table:
    """Return `rows` without those that cannot displace one of `top_rows`, which saves sorting."""
    if not (len(rows) and len(top_rows)):
        return rows
    sign = 1 if _DISTANCE_ORDER_BY_KIND[kind] == "ascending" else -1
    top_ids = top_rows["cluster"].to_numpy()
    cluster_ids = rows["cluster"].to_numpy()
    # The index that the last of a cluster's top rows has if there are enough of them.
    last_indices = np.searchsorted(top_ids, cluster_ids) + _EXTREME_ROW_COUNT - 1
    is_full = np.searchsorted(top_ids, cluster_ids, "right") > last_indices
    cutoffs = top_rows["distance"].to_numpy().take(last_indices, mode="clip")
    return rows.filter(~is_full | (sign * rows["distance"].to_numpy() <= sign * cutoffs))


def _select_top_rows(rows: pa.Table, kind: str) -> pa.Table:
    """Return the most extreme `rows` of `kind` in each cluster, most extreme first."""
    distance_order = _DISTANCE_ORDER_BY_KIND[kind]
    sort_keys = [("cluster", "ascending"), ("distance", distance_order), ("label", "ascending")]
    order = pc.sort_indices(rows, sort_keys).to_numpy()
    cluster_ids = rows["cluster"].to_numpy()[order]
    ranks = np.arange(len(order)) - np.searchsorted(cluster_ids, cluster_ids)
    return rows.take(order[ranks < _EXTREME_ROW_COUNT])
