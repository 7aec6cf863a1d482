"""Selection of the number of clusters."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic

import pandas as pd

from sparkkm.core.model_selection import select_model
from sparkkm.core.training import PreviousModel
from sparkkm.errors import InputError
from sparkkm.ml.estimator import ClusteringEstimator, ModelT
from sparkkm.ml.evaluation import METRIC_PARAM
from sparkkm.ml.model import ClusteringModel
from sparkkm.ml.params import require_type
from sparkkm.ml.tables import AnyDataFrame, create_table_adapter

# All values of k are fitted concurrently, so their number bounds the memory use.
_MAX_K_VALUES = 100


@dataclass(frozen=True)
class Choice(Generic[ModelT]):
    """The result of `choose_k`.

    Attributes:
        k: The best number of clusters.
        model: The model with that number of clusters.
        table: For each k: `k`, the scores of `evaluate`, the `baseline_silhouette` of random rows
            without clusters, and whether it is the `elbow`. For k-medoids it also has
            `mean_distance`, `max_distance` and `served_share`.
        notes: Caveats, for example that k is at the edge of the range, or that no k beats its
            baseline.
        models: The model for each k of `table`, by k.
    """

    k: int
    model: ModelT
    table: list[dict[str, Any]]
    notes: list[str]
    models: dict[int, ModelT] = field(default_factory=dict)

    def __repr__(self) -> str:
        """Return the best k, the table of scores and the notes."""
        table = pd.DataFrame(self.table).dropna(axis="columns", how="all")
        scores = table.to_string(index=False, float_format="{:.4g}".format)
        return "\n".join([f"Choice: k={self.k}", scores, *self.notes])


def choose_k(
    estimator: ClusteringEstimator[ModelT],
    dataset: AnyDataFrame,
    ks: Iterable[int],
    by: str = "silhouette",
    previous: ClusteringModel | None = None,
) -> Choice[ModelT]:
    """Fit each of `ks` in shared passes over `dataset`, and select the best by the metric `by`.

    `by` is a score of `evaluate`. A k for which the fit finds fewer clusters is omitted from the
    table, and a k that only isolates a few rows is not selected. With a `previous` model, its
    outliers do not affect the selection, and the result is its `refit` at the selected k.

    >>> import pandas as pd, sparkkm
    >>> pairs = pd.DataFrame({"x": [0, 1, 10, 11, 20, 21]})
    >>> choice = choose_k(sparkkm.KMeans(featuresCols=["x"]), pairs, [2, 3, 4])
    >>> choice.k, [row["cost"] for row in choice.table]
    (3, [101.5, 1.5, 1.0])
    >>> choice.models[4].summary.clusterSizes
    [2, 2, 1, 1]
    """
    require_type(estimator, ClusteringEstimator, "choose_k takes a sparkkm estimator")
    previous_model = None
    if previous is not None:
        require_type(previous, ClusteringModel, "previous must be a sparkkm model")
        previous_model = PreviousModel(previous.state, previous.getScaling())
        estimator = estimator._inherit_distance_table(previous)
    metric_name = METRIC_PARAM.validate_value(by, "by")
    k_values = parse_k_values(ks)
    table = create_table_adapter(dataset)
    estimator = estimator.resolve_features(table)
    config = estimator._create_selection_config(k_values)
    result = select_model(table, config, k_values, metric_name, previous_model)
    models = {}
    for k, (state, training) in result.fits.items():
        # The fit may have found fewer clusters than the smallest k that was requested.
        model_config = estimator._create_config(k=max(k, k_values[0]))
        model = estimator._create_model(dataset, model_config, state, training)
        models[k] = model if previous is None else model.alignTo(previous)
    return Choice(result.k, models[result.k], result.table, result.notes, models)


def parse_k_values(ks: Iterable[int]) -> list[int]:
    """Return the distinct values of `ks` in ascending order. `ks` may be huge or infinite."""
    max_length = _MAX_K_VALUES**2  # allows for duplicates
    values = list(islice(ks, max_length + 1))
    distinct_values = sorted(set(values))
    is_truncated = len(values) > max_length
    if is_truncated or not 0 < len(distinct_values) <= _MAX_K_VALUES:
        count = f"over {max_length:,}" if is_truncated else f"{len(distinct_values):,}"
        raise InputError(
            f"Choosing k takes 1 to {_MAX_K_VALUES} values to try, not {count}. Use a "
            "coarser range."
        )
    return distinct_values
