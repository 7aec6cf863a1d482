"""The steps that a fit with `distanceTable` adds: checks of its rows, and its candidates."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.assigners import Assigner
from sparkkm.core.config import FitConfig
from sparkkm.core.data.dataset import EncodedDataset
from sparkkm.core.data.locations import Locations, TablePipeline
from sparkkm.core.data.table import TableAdapter, format_extra_alias
from sparkkm.core.distances.registry import get_distance_measure
from sparkkm.core.distances.table import TableMetric, get_table_indices
from sparkkm.core.engine.accumulators import CompositeBuffer, Minimum, Sum, merge_into
from sparkkm.core.engine.aggregator import Aggregator
from sparkkm.core.engine.coroutines import Coroutine, run_aggregator
from sparkkm.core.feature_learning.validation import check_coordinate_order
from sparkkm.core.kernels.arrays import Bools, Floats, Ints
from sparkkm.core.kernels.block import Block
from sparkkm.core.preprocessing.columns import NUMBER, Column
from sparkkm.errors import InfeasibleError, InputError

log = logging.getLogger("sparkkm")

# The text of a number, as ids are matched: without leading zeros.
_NUMBER_PATTERN = r"^(-?(0|[1-9]\d*)(\.\d+)?|true|false)$"
# Fewer one-way pairs of sites than this do not suggest a triangular table.
_MIN_TRIANGULAR_PAIRS = 3


def create_table_pipeline(table: TableAdapter, config: FitConfig) -> TablePipeline:
    """Return the pipeline of `distanceTable` for the rows of `table`, without reading them."""
    from sparkkm.core.data.distance_table import DistanceTable  # it imports pandas

    distance_table = DistanceTable.from_value(config.kmedoids.distance_table)
    name = config.input.id_col
    assert name is not None
    field = table.get_field(name)
    has_numeric_ids = pc.any(pc.match_substring_regex(distance_table.ids, _NUMBER_PATTERN)).as_py()
    if field.kind == NUMBER and not has_numeric_ids:
        raise InputError(
            f"idCol '{name}' is of type {field.type_name}, but the ids of distanceTable are text, "
            f"such as {distance_table.format_id(0)}. Give both the same ids."
        )
    is_geographic = _check_map_features(table, config)
    feature_names = config.features.features_cols or ()
    coordinates = np.full((len(distance_table.ids), len(feature_names)), np.nan)
    locations = Locations(
        distance_table, feature_names, is_geographic, coordinates, config.kmedoids.max_distance
    )
    column = Column(
        name, NUMBER, is_timezone_naive=field.is_timezone_naive, time_zone=field.time_zone
    )
    return TablePipeline.from_locations(locations, column)


def _check_map_features(table: TableAdapter, config: FitConfig) -> bool:
    """Raise InputError unless featuresCols can draw a map. Return whether it is geographic."""
    names = config.features.features_cols or ()
    for name in names:
        if (field := table.get_field(name)).kind != NUMBER:
            raise InputError(
                "With distanceTable, featuresCols (--features) only draw the map and must be "
                f"numbers, but '{name}' is of type {field.type_name}."
            )
    measure = get_distance_measure(config.features.distance_measure)
    is_geographic = measure.input_spec.is_geographic and bool(names)
    if is_geographic and len(names) != 2:
        raise InputError(f"haversine needs 2 features, latitude then longitude, not {len(names)}.")
    check_coordinate_order(names, measure)
    return is_geographic


def list_map_columns(config: FitConfig) -> tuple[Column, ...]:
    """Return the features that a fit reads only for its map: none without `distanceTable`."""
    if config.kmedoids.distance_table is None:
        return ()
    features = config.features
    return tuple(
        Column(name, NUMBER, missing_values=features.missing_values)
        for name in features.features_cols or ()
    )


def locate_rows(dataset: EncodedDataset, config: FitConfig) -> EncodedDataset:
    """Check the rows against `distanceTable` in one pass, and record their map coordinates.

    Raises:
        InputError: If an id repeats or has two spellings, a candidate is not a site, or a row
            reaches no candidate.
    """
    pipeline = dataset.pipeline
    assert isinstance(pipeline, TablePipeline)
    locations = pipeline.locations
    assert locations is not None
    aggregator = _LocationAggregator(pipeline.metric, dataset.options.extra_columns)
    rows, dataset = dataset.run_with_stats(run_aggregator(aggregator))
    if (counts := np.bincount(rows.ids)).max() > 1:
        raise InputError(
            f"idCol '{config.input.id_col}' has the duplicate id "
            f"{locations.table.format_id(int(counts.argmax()))}. With distanceTable, a fit needs "
            "one row for each id: aggregate the rows, and give their total as weightCol."
        )
    _check_id_spellings(rows.ids, locations, config)
    candidate_ids = _find_candidate_ids(rows, pipeline, locations, config)
    _log_table_warnings(rows.ids, locations)
    if not locations.outlier_threshold:
        is_connected = pipeline.metric.select_sites(candidate_ids).find_connected_ids()
        if len(isolated := rows.ids[rows.needs_medoid & ~is_connected[rows.ids]]):
            raise InfeasibleError(
                f"{len(isolated):,} rows have no distance to any candidate in distanceTable, such "
                f"as {locations.table.format_id(isolated.min())}. Add those distances, drop the "
                "rows, or set maxDistance to make them outliers."
            )
    coordinates = locations.coordinates.copy()
    coordinates[rows.ids] = rows.coordinates
    locations = replace(locations, coordinates=coordinates)
    return replace(dataset, pipeline=replace(pipeline, locations=locations))


def _check_id_spellings(row_ids: Ints, locations: Locations, config: FitConfig) -> None:
    """Raise InputError if the table has distances for one of `row_ids` under another spelling."""
    if pair := locations.table.find_misspelled_id(np.sort(row_ids)):
        table_id, row_id = map(locations.table.format_id, pair)
        raise InputError(
            f"distanceTable has distances for {table_id}, but idCol '{config.input.id_col}' has "
            f"{row_id}. Ids match by their exact text, so use one spelling, or drop {table_id} "
            "from the table if it is another location."
        )


def _log_table_warnings(row_ids: Ints, locations: Locations) -> None:
    """Log a warning if sites are not among `row_ids`, and one if the table is triangular."""
    table = locations.table
    if len(unused_sites := table.site_ids[~np.isin(table.site_ids, row_ids)]):
        log.warning(
            "%s sites of distanceTable, such as %s, are not among the valid rows, so they cannot "
            "be medoids. To make a site a candidate, add a row for it with a weight of 0.",
            f"{len(unused_sites):,}",
            table.format_id(unused_sites.min()),
        )
    has_route = np.isfinite(table.distances)[table.site_ids]
    np.fill_diagonal(has_route, False)
    if has_route.sum() >= _MIN_TRIANGULAR_PAIRS and not (has_route & has_route.T).any():
        log.warning(
            "distanceTable has no two sites with a distance in both directions, and an absent "
            "direction has no route. If the distances are symmetric, give both directions."
        )


def _find_candidate_ids(
    rows: "_LocatedRows", pipeline: TablePipeline, locations: Locations, config: FitConfig
) -> Ints:
    """Return the ids that may be medoids, or raise InputError if one is not a site, or none is."""
    table = locations.table
    is_site = pipeline.metric.find_sites(rows.ids)
    named_ids = [*config.kmedoids.fixed_ids, *(config.kmedoids.initial_ids or ())]
    is_named = np.isin(rows.ids, list(map(pipeline.id_column.get_category_code, named_ids)))
    is_marked = rows.is_candidate & bool(config.input.candidate_col)
    for param, is_requested in (("fixedIds or initialIds", is_named), ("candidateCol", is_marked)):
        if len(other_ids := rows.ids[is_requested & ~is_site]):
            raise InputError(
                f"{param} selects {len(other_ids):,} rows that are not sites in distanceTable, "
                f"such as {table.format_id(other_ids.min())}. Add the distances to them."
            )
    if not is_site.any():
        raise InputError(
            f"No site of distanceTable, such as {table.format_id(table.site_ids[0])}, is in idCol "
            f"'{config.input.id_col}'. Medoids are input rows, so add a row for each site, with a "
            "weight of 0 if it needs no service."
        )
    candidate_ids = rows.ids[is_site & (rows.is_candidate | is_named)]
    if not len(candidate_ids):
        raise InfeasibleError(f"candidateCol '{config.input.candidate_col}' is true in no row.")
    return candidate_ids


def check_rows_are_connected(pipeline: TablePipeline, assigner: Assigner) -> Coroutine[None]:
    """Raise InfeasibleError if `assigner` sends a row along a missing pair, except as an outlier.

    This takes one pass, unless the table has no missing pair.
    """
    locations = pipeline.locations
    assert locations is not None
    if locations.outlier_threshold or locations.table.distances.max() < np.inf:
        return
    buffer = yield from run_aggregator(_MissingPairAggregator(pipeline.metric, assigner))
    if buffer.row_count.value:
        raise InfeasibleError(
            f"Found no k={assigner.k} medoids that can serve every row: distanceTable has no "
            f"distance from {buffer.row_count.value:,} rows to their medoids, such as "
            f"{locations.table.format_id(int(buffer.first_id.value))}. Raise k or any capacity, "
            "add distances, drop such rows if their weight is 0, or set maxDistance."
        )


class _LocatedRows(NamedTuple):
    """Accumulates the table index, two flags and the map coordinates of each input row.

    It keeps at most one row more than `id_count`, which is enough to show that an id repeats.
    """

    id_count: int
    ids: Ints
    needs_medoid: Bools
    is_candidate: Bools
    coordinates: Floats

    def merge(self, other: "_LocatedRows") -> "_LocatedRows":
        """Return the rows of both operands."""
        pairs = zip(self[1:], other[1:], strict=True)
        arrays = [np.concatenate(pair)[: self.id_count + 1] for pair in pairs]
        return _LocatedRows(self.id_count, *arrays)


@dataclass(frozen=True)
class _LocationAggregator(Aggregator[dict[str, _LocatedRows], _LocatedRows]):
    """Collects the rows of the input, with their values of `map_columns`."""

    metric: TableMetric
    map_columns: tuple[Column, ...]

    needs_raw_batch = True

    def create_buffer(self) -> dict[str, _LocatedRows]:
        """Return an empty dict, which will hold the one accumulator."""
        return {}

    def add_block(self, buffer: dict[str, _LocatedRows], block: Block) -> None:
        """Add the rows of `block`, with the coordinates in its raw batch."""
        assert block.attributes is not None
        batch: pa.RecordBatch = block.raw_batch.batch
        coordinates = np.empty((len(block), len(self.map_columns)))
        for index, column in enumerate(self.map_columns):
            coordinates[:, index] = column.read_numbers(batch[format_extra_alias(index)])
        coordinates[np.isinf(coordinates)] = np.nan
        ids = get_table_indices(block.values)
        needs_medoid = self.metric.find_rows_needing_service(block.values, block.row_weights)
        flags = (needs_medoid, block.attributes.is_candidate)
        id_count = len(self.metric.distances)
        merge_into(buffer, "rows", _LocatedRows(id_count, ids, *flags, coordinates))

    def finish_result(self, buffer: dict[str, _LocatedRows]) -> _LocatedRows:
        """Return the rows, in any order."""
        return buffer["rows"]


@dataclass
class _MissingPairBuffer(CompositeBuffer):
    """The number of rows without a distance to their medoid, and their lowest table index."""

    row_count: Sum[int]
    first_id: Minimum[float]


@dataclass(frozen=True)
class _MissingPairAggregator(Aggregator[_MissingPairBuffer, _MissingPairBuffer]):
    """Counts the rows that have no distance to their medoid, except sites of weight 0."""

    metric: TableMetric
    assigner: Assigner

    def create_buffer(self) -> _MissingPairBuffer:
        """Return a buffer without rows."""
        return _MissingPairBuffer(Sum(0), Minimum(np.inf))

    def add_block(self, buffer: _MissingPairBuffer, block: Block) -> None:
        """Add the rows of `block` whose distance to their medoid stands for a missing pair."""
        _, reduced_distances = self.assigner.assign_block(block)
        ids = get_table_indices(block.values)
        needs_medoid = self.metric.find_rows_needing_service(block.values, block.row_weights)
        ids = ids[needs_medoid & self.metric.find_missing_pairs(reduced_distances)]
        if len(ids):
            buffer.row_count.add(len(ids))
            buffer.first_id.add(float(ids.min()))

    def finish_result(self, buffer: _MissingPairBuffer) -> _MissingPairBuffer:
        """Return `buffer` unchanged."""
        return buffer
