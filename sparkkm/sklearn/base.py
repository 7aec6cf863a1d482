"""The scikit-learn interface that the three estimators share."""

import numbers
import re
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, TypeVar

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from sparkkm.core.config import create_fit_config
from sparkkm.core.data.in_memory import InMemoryTable
from sparkkm.core.data.values import convert_to_dense_matrix
from sparkkm.core.kernels.arrays import Floats, rank_lexicographically
from sparkkm.core.model import FittedModel
from sparkkm.core.model_state import ModelState
from sparkkm.core.training import train_model
from sparkkm.errors import InputError
from sparkkm.params import PARAM_DEFINITIONS
from sparkkm.sklearn.inputs import (
    ROW_INDEX_COLUMN,
    WEIGHT_COLUMN,
    InputRows,
    read_rows,
    resolve_features,
)

Self = TypeVar("Self", bound="ClusteringEstimator")

_PARAMS_BY_SKLEARN_NAME = {"n_clusters": "k", "random_state": "seed"}


@cache
def _convert_to_param_name(name: str) -> str:
    """Return the Param for the constructor's parameter `name`: maxIter for max_iter."""
    camel_case = re.sub("_(.)", lambda match: match[1].upper(), name)
    return _PARAMS_BY_SKLEARN_NAME.get(name, camel_case)


@cache
def _list_parameter_names(estimator_class: Any) -> list[str]:
    """Return the parameters of the constructor. Inspecting it each time would slow a small fit."""
    return list(estimator_class._get_param_names())


