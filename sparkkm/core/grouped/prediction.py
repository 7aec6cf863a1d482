"""Assigns each row to a cluster of its own group's model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkkm.core.arrow_compat import concatenate_batches
from sparkkm.core.config import FitConfig
from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.data.prediction import COLUMN_LIST_FIELDS, Predictor
from sparkkm.core.distances.registry import register_measure
from sparkkm.core.engine.batching import group_batches
from sparkkm.core.grouped.keys import (
    UNKNOWN_GROUP,
    describe_key,
    list_key_aliases,
    parse_number_text,
)
from sparkkm.core.grouped.stack import ModelStack
from sparkkm.core.grouped.stacking import stack_models
from sparkkm.core.grouped.state import GroupedState
from sparkkm.core.kernels.arrays import Ints, group_by_label
from sparkkm.core.kernels.threads import use_driver_threads
from sparkkm.core.model import FittedModel
from sparkkm.errors import InputError

# The additional output field with the index of each row's group, which is null for an unknown key.
GROUP_FIELD = "group"
# Without a stack, this many bytes of rows are scored together, so that a call has more of them.
_BUFFER_BYTES = 2**25
# For the decoded predictors that one process keeps.
_MAX_CACHE_BYTES = 2**27
_PREDICTOR_OVERHEAD_BYTES = 12_000
# A predictor holds its centers in several layouts.
_PREDICTOR_EXPANSION = 4
_INVALID_REMEDY = " Remove its rows, or set handleInvalid (--invalid) to 'skip' or 'keep'."


@dataclass(frozen=True, eq=False)
class GroupedPredictor:
    """Scores batches that also hold the key, as `Predictor` does. It is sent to the executors.

    Attributes:
        state: The models.
        config: The current Params.
        template: The predictor of one of the groups, which reads the same columns as all others.
        has_weight_and_demand: Whether the batches hold both, for a model with constraints.
        raise_on_failed: Whether a row of a group that was not fitted raises InputError.
        stack: The models of the fitted groups, unless each group's rows are scored separately.
    """

    state: GroupedState
    config: FitConfig
    template: Predictor
    has_weight_and_demand: bool
    raise_on_failed: bool
    stack: ModelStack | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached predictors, and with the models in only one form."""
        options = (self.has_weight_and_demand, self.raise_on_failed, self.stack)
        return GroupedPredictor, (self._required_state, self.config, self.template, *options)

    @property
    def byte_count(self) -> int:
        """The approximate size of the models on an executor."""
        return int(self._required_state.table.nbytes) + (self.stack.byte_count if self.stack else 0)

    @property
    def attribute_reader(self) -> AttributeReader | None:
        """For a model with constraints, reads each row's id, weight and demand."""
        return self.template.attribute_reader

    @property
    def min_batch_bytes(self) -> int:
        """The size up to which a caller should concatenate batches for `predict`."""
        return 0 if self.stack else _BUFFER_BYTES

    def predict(self, batch: pa.RecordBatch, fields: Sequence[str]) -> list[pa.Array]:
        """Return an array for each of `fields`: those of `Predictor.predict`, or `GROUP_FIELD`."""
        key_arrays = [batch[alias] for alias in list_key_aliases(len(self.state.group_columns))]
        groups = self.state.find_groups(key_arrays)
        has_model = (groups != UNKNOWN_GROUP) & self.state.is_fitted[groups]
        self._check_keys(key_arrays, groups, has_model)
        model_fields = [field for field in fields if field != GROUP_FIELD]
        rows = np.flatnonzero(has_model)
        if self.stack and len(rows):
            models = self._stack_indices[groups[rows]]
            selected = batch if len(rows) == len(batch) else batch.take(rows)
            parts = [(rows, self.stack.predict(self.template, selected, models, model_fields))]
        else:
            parts = self._predict_groups(batch, groups, rows, model_fields)
        outputs = self._merge_parts(batch, parts, model_fields)
        outputs[GROUP_FIELD] = pa.array(groups, pa.int32(), mask=groups == UNKNOWN_GROUP)
        return [outputs[field] for field in fields]

    def predict_in_threads(self, batch: pa.RecordBatch, fields: Sequence[str]) -> list[pa.Array]:
        """Run `predict` on all of the machine's cores. For use outside Spark tasks."""
        with use_driver_threads():
            return self.predict(batch, fields)

    def predict_batches(
        self, batches: Iterable[pa.RecordBatch], fields: Sequence[str]
    ) -> Iterator[list[pa.Array]]:
        """Yield what `predict` returns for each of `batches`."""
        for buffered in group_batches(batches, self.min_batch_bytes):
            outputs = self.predict(concatenate_batches(buffered), fields)
            start = 0
            for batch in buffered:
                yield [values.slice(start, len(batch)) for values in outputs]
                start += len(batch)

    def select_groups(self, groups: Ints) -> "GroupedPredictor":
        """Return the predictor to which all but the groups with these indices are unknown."""
        state = self.state.select_groups(groups)
        stack = self.stack and stack_models(state, self.config, self.template)
        return replace(self, state=state, stack=stack)

    @cached_property
    def _required_state(self) -> GroupedState:
        return self.state.drop_models() if self.stack else self.state

    @cached_property
    def _stack_indices(self) -> Ints:
        """The position in `stack` of each fitted group."""
        return np.cumsum(self.state.is_fitted) - 1

    def _check_keys(self, key_arrays: Sequence[pa.Array], groups: Ints, has_model: Any) -> None:
        """Raise InputError for a row without a model, if invalid rows are errors."""
        if not self.template.raise_on_invalid:
            return
        is_invalid = ~has_model if self.raise_on_failed else groups == UNKNOWN_GROUP
        if is_invalid.any():
            row = int(is_invalid.argmax())
            key = [values[row].as_py() for values in key_arrays]
            raise create_missing_group_error(self.state, int(groups[row]), key)

    def _predict_groups(
        self, batch: pa.RecordBatch, groups: Ints, rows: Ints, fields: Sequence[str]
    ) -> list[tuple[Ints, list[pa.Array]]]:
        """Return disjoint subsets of the indices `rows` that cover them, each with its outputs."""
        parts = []
        rows = rows[np.argsort(groups[rows], kind="stable")]
        sorted_batch = batch.take(rows)
        for group, positions in group_by_label(groups[rows]):
            group_batch = sorted_batch.slice(positions[0], len(positions))
            try:
                outputs = self._get_predictor(group).predict(group_batch, fields)
            except InputError as error:
                raise InputError(f"In the group {self.state.format_key(group)}: {error}") from None
            parts.append((rows[positions], outputs))
        return parts

    def _merge_parts(
        self,
        batch: pa.RecordBatch,
        parts: Sequence[tuple[Ints, list[pa.Array]]],
        fields: Sequence[str],
    ) -> dict[str, pa.Array]:
        """Return the outputs in `parts` by field, in the order of the rows of `batch`."""
        if not parts:  # which still gives the types
            parts = [(np.empty(0, np.int64), self.template.predict(batch.slice(0, 0), fields))]
        scored_rows = np.concatenate([rows for rows, _ in parts])
        positions = np.full(len(batch), len(scored_rows))
        positions[scored_rows] = np.arange(len(scored_rows))
        outputs = {}
        for index, field in enumerate(fields):
            arrays = [part_outputs[index] for _, part_outputs in parts]
            default = pa.array([[] if field in COLUMN_LIST_FIELDS else None], arrays[0].type)
            outputs[field] = pa.concat_arrays([*arrays, default]).take(positions)
        return outputs

    def _get_predictor(self, group: int) -> Predictor:
        """Return the predictor of the fitted group `group`.

        A full cache admits no more, since eviction would make every lookup of a cycle miss.
        """
        if group in self._predictors:
            return self._predictors[group]
        state = self.state.get_state(group)
        assert state is not None
        predictor = FittedModel(state, self.config).create_predictor(self.has_weight_and_demand)
        if len(self._predictors) < self._max_cached_count:
            self._predictors[group] = predictor
        return predictor

    @cached_property
    def _predictors(self) -> dict[int, Predictor]:
        register_measure(self.template.pipeline.measure)
        return {}

    @cached_property
    def _max_cached_count(self) -> float:
        stored_bytes = self.state.table.nbytes / len(self.state.table)
        predictor_bytes = _PREDICTOR_OVERHEAD_BYTES + _PREDICTOR_EXPANSION * stored_bytes
        return float(_MAX_CACHE_BYTES / predictor_bytes)


def create_missing_group_error(
    state: GroupedState, group: int, key: Sequence[Any], remedy: str = _INVALID_REMEDY
) -> InputError:
    """Return the error that `key`, whose index in `state` is `group`, has no model."""
    subject = f"The group {describe_key(state.group_columns, key)}"
    if group == UNKNOWN_GROUP:
        hint = _describe_type_mismatch(state, key)
        return InputError(f"{subject} has no model, since the fit had no rows of it.{hint}{remedy}")
    error = state.table["error"][group].as_py()
    return InputError(f"{subject} has no model, since its fit failed ({error}).{remedy}")


def _describe_type_mismatch(state: GroupedState, key: Sequence[Any]) -> str:
    """Return a sentence on the first value of `key` that is text unlike the model's, or else ""."""
    group = state.key_index.find_key(map(parse_number_text, key))
    if group != UNKNOWN_GROUP:
        return f" It had {state.format_key(group)}, but text keys must be spelled the same."
    for field, value in zip(state.keys.schema, key, strict=True):
        if isinstance(value, str) and not pa.types.is_string(field.type):
            return (
                f" '{field.name}' is text, but was {field.type} in the fit, so it must be spelled "
                f"as in {state.format_key(0)}."
            )
    return ""
