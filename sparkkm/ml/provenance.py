"""A registry that maps a prediction column to the model that produced it.

An Evaluator receives only a DataFrame, possibly after later Pipeline stages. Only column metadata
survives those, and a model is too large and too sensitive to store there, so it holds a token.
"""

import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from sparkkm.core.model_state import ModelState

if TYPE_CHECKING:
    from sparkkm.ml.model import ClusteringModel

_METADATA_KEY = "sparkkm_model"


class _Registration(NamedTuple):
    """What is needed, besides the state, to reconstruct a model as it was at `transform`."""

    model_class: type["ClusteringModel"]
    params: dict[str, Any]


# By state, then by token. An entry is deleted when its state is garbage collected.
_registrations: WeakKeyDictionary[ModelState, dict[str, _Registration]] = WeakKeyDictionary()


def register_model(model: "ClusteringModel") -> dict[str, str]:
    """Register `model` with its current Params, and return column metadata that identifies it."""
    registration = _Registration(type(model), model.get_explicit_params())
    registrations = _registrations.setdefault(model.state, {})
    # Iterate over a copy, since CrossValidator transforms in several threads.
    for token, existing in list(registrations.items()):
        if existing == registration:
            return {_METADATA_KEY: token}
    token = secrets.token_hex(8)
    registrations[token] = registration
    return {_METADATA_KEY: token}


def find_registered_model(metadata: Mapping[str, Any]) -> "ClusteringModel | None":
    """Return the model that a prediction column's `metadata` identifies, or None if it is gone."""
    token = metadata.get(_METADATA_KEY, "")
    for state, registrations in list(_registrations.items()):
        if registration := registrations.get(token):
            return registration.model_class(state)._set_params(**registration.params)
    return None
