"""The interface through which the core reads a table and adds columns to it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from sparkkm.core.data.prediction import Predictor
from sparkkm.core.engine.source import BatchSource
from sparkkm.core.preprocessing.columns import CATEGORY, KIND_DESCRIPTIONS, NUMBER, TIME, Column
from sparkkm.errors import InputError
from sparkkm.params import check_distinct_columns, format_suggestion

_MAX_LISTED_COLUMNS = 50
# The column in which pandas stores an unnamed index, in Arrow and in Parquet.
_INDEX_COLUMN_PATTERN = re.compile(r"__index_level_\d+__")


class FieldInfo(NamedTuple):
    """The type of one column of a table.

    Attributes:
        kind: The `Column.kind` of the type, or None if the column cannot be a feature.
        type_name: The library's name for the type, for error messages.
        is_timezone_naive: Whether it holds times without a zone.
        is_all_null: Whether it has no values, and therefore matches any kind.
        time_zone: For times with a zone: the session's zone on Spark, the column's in pandas.
        levels: For an ordered pandas Categorical: its categories as text, in ascending order.
        matrix_width: For a column of a matrix that is named by its index: the number of columns.
    """

    kind: str | None
    type_name: str
    is_timezone_naive: bool = False
    is_all_null: bool = False
    time_zone: str | None = None
    levels: tuple[str, ...] = ()
    matrix_width: int | None = None


def format_extra_alias(index: int) -> str:
    """Return the name that the extra column `index` of a `Projection` has in a batch."""
    return f"extra{index}"


class Projection(NamedTuple):
    """The columns of a table that are read into Arrow record batches, under fixed aliases.

    Attributes:
        columns: The features, which come first. A vector column becomes `values`, with `indices`
            and `size` if rows may be sparse. Scalar columns become `feature0`, `feature1`, ...
        role_columns: The table's column for any of the aliases `weight`, `demand`, `capacity`
            and `candidate`.
        id_column: The table's column for the alias `id`.
        extra_columns: Scalar columns that are only described, as `extra0`, `extra1`, ...
    """

    columns: tuple[Column, ...]
    role_columns: Mapping[str, str] = {}
    id_column: str | None = None
    extra_columns: tuple[Column, ...] = ()

    def get_columns_by_alias(self) -> dict[str, Column]:
        """Return `columns` and `extra_columns` by their aliases, such as `feature0`."""
        features = {f"feature{index}": column for index, column in enumerate(self.columns)}
        extras = {
            format_extra_alias(index): column for index, column in enumerate(self.extra_columns)
        }
        return features | extras


class TableAdapter(ABC):
    """A table whose columns the core reads, and to which it appends predictions.

    Attributes:
        column_names: The names of the top-level columns.
    """

    column_names: list[str]

    @abstractmethod
    def get_field(self, name: str) -> FieldInfo:
        """Return the type of the column or struct field `name`. Raises InputError if absent."""

    @abstractmethod
    def open_source(
        self, projection: Projection, storage_level: str
    ) -> AbstractContextManager[BatchSource]:
        """Return a context in which `projection` is cached, on Spark at `storage_level`."""

    @abstractmethod
    def append_predictions(
        self,
        projection: Projection,
        predictor: Predictor,
        output_columns: dict[str, str],
        drop_invalid: bool,
        metadata: dict[str, Any],
    ) -> Any:
        """Return the table with the outputs of `predictor` as additional columns.

        Args:
            projection: The columns that `predictor` reads.
            predictor: Computes the outputs.
            output_columns: The column name for each field of `Predictor.predict`, "cluster" first.
            drop_invalid: Whether invalid rows are removed. Otherwise their outputs are null.
            metadata: Attached to the cluster column, for `get_column_metadata`.
        """

    def list_data_columns(self) -> list[str]:
        """Return the columns among which featuresCols="*" selects. A pandas index is not one."""
        return [name for name in self.column_names if not _INDEX_COLUMN_PATTERN.fullmatch(name)]

    def has_column(self, name: str) -> bool:
        """Return whether `name` identifies one column or struct field, ignoring letter case."""
        try:
            if resolve_column_name(self.column_names, name) is None:
                self.get_field(name)
        except InputError:
            return False
        return True

    def check_projection(self, projection: Projection) -> None:
        """Raise InputError if a column of `projection` is absent or has an incompatible type."""
        for column in projection.columns:
            field = self.get_field(column.name)
            kinds = (CATEGORY, NUMBER, TIME) if column.is_forced_category else (column.kind,)
            if field.kind not in kinds and not field.is_all_null:
                raise InputError(
                    f"The column '{column.name}' is of type {field.type_name}, but the model was "
                    f"fitted on {KIND_DESCRIPTIONS[column.kind]} there. Cast it to match."
                )
        for role, name in projection.role_columns.items():
            field = self.get_field(name)
            if field.kind != NUMBER:
                expected = "a boolean" if role == "candidate" else "a number"
                raise InputError(
                    f"The {role} column '{name}' is of type {field.type_name}. "
                    f"Cast it to {expected}."
                )
        if projection.id_column:
            self.get_field(projection.id_column)

    def check_output_columns(self, columns_by_param: Mapping[str, str | None]) -> None:
        """Raise InputError if an output column's name is used twice, or is already in the table."""
        check_distinct_columns(columns_by_param)
        existing_names = {name.lower() for name in self.column_names}
        messages = [
            f"The input already has a column '{name}'. Drop it, or set {param} "
            f"(--{re.sub('(?=[A-Z])', '-', param).lower()}) to another name."
            for param, name in columns_by_param.items()
            if name and name.lower() in existing_names
        ]
        if messages:
            raise InputError(" ".join(messages))


class DataFrameAdapter(TableAdapter):
    """Wraps the user's table. adapters.py selects an implementation, and spark/ has Spark's."""

    @abstractmethod
    def select_nearest_rows(
        self, cluster_column: str, distance_column: str, count: int, id_column: str | None
    ) -> Any:
        """Return each cluster's `count` nearest rows, ordered by cluster, distance and id."""

    @abstractmethod
    def get_column_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the metadata that `append_predictions` attached to the column `name`, if any."""


def is_spark_dataframe(dataset: Any) -> bool:
    """Return whether `dataset` is a classic or a Connect DataFrame, which share no class in 3.5."""
    return hasattr(type(dataset), "sparkSession")


def is_pandas_on_spark(dataset: Any) -> bool:
    """Return whether `dataset` is of pyspark.pandas, which is slow to import."""
    return hasattr(type(dataset), "to_spark")


def resolve_column_name(columns: Sequence[str], name: str) -> str | None:
    """Return the entry of `columns` that matches `name` exactly, or else ignoring case, or None.

    Raises InputError if several entries match.
    """
    matches = [name] * columns.count(name)
    if not matches:
        matches = [column for column in columns if column.lower() == name.lower()]
    if len(matches) > 1:
        raise InputError(f"The input has more than one column named '{name}'. Rename or drop one.")
    return matches[0] if matches else None


def create_missing_column_error(columns: Sequence[str], name: str) -> InputError:
    """Return the error that `name` is not among `columns`, with a suggestion and a listing."""
    listing = ", ".join(columns[:_MAX_LISTED_COLUMNS])
    if len(columns) > _MAX_LISTED_COLUMNS:
        listing += ", ..."
    suggestion = format_suggestion(name, columns)
    return InputError(f"The input has no column '{name}'.{suggestion} Its columns are: {listing}.")
