"""The fitted models of all groups: prediction and access by key, without Spark."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from sparkkm.core.config import FitConfig
from sparkkm.core.data.adapters import find_named_table
from sparkkm.core.data.named_rows import convert_row_to_dict, get_value_by_name
from sparkkm.core.data.prediction import INVALID_CLUSTER_ID, Predictor
from sparkkm.core.data.table import Projection, TableAdapter
from sparkkm.core.data.values import to_row_collection
from sparkkm.core.grouped.keys import add_key_columns, check_time_zones, resolve_time_zone
from sparkkm.core.grouped.prediction import GroupedPredictor, create_missing_group_error
from sparkkm.core.grouped.stack import ModelStack
from sparkkm.core.grouped.stacking import is_stacking_faster, stack_models
from sparkkm.core.grouped.state import SUMMARY_COLUMNS, GroupedState
from sparkkm.core.model import FittedModel
from sparkkm.errors import InputError

# Decoding a model takes as long as predicting dozens of single rows.
_MAX_CACHED_MODELS = 4096


@dataclass(frozen=True, eq=False)
class GroupedModel:
    """An immutable model for each group.

    Attributes:
        state: What the fit learned, which is also what is saved.
        config: The current Params, which all groups share.
    """

    state: GroupedState
    config: FitConfig

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached models."""
        return GroupedModel, (self.state, self.config)

    @cached_property
    def template(self) -> FittedModel:
        """The model of one group, which reads every column that any other does."""
        groups = np.flatnonzero(self.state.is_fitted).tolist()
        for group in groups if self.config.has_constraints else ():
            model = cast(FittedModel, self.get_model(group))
            if model.state.constraints and model.state.constraints.requires_attributes:
                return model
        return cast(FittedModel, self.get_model(groups[0]))

    @property
    def output_columns(self) -> dict[str, str]:
        """The name of each column that `transform` adds, by field: "cluster", "distance" etc."""
        return self.template.output_columns

    def get_model(self, group: int) -> FittedModel | None:
        """Return the model of the group with the index `group`, or None if it has none."""
        return self._load_model(group)

    def find_group(self, key: Sequence[Any]) -> int:
        """Return the index of the group whose key has the Python values `key`, or -1."""
        return self.state.key_index.find_key(map(resolve_time_zone, key, self._key_fields))

    def add_run_id(self, run_id: str | None) -> "GroupedModel":
        """Return a copy that records `run_id` as one of the runs whose rows it includes."""
        if run_id is None or run_id in self.state.run_ids:
            return self
        return replace(self, state=replace(self.state, run_ids=(*self.state.run_ids, run_id)))

    def reserve_cluster_ids(self, min_next_id: int) -> "GroupedModel":
        """Return a copy whose refit gives no new cluster an id below `min_next_id`."""
        return replace(self, state=self.state.reserve_cluster_ids(min_next_id))

    def create_summary(self) -> pd.DataFrame:
        """Return a row for each group, with its key and `SUMMARY_COLUMNS`."""
        # Integers with nulls would otherwise be rounded to floats.
        keys = self.state.keys.to_pandas(integer_object_nulls=True)
        keys = keys.rename(columns={name: f"{name}_key" for name in SUMMARY_COLUMNS})
        summary = self.state.summary.select(SUMMARY_COLUMNS).to_pandas()
        return pd.concat([keys, summary.astype({"k": "Int64"})], axis=1)

    def transform(
        self,
        table: TableAdapter,
        keep_skipped: bool = False,
        extra_columns: Mapping[str, str] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return what `FittedModel.transform` does, with each row scored by its group's model.

        With `keep_skipped`, the rows of a group that was not fitted never raise InputError.
        """
        predictor = self._create_predictor(table, raise_on_failed=not keep_skipped)
        table.check_output_columns(self.config.output.columns_by_param)
        columns = {**self.output_columns, **(extra_columns or {})}
        drop_invalid = self.config.input.handle_invalid == "skip" and not keep_skipped
        return table.append_predictions(
            self._create_projection(table),
            cast(Predictor, predictor),
            columns,
            drop_invalid,
            dict(metadata or {}),
        )

    def predict(self, value: Any) -> Any:
        """Return the cluster id of one named row, or an array of ids for a list of them or a table.

        Unless handleInvalid is "error", an invalid row gives None, or -1 in an array.
        """
        rows = to_row_collection(value)
        if rows is None:
            model = self.get_model(self._find_row_group(value))
            return model and model.predict(value)
        if isinstance(rows, list):
            return self._predict_list(rows)
        table = find_named_table(rows)
        if table is None:
            raise self._create_unnamed_error()
        batch = table.read_batch(self._create_projection(table))
        predictor = self._create_predictor(table, raise_on_failed=True)
        [cluster_ids] = predictor.predict_in_threads(batch, ["cluster"])
        return np.array(cluster_ids.fill_null(INVALID_CLUSTER_ID))

    @cached_property
    def _load_model(self) -> Callable[[int], FittedModel | None]:
        """The cached function that decodes a group's model. It holds no reference to `self`."""
        state = self.state
        config = self.config

        @lru_cache(_MAX_CACHED_MODELS)
        def load_model(group: int) -> FittedModel | None:
            group_state = state.get_state(group)
            if group_state is None:
                return None
            return FittedModel(group_state, config, alignment=state.alignments.get(group))

        return load_model

    @cached_property
    def _stack(self) -> ModelStack | None:
        """The models in shared arrays, or None if that is impossible or slower."""
        arguments = (self.state, self.config, self.template.create_predictor())
        return stack_models(*arguments) if is_stacking_faster(*arguments) else None

    @cached_property
    def _key_fields(self) -> list[pa.Field]:
        return list(self.state.keys.schema)

    def _create_projection(self, table: TableAdapter) -> Projection:
        """Return the columns of `table` that prediction reads, after validating their types."""
        projection = self.template.input.create_projection(table)
        check_time_zones(table, self.state.keys.schema)
        return add_key_columns(projection, table, self.state.group_columns)

    def _create_predictor(self, table: TableAdapter, raise_on_failed: bool) -> GroupedPredictor:
        """Return the predictor for the batches of `table`."""
        has_weight_and_demand = self.template.input.has_weight_and_demand(table)
        template = self.template.create_predictor(has_weight_and_demand)
        return GroupedPredictor(
            self.state, self.config, template, has_weight_and_demand, raise_on_failed, self._stack
        )

    def _find_row_group(self, row: Any) -> int:
        """Return the group index of `row`. If it has no model, that may raise InputError."""
        values = convert_row_to_dict(row)
        if values is None:
            raise self._create_unnamed_error()
        key = [get_value_by_name(values, name) for name in self.state.group_columns]
        group = self.find_group(key)
        has_model = group >= 0 and self.state.is_fitted[group]
        if not has_model and self.config.input.handle_invalid == "error":
            raise create_missing_group_error(self.state, group, key)
        return group

    def _predict_list(self, rows: list[Any]) -> Any:
        """Return the int32 cluster id of each of the named `rows`."""
        indices_by_group = defaultdict(list)
        for index, row in enumerate(rows):
            indices_by_group[self._find_row_group(row)].append(index)
        cluster_ids = np.full(len(rows), INVALID_CLUSTER_ID, np.int32)
        for group, indices in indices_by_group.items():
            if model := self.get_model(group):
                cluster_ids[indices] = model.predict([rows[index] for index in indices])
        return cluster_ids

    def _create_unnamed_error(self) -> InputError:
        return InputError(
            f"predict reads groupCols={self.state.group_columns} by name, so pass dicts, Rows or "
            "a table. For a vector or a matrix, use getModel(key).predict."
        )
