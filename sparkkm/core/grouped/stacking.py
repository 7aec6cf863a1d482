"""Builds a `ModelStack` from the stored form of the models, without decoding each of them."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.config import FitConfig
from sparkkm.core.data.prediction import Predictor
from sparkkm.core.distances.measures import CentroidMeasure
from sparkkm.core.grouped.stack import CategoryLookup, ModelStack, StackedEncoding, StackedTrees
from sparkkm.core.grouped.state import GroupedState, flatten_lists
from sparkkm.core.kernels.arrays import Floats, Ints, rank_lexicographically
from sparkkm.core.kernels.pairwise import ReferencePoints
from sparkkm.core.model import FittedModel
from sparkkm.core.preprocessing.columns import CATEGORY, Column
from sparkkm.core.preprocessing.encoder import Encoder
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.scaling import SCALER_KEYS, Scaler

_DESCRIPTION_TYPES = {
    **dict.fromkeys(("fills", *SCALER_KEYS), pa.list_(pa.float64())),
    **dict.fromkeys(("order", "nodes", "ids", "parents", "active"), pa.list_(pa.int64())),
    "outliers": pa.struct({"reach": pa.float64()}),
}


@dataclass(frozen=True)
class StackingTuning:
    """Decides whether to stack, from the model alone, so that batching never changes a distance.

    The times are in nanoseconds for each row.
    """

    # Without a stack: the calls for one more group, spread over the rows of a batch.
    group_ns: float = 10
    # With a stack: the lookup of a row's parameters, and its distance to one center.
    row_ns: float = 100
    center_ns: float = 10
    feature_ns: float = 0.5
    # Padding to the largest model may multiply the size of the arrays by this much.
    max_padding_factor: float = 16


class _IrregularModelsError(Exception):
    """The models do not fit in shared arrays, or are damaged, which decoding them will report."""


def is_stacking_faster(state: GroupedState, config: FitConfig, template: Predictor) -> bool:
    """Return whether the models can be scored by `ModelStack`, and are enough to gain by it."""
    pipeline = template.pipeline
    if config.has_constraints or not isinstance(pipeline.measure, CentroidMeasure):
        return False
    tuning = config.tuning.get(StackingTuning)
    model_count = int(state.is_fitted.sum())
    center_ns = tuning.center_ns + tuning.feature_ns * pipeline.encoder.feature_count
    stacked_ns = tuning.row_ns + center_ns * pc.max(state.table["k"]).as_py()
    return not pipeline.schema.is_sparse and stacked_ns < tuning.group_ns * model_count


def stack_models(state: GroupedState, config: FitConfig, template: Predictor) -> ModelStack | None:
    """Return the stack of the fitted groups in order of index, or None if they differ too much."""
    if not state.is_fitted.any():
        return None
    try:
        return _StackBuilder(state.select_fitted_groups(), config, template).build_stack()
    except (_IrregularModelsError, pa.ArrowInvalid):
        return None


class _Layout(NamedTuple):
    """Where the features of all models go. The arrays list each model's in canonical order.

    Attributes:
        encoder: `StackedEncoding.encoder`.
        feature_counts: The number of one-hot encoded features of each model.
        sources: Each feature's position among the original features of all models.
        targets: Its original feature in `encoder`.
    """

    encoder: Encoder
    feature_counts: Ints
    sources: Ints
    targets: Ints


@dataclass(frozen=True)
class _StackBuilder:
    """Stacks the models in `state`, all of which are fitted. `template` predicts for any one."""

    state: GroupedState
    config: FitConfig
    template: Predictor

    def build_stack(self) -> ModelStack:
        """Return the stack, or raise _IrregularModelsError."""
        _check_regularity(self._descriptions["active"].null_count == len(self._descriptions))
        centers = self._stack_centers()
        models, nodes = self._read_node_indices("nodes")
        cluster_counts = np.bincount(models, minlength=len(self._descriptions))
        _check_regularity(cluster_counts.all())
        self._check_padding(cluster_counts)
        order = np.lexsort((rank_lexicographically(centers[nodes]), models))
        cluster_nodes = np.full((len(cluster_counts), cluster_counts.max()), -1)
        cluster_nodes[models, _compute_local_indices(cluster_counts)] = nodes[order]
        thresholds = pc.struct_field(self._descriptions["outliers"], "reach").fill_null(np.inf)
        return ModelStack(
            self._stack_encoding(),
            ReferencePoints(centers),
            cluster_nodes,
            self._stack_trees(),
            thresholds.to_numpy(),
            self._create_node_outputs(nodes),
        )

    @property
    def _pipeline(self) -> FeaturePipeline:
        return self.template.pipeline

    @cached_property
    def _descriptions(self) -> pa.Table:
        return self.state.parse_descriptions(_DESCRIPTION_TYPES)

    @cached_property
    def _categories(self) -> dict[int, pa.Array]:
        """By the index of each category column, the list of each model's categories."""
        columns = self._pipeline.schema.columns
        lists: dict[int, list[Any]] = {
            index: [] for index, column in enumerate(columns) if column.kind == CATEGORY
        }
        distinct_texts: dict[str, str] = {}  # so that equal categories share one object
        for text in self.state.table["model"] if lists else ():
            stored_columns = json.loads(text.as_py())["columns"]
            for index, column_lists in lists.items():
                categories = stored_columns[index][-1]
                column_lists.append([*map(distinct_texts.setdefault, categories, categories)])
        return {index: pa.array(values, pa.list_(pa.string())) for index, values in lists.items()}

    @cached_property
    def _layout(self) -> _Layout:
        """The shared encoder, and the position in it of each feature of each model."""
        schema = self._pipeline.schema
        model_count = len(self._descriptions)
        features_per_column = schema.feature_count if schema.is_vector else 1
        counts = np.full((model_count, len(schema.columns)), features_per_column)
        for index, categories in self._categories.items():
            counts[:, index] = pc.list_value_length(categories).to_numpy()
        _check_regularity(counts.all())
        feature_counts = counts.sum(axis=1)
        max_counts = counts.max(axis=0)
        self._check_padding(feature_counts, max_counts.sum())
        column_order = _find_column_order(self._pipeline.encoder)
        starts = (np.cumsum(max_counts) - max_counts)[column_order]

        def list_features(column_counts: Ints) -> Ints:
            ordered_counts = column_counts[:, column_order].ravel()
            first_features = np.tile(starts, len(column_counts))
            return _concatenate_ranges(first_features, ordered_counts)

        encoder = self._create_encoder(max_counts, list_features(max_counts[None]))
        sources = self._read_feature_orders(feature_counts)
        return _Layout(encoder, feature_counts, sources, list_features(counts))

    def _create_encoder(self, max_counts: Ints, feature_order: Ints) -> Encoder:
        """Return the template's encoder with `max_counts` placeholder categories in each column."""
        encoder = self._pipeline.encoder
        columns = tuple(
            replace(column, categories=tuple(map(str, range(count))) if column.categories else ())
            for column, count in zip(encoder.schema.columns, max_counts, strict=True)
        )
        is_identity = (np.diff(feature_order) == 1).all()
        schema = replace(encoder.schema, columns=columns)
        return replace(encoder, schema=schema, feature_order=None if is_identity else feature_order)

    def _read_feature_orders(self, feature_counts: Ints) -> Ints:
        """Return `_Layout.sources`. A model without a stored order has the original one."""
        orders, lengths = flatten_lists(self._descriptions["order"])
        _check_regularity(((lengths == 0) | (lengths == feature_counts)).all())
        features = _compute_local_indices(feature_counts)
        features[np.repeat(lengths > 0, feature_counts)] = orders
        _check_regularity(
            ((features >= 0) & (features < np.repeat(feature_counts, feature_counts))).all()
        )
        return features + np.repeat(np.cumsum(feature_counts) - feature_counts, feature_counts)

    def _stack_encoding(self) -> StackedEncoding:
        """Return the pipelines, with their parameters in the encoded features of `_layout`."""
        encoder = self._layout.encoder
        scalers = None
        if self._pipeline.scaler is not None:
            defaults = Scaler.create_identity(1).to_matrix().ravel()
            scalers = np.array([*map(self._stack_feature_values, SCALER_KEYS, defaults)])
            if encoder.uses_category_codes:
                scalers = scalers.take(encoder.first_original_features, axis=2)
        impute_values = None
        if self._pipeline.imputer.can_impute:
            impute_values = encoder.transform_points(self._stack_feature_values("fills", 0))
        lookups = {index: self._create_lookup(index) for index in self._categories}
        return StackedEncoding(encoder, lookups, scalers, impute_values)

    def _stack_feature_values(self, key: str, default: float) -> Floats:
        """Return the stored lists `key` as a row for each model, padded with `default`."""
        encoder, feature_counts, sources, targets = self._layout
        values, lengths = flatten_lists(self._descriptions[key], null_value=np.inf)
        _check_regularity(np.array_equal(lengths, feature_counts))
        matrix = np.full((len(lengths), encoder.schema.feature_count), default, np.float64)
        matrix[np.repeat(np.arange(len(lengths)), lengths), targets] = values[sources]
        return matrix

    def _create_lookup(self, index: int) -> CategoryLookup:
        """Return the lookup for the category column `index`."""
        encoder, _, sources, targets = self._layout
        features = encoder.schema.feature_slices[index]
        is_in_column = (targets >= features.start) & (targets < features.stop)
        ranks = (targets[is_in_column] - features.start)[np.argsort(sources[is_in_column])]
        categories = pc.list_flatten(self._categories[index])
        column = _merge_categories(self._pipeline.schema.columns[index], categories)
        models = pc.list_parent_indices(self._categories[index]).to_numpy()
        codes = replace(column, missing_values=()).read_codes(categories)
        pairs = models * len(column.categories) + codes
        order = np.argsort(pairs)
        return CategoryLookup(column, pairs[order], ranks[order])

    def _stack_centers(self) -> Floats:
        """Return the centers of all nodes, in the transformed features of `_layout`."""
        encoder, feature_counts, _, targets = self._layout
        values, lengths = flatten_lists(self.state.nodes["center"])
        if not self._categories or encoder.uses_category_codes:
            _check_regularity((lengths == self.template.centers.points.shape[1]).all())
            return np.array(values).reshape(len(lengths), -1)
        node_counts = np.diff(self.state.node_offsets)
        _check_regularity(np.array_equal(lengths, np.repeat(feature_counts, node_counts)))
        if encoder.feature_order is not None:
            targets = np.argsort(encoder.feature_order)[targets]
        first_features = np.repeat(np.cumsum(feature_counts) - feature_counts, node_counts)
        features = targets[_concatenate_ranges(first_features, lengths)]
        centers = np.zeros((len(lengths), encoder.feature_count))
        centers[np.repeat(np.arange(len(lengths)), lengths), features] = values
        return centers

    def _stack_trees(self) -> StackedTrees | None:
        """Return the trees, in which split s of a model creates its nodes 2s + 1 and 2s + 2."""
        if self.config.algorithm != "bisecting":
            return None
        offsets = self.state.node_offsets
        models, parents = self._read_node_indices("parents")
        split_counts = np.bincount(models, minlength=len(offsets) - 1)
        children = offsets[models] + 2 * _compute_local_indices(split_counts) + 1
        _check_regularity(((parents < children) & (children + 1 < offsets[models + 1])).all())
        left_children = np.full(offsets[-1], -1)
        left_children[parents] = children
        return StackedTrees(offsets[:-1], left_children)

    def _read_node_indices(self, key: str) -> tuple[Ints, Ints]:
        """Return the model and the row in `state.nodes` of each entry of the stored lists `key`."""
        offsets = self.state.node_offsets
        indices, lengths = flatten_lists(self._descriptions[key])
        models = np.repeat(np.arange(len(lengths)), lengths)
        nodes = offsets[models] + indices
        _check_regularity(((indices >= 0) & (nodes < offsets[models + 1])).all())
        return models, nodes

    def _create_node_outputs(self, nodes: Ints) -> dict[str, pa.Array]:
        """Return `ModelStack.node_outputs`, given the `nodes` of all clusters."""
        cluster_ids, _ = flatten_lists(self._descriptions["ids"])
        _check_regularity(len(cluster_ids) == len(nodes))
        outputs = {"cluster": pa.array(cluster_ids, pa.int32())}
        if len(self.template.cluster_names) or self.template.anomaly_scales is not None:
            outputs |= self._compute_decoded_outputs()
        clusters = np.zeros(self.state.node_offsets[-1], np.int64)
        clusters[nodes] = np.arange(len(nodes))
        return {field: values.take(clusters) for field, values in outputs.items() if len(values)}

    def _compute_decoded_outputs(self) -> dict[str, pa.Array]:
        """Return the names and anomaly scales of all clusters, for which models must be decoded."""
        names: list[str] = []
        scales: list[float] = []
        for index in range(len(self._descriptions)):
            state = self.state.get_state(index)
            assert state is not None
            predictor = FittedModel(state, self.config).create_predictor()
            names += predictor.cluster_names
            scales += [] if predictor.anomaly_scales is None else predictor.anomaly_scales.tolist()
        return {"name": pa.array(names, pa.string()), "anomaly_score": pa.array(scales)}

    def _check_padding(self, counts: Ints, padded_count: int | None = None) -> None:
        """Raise _IrregularModelsError if padding `counts` would take too much memory."""
        max_factor = self.config.tuning.get(StackingTuning).max_padding_factor
        _check_regularity((padded_count or counts.max()) <= max_factor * counts.mean())


def _find_column_order(encoder: Encoder) -> Ints:
    """Return the indices of the input columns in canonical order, which all models share."""
    schema = encoder.schema
    if schema.is_vector:
        return np.zeros(1, np.int64)
    stops = [features.stop for features in schema.feature_slices]
    return np.searchsorted(stops, encoder.first_original_features, side="right")


def _merge_categories(column: Column, categories: pa.Array) -> Column:
    """Return `column` with one spelling of each of `categories`."""
    spellings = {column.get_category_key(text): text for text in categories.unique().to_pylist()}
    return replace(column, categories=tuple(spellings.values()))


def _compute_local_indices(lengths: Ints) -> Ints:
    """Return the concatenation of `range(length)` for each of `lengths`."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return the concatenation of the ranges with these `starts` and `lengths`."""
    return np.repeat(starts, lengths) + _compute_local_indices(lengths)


def _check_regularity(condition: Any) -> None:
    """Raise _IrregularModelsError unless `condition` holds. Kernels do not check their indices."""
    if not condition:
        raise _IrregularModelsError
