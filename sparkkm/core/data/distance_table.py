"""The value of the Param `distanceTable`: a user's table of distances, validated and indexed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparkkm.core.data.constraint_attributes import hash_ids
from sparkkm.core.data.scalars import format_row_id
from sparkkm.core.data.table import is_pandas_on_spark, is_spark_dataframe
from sparkkm.core.kernels.arrays import Floats, Hashes, Ints
from sparkkm.core.preprocessing.invalid_rows import MAX_ABS_VALUE
from sparkkm.errors import InputError

# The limit on ids x sites. That is 96 MB, which one request of Spark Connect can carry.
MAX_TABLE_ELEMENTS = 12_000_000
PAIR_COLUMNS = ["origin", "site", "distance"]
_COLUMN_ALIASES = {"from": "origin", "to": "site", "destination": "site"}
_INTEGER_PATTERN = re.compile(r"-?\d+")
# A distance as text, with any decimal mark and thousands separator.
_DISTANCE_PATTERN = r"[\d.,\s]+([eE][-+]?\d+)?"
_LAYOUT_HELP = (
    "It must have either the three columns origin, site and distance, or a column for each site "
    "with the origins in its first column or its index. An index of integers needs a name."
)


class _Ids(NamedTuple):
    """The distinct `texts` of a column of ids, and the index into them of each of its values."""

    texts: pa.Array
    codes: Ints


@dataclass(frozen=True, eq=False, repr=False)
class DistanceTable:
    """Distances from origins to sites. It does not depend on the layout or order of its source.

    Attributes:
        ids: The text of every origin and site, in the order of `id_hashes`.
        id_hashes: The hash of each id, ascending.
        site_ids: The indices of the ids that are sites, ascending.
        distances: Shape (ids, sites), with infinity for a missing pair.
    """

    ids: pa.Array
    id_hashes: Hashes
    site_ids: Ints
    distances: Floats

    def __repr__(self) -> str:
        """Return the shape alone, since Params are printed in logs and reports."""
        return f"{len(self.ids):,} origins x {len(self.site_ids):,} sites"

    @staticmethod
    def from_value(value: Any) -> "DistanceTable":
        """Read a pandas, Arrow or polars table, or raise InputError if it is not a valid one."""
        if isinstance(value, DistanceTable):
            return value
        frame = _convert_to_frame(value)
        if frame.empty:
            raise InputError(f"distanceTable is empty. {_LAYOUT_HELP}")
        if _get_role(frame.columns.name) == "origin":
            return _read_matrix(frame.columns, frame.T)
        is_pair_list = has_pair_names(frame.columns)
        if not is_pair_list and _has_origins_in_index(frame):
            return _read_matrix(frame.index, frame)
        if is_pair_list or has_pair_values(frame):
            return _read_pairs(frame.iloc[:, find_pair_columns(frame.columns)])
        return _read_matrix(frame.iloc[:, 0], frame.iloc[:, 1:])

    def to_pandas(self) -> pd.DataFrame:
        """Return the distances by origin (index) and site (columns), with ids as sorted text."""
        ids = self.ids.to_numpy(zero_copy_only=False)
        origins = pd.Index(ids, name="origin")
        frame = pd.DataFrame(self.distances, origins, ids[self.site_ids], copy=True)
        return frame.sort_index().sort_index(axis=1)

    def format_id(self, index: int) -> str:
        """Return the id at `index` in quotes, for an error message."""
        return repr(self.ids[int(index)].as_py())

    def find_misspelled_id(self, used_ids: Ints) -> tuple[int, int] | None:
        """Return an id that is another spelling of one of `used_ids`, and that one, if any is.

        Spellings differ in case, outer whitespace, Unicode form, leading zeros or a final ".0".
        Two ids that both have a distance to or from a third are different locations.
        """
        if len(used_ids) == len(self.ids):
            return None
        keys = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(self.ids, "NFKC")))
        keys = pc.replace_substring_regex(keys, r"^0*(\d+)(\.0+)?$", r"\1")
        matches = pc.index_in(keys, keys.take(used_ids)).fill_null(-1).to_numpy().copy()
        matches[used_ids] = -1
        for unused_id in np.flatnonzero(matches >= 0):
            pair = (int(unused_id), int(used_ids[matches[unused_id]]))
            if not self._have_common_neighbor(list(pair)):
                return pair
        return None

    def _have_common_neighbor(self, ids: list[int]) -> bool:
        """Return whether both `ids` have a distance to the same other site, or from one origin."""
        is_own_column = np.isin(self.site_ids, ids)
        if np.isfinite(self.distances[ids][:, ~is_own_column]).all(axis=0).any():
            return True
        if is_own_column.sum() < len(ids):
            return False
        other_rows = np.delete(self.distances[:, is_own_column], ids, axis=0)
        return bool(np.isfinite(other_rows).all(axis=1).any())


def _convert_to_frame(value: Any) -> pd.DataFrame:
    """Return `value` as a pandas DataFrame. An index of (origin, site) becomes two columns."""
    if isinstance(value, pd.DataFrame | pd.Series) and value.index.nlevels == 2:
        return value.reset_index()
    if isinstance(value, pd.DataFrame):
        return value
    is_spark_frame = is_spark_dataframe(value) or is_pandas_on_spark(value)
    if hasattr(value, "__arrow_c_stream__") and not is_spark_frame:
        table = value.to_arrow() if hasattr(value, "to_arrow") else pa.table(value)
        return table.to_pandas()
    remedy = "Convert it with toPandas()." if is_spark_frame else _LAYOUT_HELP
    raise InputError(
        "distanceTable must be a pandas, Arrow or polars table, not a "
        f"{type(value).__module__}.{type(value).__name__}. {remedy}"
    )


def _has_origins_in_index(frame: pd.DataFrame) -> bool:
    """Return whether the index of `frame` holds ids. Row numbers do only if the sites are too."""
    if frame.index.name is not None or not pd.api.types.is_integer_dtype(frame.index):
        return True
    if not _INTEGER_PATTERN.fullmatch(format_row_id(frame.columns[0])):
        return False
    if frame.index.equals(pd.RangeIndex(len(frame))):
        _check_row_numbers_are_ids(frame)
    return True


def _check_row_numbers_are_ids(frame: pd.DataFrame) -> None:
    """Raise InputError if the default index of `frame` may not be its origins."""
    sites = pd.to_numeric(frame.columns, errors="coerce")
    is_ambiguous = not sites.isin(frame.index).all()
    if not is_ambiguous and list(sites) == list(range(len(PAIR_COLUMNS))):
        # A list of pairs without a header has the labels of a matrix with three sites.
        values = _read_numbers(frame)
        is_ambiguous = bool((values[:, :2] % 1 == 0).all() and (values.diagonal() > 0).any())
    if is_ambiguous:
        raise InputError(
            f"distanceTable has row numbers as its index, which may not be ids. {_LAYOUT_HELP}"
        )


def _get_role(name: Any) -> str:
    """Return the column `name` in lower case, or the one of `PAIR_COLUMNS` that it stands for."""
    text = str(name).strip().lower()
    return _COLUMN_ALIASES.get(text, text)


def has_pair_names(names: Iterable[Any]) -> bool:
    """Return whether the column `names` include those of both an origin and a site."""
    return {"origin", "site"} <= set(map(_get_role, names))


def has_pair_values(frame: pd.DataFrame) -> bool:
    """Return whether `frame` lists (origin, site, distance), and not an origin and two sites."""
    if frame.shape[1] != len(PAIR_COLUMNS):
        return False
    has_repeated_origins = not frame.iloc[:, 0].is_unique
    return has_repeated_origins or not has_distance_text(frame.iloc[:, 1])


def has_distance_text(values: Iterable[Any]) -> bool:
    """Return whether the text of any of `values` is a distance."""
    return any(re.fullmatch(_DISTANCE_PATTERN, str(value)) for value in values)


def find_pair_columns(names: Iterable[Any]) -> list[int]:
    """Return the index in `names` of each of `PAIR_COLUMNS`: by its name, or else in order."""
    roles = list(map(_get_role, names))
    if len(roles) > len(PAIR_COLUMNS) and "distance" not in roles:
        raise InputError(
            f"distanceTable has {len(roles)} columns, and none is named 'distance'. Rename the "
            "column of distances, or drop the other columns."
        )
    if len(roles) < len(PAIR_COLUMNS):
        raise InputError(f"distanceTable has no column of distances. {_LAYOUT_HELP}")
    named_indices = {role: roles.index(role) for role in PAIR_COLUMNS if role in roles}
    other_indices = (index for index in range(len(roles)) if index not in named_indices.values())
    return [
        named_indices[role] if role in named_indices else next(other_indices)
        for role in PAIR_COLUMNS
    ]


def _read_pairs(frame: pd.DataFrame) -> DistanceTable:
    """Read the columns (origin, site, distance). A pair may repeat with the same distance."""
    origins = _encode_ids(frame.iloc[:, 0], "origin")
    sites = _encode_ids(frame.iloc[:, 1], "site")
    table, rows, columns = _allocate_table(origins, sites)
    values = _read_numbers(frame.iloc[:, [2]])[:, 0]
    is_given = ~np.isnan(values)
    table.distances[rows[is_given], columns[is_given]] = values[is_given]
    stored = table.distances[rows, columns]
    if len(conflicts := np.flatnonzero(is_given & (stored != values))):
        first = conflicts[0]
        pair = _format_pair(table, rows[first], columns[first])
        raise InputError(
            f"distanceTable has conflicting distances {pair}: "
            f"{values[first]:g} and {stored[first]:g}. Keep one row for each pair."
        )
    return _complete_table(table)


def _read_matrix(origin_values: Any, frame: pd.DataFrame) -> DistanceTable:
    """Read `frame`, which has a row for each of `origin_values` and a column for each site."""
    if frame.empty:
        raise InputError(f"distanceTable has no column of distances. {_LAYOUT_HELP}")
    _check_size(*frame.shape)
    origins = _encode_ids(origin_values, "origin")
    sites = _encode_ids(frame.columns, "site")
    table, rows, columns = _allocate_table(origins, sites)
    for role, indices in (("origin", rows), ("site", table.site_ids[columns])):
        if (counts := np.bincount(indices)).max() > 1:
            raise InputError(
                f"distanceTable has the duplicate {role} {table.format_id(int(counts.argmax()))}. "
                f"{_LAYOUT_HELP}"
            )
    table.distances[np.ix_(rows, columns)] = _read_numbers(frame)
    return _complete_table(table)


def _encode_ids(values: Any, role: str) -> _Ids:
    """Dictionary-encode the ids `values`, as the text by which idCol is matched."""
    try:
        codes, distinct = pd.factorize(values)
    except TypeError:
        raise InputError(f"The {role}s of distanceTable must be text or numbers.") from None
    if (codes < 0).any():
        raise InputError(f"distanceTable has a null {role}. Give it an id, or drop it.")
    distinct_values = np.asarray(distinct)
    if pd.api.types.infer_dtype(distinct_values) == "string" or distinct_values.dtype.kind in "iu":
        return _Ids(pa.array(distinct_values).cast(pa.large_string()), codes)
    return _Ids(pa.array(map(format_row_id, distinct), pa.large_string()), codes)


def _allocate_table(origins: _Ids, sites: _Ids) -> tuple[DistanceTable, Ints, Ints]:
    """Return a table of NaN, the row of each value of `origins`, and the column of each site."""
    texts = pa.concat_arrays([origins.texts, sites.texts])
    id_hashes, firsts, indices = np.unique(hash_ids(texts), return_index=True, return_inverse=True)
    site_ids, columns = np.unique(indices[len(origins.texts) :], return_inverse=True)
    _check_size(len(id_hashes), len(site_ids))
    distances = np.full((len(id_hashes), len(site_ids)), np.nan)
    table = DistanceTable(texts.take(firsts), id_hashes, site_ids, distances)
    return table, indices[origins.codes], columns[sites.codes]


def _check_size(id_count: int, site_count: int) -> None:
    """Raise InputError if `id_count` x `site_count` exceeds `MAX_TABLE_ELEMENTS`."""
    if id_count * site_count > MAX_TABLE_ELEMENTS:
        raise InputError(
            f"distanceTable has {id_count:,} origins x {site_count:,} sites, and the limit is "
            f"{MAX_TABLE_ELEMENTS:,} pairs, counting missing ones. Keep only the sites that are "
            "candidates, or aggregate nearby origins and give their total as weightCol."
        )


def _read_numbers(frame: pd.DataFrame) -> Floats:
    """Return the distances in `frame` as floats, with NaN for null."""
    for name, dtype in frame.dtypes.items():
        if dtype.kind in "bcmM":
            raise InputError(
                f"The column {name!r} of distanceTable is of type {dtype}. Convert it to numbers."
            )
    try:
        if all(dtype.kind != "O" for dtype in frame.dtypes):
            return np.asarray(frame.to_numpy(np.float64, na_value=np.nan))
        return np.asarray(frame.astype(object).where(frame.notna(), np.nan), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"distanceTable has a distance that is not a number ({error}). {_LAYOUT_HELP}"
        ) from None


def _complete_table(table: DistanceTable) -> DistanceTable:
    """Check the distances of `table`, and replace NaN: by 0 from a site to itself, or else inf."""
    distances = table.distances
    is_invalid = (distances < 0) | ((distances > MAX_ABS_VALUE) & (distances < np.inf))
    if is_invalid.any():
        row, column = divmod(int(is_invalid.argmax()), distances.shape[1])
        value = distances[row, column]
        reason = "negative" if value < 0 else f"above {MAX_ABS_VALUE:g}"
        raise InputError(
            f"distanceTable has a distance that is {reason}: {value:g} "
            f"{_format_pair(table, row, column)}. Use null for a pair that has no route."
        )
    columns = np.flatnonzero(np.isnan(distances[table.site_ids, np.arange(len(table.site_ids))]))
    distances[table.site_ids[columns], columns] = 0
    distances[np.isnan(distances)] = np.inf
    return table


def _format_pair(table: DistanceTable, row: int, column: int) -> str:
    return f"from {table.format_id(row)} to {table.format_id(table.site_ids[column])}"
