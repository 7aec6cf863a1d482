"""Which columns a fitted model reads from a table, and how it encodes them.

A model's Params can change after the fit, and a table need not have all columns of the training
data. `ModelInput` reconciles the fitted state with both.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

from sparkkm.core.config import FitConfig
from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.data.dataset import EncodedDataset, ReadOptions, open_dataset
from sparkkm.core.data.table import Projection, TableAdapter
from sparkkm.core.feature_learning.validation import check_coordinate_order
from sparkkm.core.model_state import ModelState
from sparkkm.core.preprocessing.columns import Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.errors import InputError


@dataclass(frozen=True, eq=False)
class ModelInput:
    """The input requirements of the model `state` under the current Params `config`."""

    state: ModelState
    config: FitConfig

    @cached_property
    def pipeline(self) -> FeaturePipeline:
        """The fitted pipeline, with the current feature column names and handleInvalid."""
        pipeline = self.state.prediction_pipeline
        if self.state.locations:
            [id_column] = pipeline.schema.columns
            name = self.config.input.id_col or id_column.name
            return pipeline.replace_columns((replace(id_column, name=name),))
        features = self.config.features
        names = list(features.features_cols or [features.features_col])
        fitted_columns = pipeline.schema.columns
        if len(names) != len(fitted_columns):
            raise InputError(
                f"The model was fitted on {len(fitted_columns)} columns, but featuresCols names "
                f"{len(names)}."
            )
        if names != [column.name for column in fitted_columns]:
            check_coordinate_order(names, pipeline.measure)
            # The new names are no indices into the matrix of the fit.
            fitted_columns = tuple(replace(column, matrix_width=None) for column in fitted_columns)
        handle_invalid = self.config.input.handle_invalid
        impute = handle_invalid == "impute"
        if impute and pipeline.imputer.values is None:
            raise InputError(
                "handleInvalid is 'impute', but the model has no values to impute. Fit it with "
                "handleInvalid='impute'."
            )
        columns = tuple(
            replace(column, name=name) for column, name in zip(fitted_columns, names, strict=True)
        )
        rejects_unseen = handle_invalid in ("error", "skip")
        return pipeline.replace_columns(columns).replace_invalid_handling(impute, rejects_unseen)

    @property
    def weight_and_demand_columns(self) -> dict[str, str]:
        """Map "weight" to weightCol and "demand" to demandCol, omitting any that is unset."""
        columns = self.config.input.numeric_columns
        return {role: columns[role] for role in ("weight", "demand") if role in columns}

    @property
    def constraint_columns(self) -> dict[str, str]:
        """Map "id", "weight" and "demand" to their columns, where they can affect a row's cluster.

        The weight scales a row's cost, and the demand counts against its cluster's capacity. The
        dict is empty for a model without size or capacity constraints.
        """
        if self.state.constraints is None:
            return {}
        reader = self.state.constraints.reader
        id_column = self.config.input.id_col
        columns = {"id": id_column} if reader.uses_id and id_column else {}
        return columns | (self.weight_and_demand_columns if reader.uses_weight_and_demand else {})

    def find_id_column(self, table: TableAdapter) -> str | None:
        """Return idCol if it is set and `table` has it, or else None."""
        id_column = self.config.input.id_col
        return id_column if id_column and table.has_column(id_column) else None

    def has_weight_and_demand(self, table: TableAdapter) -> bool:
        """Return whether the model is constrained and `table` has its weight and demand columns."""
        if self.state.constraints is None or not self.weight_and_demand_columns:
            return False
        return self._find_weight_and_demand_columns(table) == self.weight_and_demand_columns

    def get_attribute_reader(self, has_weight_and_demand: bool) -> AttributeReader | None:
        """Return the reader of the rows' constraint attributes, or None if none can be read.

        Without `has_weight_and_demand`, the rows get average values of both.
        """
        if self.state.constraints is None:
            return None
        reader = self.state.constraints.reader
        return None if reader.uses_weight_and_demand and not has_weight_and_demand else reader

    def create_projection(self, table: TableAdapter) -> Projection:
        """Return the columns of `table` that prediction reads, after validating their types."""
        constraints = self.state.constraints
        # Without constraints, the id serves only to identify a row in an error message.
        needs_id = self.config.input.handle_invalid == "error"
        needs_id |= constraints is not None and constraints.reader.uses_id
        id_column = self.find_id_column(table) if needs_id else None
        reader = self.get_attribute_reader(self.has_weight_and_demand(table))
        weight_and_demand_columns = (
            self.weight_and_demand_columns if reader and reader.uses_weight_and_demand else {}
        )
        self._check_constraint_columns(table)
        projection = Projection(self.pipeline.schema.columns, weight_and_demand_columns, id_column)
        table.check_projection(projection)
        return projection

    def open_dataset(
        self, table: TableAdapter, extra_columns: tuple[Column, ...] = ()
    ) -> AbstractContextManager[EncodedDataset]:
        """Open the weighted rows of `table` for passes. `extra_columns` are read for profiling."""
        weight_column = self.config.input.weight_col
        if weight_column and not table.has_column(weight_column):
            raise InputError(
                f"The input has no column '{weight_column}', which is the model's weightCol. Add "
                "it. To give every row a weight of 1, use model.copy().setWeightCol(None)."
            )
        self._check_constraint_columns(table)
        options = ReadOptions(
            handle_invalid=self.config.input.handle_invalid,
            numeric_columns=self._find_weight_and_demand_columns(table),
            attribute_reader=self.get_attribute_reader(self.has_weight_and_demand(table)),
            extra_columns=extra_columns,
            tuning=self.config.tuning,
        )
        return open_dataset(table, self.pipeline, options, self.find_id_column(table))

    def _find_weight_and_demand_columns(self, table: TableAdapter) -> dict[str, str]:
        """Return the entries of `weight_and_demand_columns` that `table` has."""
        return {
            role: name
            for role, name in self.weight_and_demand_columns.items()
            if table.has_column(name)
        }

    def _check_constraint_columns(self, table: TableAdapter) -> None:
        """Raise InputError if `table` lacks a column needed to reproduce the fitted assignment."""
        constraints = self.state.constraints
        if not (constraints and constraints.requires_attributes and self.config.input.id_col):
            return
        for role, name in self.constraint_columns.items():
            if not table.has_column(name):
                raise InputError(
                    f"The input has no {role} column '{name}', without which the training rows "
                    "can violate the constraints. Add it. To assign new rows by the prices "
                    "alone, call model.setIdCol(None) (--prices-only)."
                )