class ClusteringEstimator(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    ClusterMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """An estimator whose subclass supplies the algorithm and the constructor.

    Attributes:
        labels_: The cluster of each training row, or -1 for an invalid row.
        cluster_centers_: In the input's units, with one coordinate for each category.
        inertia_: The weighted cost of the training rows.
        n_iter_: The number of iterations over all rows, after the search. It is at least 1 unless
            max_iter is 0.
    """

    _algorithm: ClassVar[str]
    random_state: Any
    distance_measure: str
    handle_invalid: str
    _model: FittedModel

    def fit(self: Self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of `X`: a dense or sparse matrix, or a DataFrame. `y` is ignored."""
        if self.__sklearn_is_fitted__():
            del self._model  # a fit that fails must not leave half of the earlier one
        params = self._create_params()
        rows = read_rows(self, X, params, is_fit=True)
        params = resolve_features(rows.table, params)
        is_weighted = sample_weight is not None
        if is_weighted:
            rows.attach_weights(sample_weight)
        weight_column = WEIGHT_COLUMN if is_weighted else None
        # No column is appended, so the input may have one called "prediction".
        fit_params = params | {"weightCol": weight_column, "predictionCol": ""}
        config = create_fit_config(self._algorithm, fit_params)
        if rows.row_count < config.k:
            raise InputError(f"n_samples={rows.row_count} must be at least n_clusters={config.k}.")
        state, training = train_model(rows.table, config)
        if is_weighted and config.kmeans.initial_centers is None:
            state = _number_clusters_by_weight(state)
        model = FittedModel(state, config)
        self.labels_ = _predict_labels(model, rows)
        self.cluster_centers_ = state.original_centers
        self.inertia_ = state.stats.total_cost
        self.n_iter_ = max(training.iteration_count, min(config.max_iter, 1))
        self._n_features_out = len(state.cluster_ids)
        self._store_medoids(model, rows.table)
        self._params = params
        self._model = _remove_weight_column(model) if is_weighted else model
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and return the distance from each row of `X` to each center."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: Any) -> Any:
        """Return the cluster of each row. An invalid row gives -1 unless it is an error."""
        rows = self._read_fitted_rows(X)
        return _predict_labels(self._model, rows)

    def transform(self, X: Any) -> Floats:
        """Return the distance from each row to each center, on the scale of the fit.

        An invalid row gives NaN unless it is an error.
        """
        table = self._read_fitted_rows(X).table
        batch = table.read_batch(self._model.input.create_projection(table))
        return self._model.compute_center_distances(batch)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated cost of the rows of `X`, so that a larger score is better."""
        rows = self._read_fitted_rows(X)
        model = self._model
        if sample_weight is not None:
            rows.attach_weights(sample_weight)
            model = _replace_input_columns(model, weight_col=WEIGHT_COLUMN)
        return -model.compute_cost(rows.table)

    def export_fit(self) -> tuple[str, dict[str, Any], ModelState]:
        """Return the algorithm, the Params and the result of the fit, for `import_model`."""
        check_is_fitted(self)
        params = dict(self._params)
        state = self._model.state
        if params.get("idCol") == ROW_INDEX_COLUMN:
            if state.constraints and state.constraints.requires_attributes:
                raise InputError(
                    "To meet its constraints, this model tells rows apart by their index, which a "
                    "table does not have. Fit it with id_col."
                )
            del params["idCol"]
        return self._algorithm, params, state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        """Declare the inputs that are accepted, for scikit-learn 1.6 and later."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._accepts_missing_values()
        return tags

    def _more_tags(self) -> dict[str, Any]:
        """Declare the inputs that are accepted, for scikit-learn before 1.6."""
        return {"allow_nan": self._accepts_missing_values(), "preserves_dtype": [np.float64]}

    def _accepts_missing_values(self) -> bool:
        return self.handle_invalid != "error" or self.distance_measure == "gower"

    def _store_medoids(self, model: FittedModel, table: InMemoryTable) -> None:
        """Set the fitted attributes that only k-medoids has."""

    def _create_params(self) -> dict[str, Any]:
        """Return the validated values of the parameters that are not None, by Param name."""
        definitions = PARAM_DEFINITIONS[self._algorithm]
        estimator_class: Any = type(self)
        params = {}
        for name in _list_parameter_names(estimator_class):
            param_name = _convert_to_param_name(name)
            value = self._draw_seed() if name == "random_state" else getattr(self, name)
            if value is not None and param_name in definitions:
                params[param_name] = definitions[param_name].validate_value(value, name)
        return params

    def _draw_seed(self) -> Any:
        """Return `random_state` if it is an integer, or else a seed from that generator."""
        if isinstance(self.random_state, numbers.Integral):
            return self.random_state
        return check_random_state(self.random_state).randint(2**31 - 1)

    def _read_fitted_rows(self, X: Any) -> InputRows:
        check_is_fitted(self)
        return read_rows(self, X, self._params, is_fit=False)


def _predict_labels(model: FittedModel, rows: InputRows) -> Any:
    """Return the cluster of each of `rows`, which may have the attributes of constraints."""
    table = rows.table
    predictor = model.create_predictor(model.input.has_weight_and_demand(table))
    # Without ids or constraints, a dense matrix needs no conversion to Arrow.
    if rows.matrix is not None and not (model.state.constraints or model.config.input.id_col):
        vectors = convert_to_dense_matrix(model.pipeline, rows.matrix)
        if vectors is not None:
            return predictor.predict_vectors(vectors)
    return predictor.predict_ids(table.read_batch(model.input.create_projection(table)))


def _number_clusters_by_weight(state: ModelState) -> ModelState:
    """Number the clusters as if each row were repeated as often as its weight says."""
    coordinate_ranks = rank_lexicographically(state.compact_original_centers)
    order = np.lexsort((coordinate_ranks, -state.stats.weights))
    return state.reassign_ids(np.argsort(order), state.next_cluster_id)


def _remove_weight_column(model: FittedModel) -> FittedModel:
    """Return `model` for rows without weights. If its constraints read them, only prices apply."""
    constraints = model.state.constraints
    needs_weights = constraints and constraints.reader.uses_weight_and_demand
    id_column = None if needs_weights else model.config.input.id_col
    return _replace_input_columns(model, weight_col=None, id_col=id_column)


def _replace_input_columns(model: FittedModel, **columns: Any) -> FittedModel:
    input_config = replace(model.config.input, **columns)
    return replace(model, config=replace(model.config, input=input_config))
