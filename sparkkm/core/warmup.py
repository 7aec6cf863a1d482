"""Small synthetic fits whose only effect is that Numba compiles the kernels they call.

A kernel is compiled for each combination of argument types, so the cases cover each algorithm,
distance and layout of rows. `sparkkm.etl.compilation` runs them in subprocesses.
"""

import gc
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sparkkm.core.config import create_fit_config
from sparkkm.core.constraints.api import ConstrainedFitTuning
from sparkkm.core.data.pandas import PandasTable
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.kernels.arrays import Floats, Ints
from sparkkm.core.kmeans.partitioned.tuning import InvertedListTuning, PartitionedSearchTuning
from sparkkm.core.kmeans.search_plan import SearchPlanTuning
from sparkkm.core.kmedoids.graph_iteration import GraphSearchTuning
from sparkkm.core.kmedoids.tuning import KMedoidsTuning
from sparkkm.core.model import FittedModel
from sparkkm.core.persistence.codec import decode_model, encode_description, encode_nodes
from sparkkm.core.stability import StabilityTuning
from sparkkm.core.training import PreviousModel, train_model
from sparkkm.core.tuning import Tuning
from sparkkm.params import MEAN_BASED_DISTANCES

_ROW_COUNT = 400
_SHORT_BUDGET_NS = 1e7
_SHORT_SEARCHES = (
    SearchPlanTuning(small_input_budget_ns=_SHORT_BUDGET_NS, base_seconds=0.01),
    KMedoidsTuning(search_budget_ns=_SHORT_BUDGET_NS),
    ConstrainedFitTuning(max_budget_seconds=0.05),
    StabilityTuning(resample_count=2),
)
# Under these overrides a few hundred rows take the code paths of a large input, and of a large k.
_SMALL_SAMPLE = SamplingTuning(
    default_rows=200, default_feature_count=1, rows_per_cluster=8, min_dense_rows=64
)
_PARTITIONED_SEARCH = (
    PartitionedSearchTuning(min_assignment_ns=0, min_centers_per_partition=4),
    InvertedListTuning(min_k=0, min_pass_ns=0, lists_per_center=2),
    StabilityTuning(max_refit_ns=0),  # resamples are too small ever to be partitioned
)
_SMALL_DISTANCE_MATRIX = KMedoidsTuning(
    search_budget_ns=_SHORT_BUDGET_NS, max_matrix_rows=128, min_shortlist_rows=32
)
_GRAPH_SEARCH = (_SMALL_DISTANCE_MATRIX, GraphSearchTuning(min_k=2, min_medoid_elements=0))
# One feature count for each kernel that the nearest-center search chooses by the feature count.
_FEATURE_COUNTS = (2, 12, 256)


@dataclass(frozen=True)
class _SparseVector:
    """The attributes by which `PandasTable` reads a Spark SparseVector, without pyspark."""

    size: int
    indices: Ints
    values: Floats

    def toArray(self) -> Floats:
        """Return the dense vector."""
        return np.bincount(self.indices, self.values, self.size).astype(np.float64)


@dataclass(frozen=True)
class WarmupCase:
    """One fit, and the input to generate for it.

    Attributes:
        algorithm: A key of `training.ALGORITHMS`.
        layout: "float64" or "float32" for an array column, "sparse", or "columns" for raw columns.
        feature_count: The number of numeric features.
        params: Params of the fit, besides the input and output columns.
        overrides: Tuning overrides, besides those that shorten the searches.
        row_count: The number of rows.
    """

    algorithm: str
    layout: str
    feature_count: int
    params: Mapping[str, Any] = field(default_factory=dict)
    overrides: tuple[object, ...] = ()
    row_count: int = _ROW_COUNT


def list_warmup_cases() -> list[WarmupCase]:
    """Return all cases. Neighbors share many kernels, and the most common fits come first."""
    cases = []
    for case in (*_iter_unconstrained_cases(), *_iter_constrained_cases()):
        cases += [case, replace(case, overrides=(_SMALL_SAMPLE, *case.overrides))]
    return cases


def _iter_unconstrained_cases() -> Iterator[WarmupCase]:
    """Yield a case for each algorithm with each layout and distance, and for the other searches."""
    for algorithm in ("kmeans", "bisecting", "kmedoids"):
        euclidean = {"distanceMeasure": "euclidean"}
        yield WarmupCase(algorithm, "columns", 2, euclidean | {"scaling": "auto"})
        yield WarmupCase(algorithm, "columns", 2, euclidean | {"scaling": "standard"})
        yield WarmupCase(algorithm, "columns", 2, {"distanceMeasure": "gower"})
        yield WarmupCase(algorithm, "float64", 2, {"distanceMeasure": "haversine"})
        for layout in ("float64", "float32"):
            for feature_count in _FEATURE_COUNTS:
                yield WarmupCase(algorithm, layout, feature_count, euclidean)
            for distance in ("cosine", "manhattan", "hamming"):
                yield WarmupCase(algorithm, layout, 12, {"distanceMeasure": distance})
        for distance in ("euclidean", "cosine"):
            yield WarmupCase(algorithm, "sparse", 256, {"distanceMeasure": distance})
    for layout in ("float64", "float32"):
        for feature_count in (2, 64):
            yield WarmupCase("kmeans", layout, feature_count, {"k": 20}, _PARTITIONED_SEARCH)
        # This many centers and features are multiplied as bytes.
        yield WarmupCase("kmeans", layout, 256, {"k": 128}, row_count=1000)
        yield WarmupCase("kmedoids", layout, 2, {}, (_SMALL_DISTANCE_MATRIX,))
        yield WarmupCase("kmedoids", layout, 12, {"distanceMeasure": "euclidean"}, _GRAPH_SEARCH)
        yield WarmupCase("kmeans", layout, 2, {"trim": 0.05})
        # This many centers in one dimension are searched by a k-d tree.
        yield WarmupCase("kmeans", layout, 1, {"k": 800, "refine": False}, row_count=1000)
        yield WarmupCase("kmeans", layout, 12, {"scaling": "standard"})
        yield WarmupCase("kmedoids", layout, 2, {"trim": 0.05, "method": "alternate"})
        yield WarmupCase("kmedoids", layout, 2, {"maxDistance": 5, "candidateCol": "is_candidate"})


def _iter_constrained_cases() -> Iterator[WarmupCase]:
    """Yield cases with size constraints, and with capacities for unequal demands."""
    capacity = {"k": 8, "capacity": 2.1 * _ROW_COUNT / 8, "demandCol": "demand"}
    for algorithm in ("kmeans", "kmedoids"):
        for layout in ("float64", "float32"):
            yield WarmupCase(algorithm, layout, 2, {"balanced": True})
            yield WarmupCase(algorithm, layout, 12, capacity)
        yield WarmupCase(algorithm, "float64", 2, {"minSize": 0.2, "maxSize": 0.3})
        yield WarmupCase(algorithm, "columns", 2, capacity | {"distanceMeasure": "gower"})
    for layout in ("float64", "float32"):  # enough centers to shortlist them by products
        yield WarmupCase("kmeans", layout, 2, {"k": 64, "balanced": True, "effort": 0})


def _generate_frame(case: WarmupCase) -> pd.DataFrame:
    """Return heavy-tailed rows in the layout of `case`, with an id, a demand and a flag."""
    rng = np.random.default_rng(0)
    indices = np.arange(case.row_count)
    values = rng.standard_t(3, (case.row_count, case.feature_count)) + 4 * (indices[:, None] % 3)
    frame = pd.DataFrame({"id": indices, "demand": 1 + indices % 3, "is_candidate": indices < 99})
    if case.layout == "columns":
        frame[["x", "y"]] = np.where(indices[:, None] == [0, 1], np.nan, values)
        frame["category"] = rng.choice(["a", "b", "c"], case.row_count)
    elif case.layout == "sparse":
        frame["features"] = [
            _SparseVector(len(row), np.sort(np.argsort(row)[:8]), row[:8]) for row in values
        ]
    else:
        frame["features"] = list(values.astype(case.layout))
    return frame


def run_warmup_case(case: WarmupCase) -> None:
    """Fit the model of `case`, and call its methods before and after a round trip to storage."""
    frame = _generate_frame(case)
    table = PandasTable(frame)
    params = {"k": 4, "idCol": "id", "distanceCol": "distance", "nearestCol": "nearest"}
    if case.layout == "columns":
        params |= {"featuresCols": ["x", "y", "category"], "handleInvalid": "impute"}
    tuning = Tuning((*_SHORT_SEARCHES, *case.overrides))
    config = create_fit_config(case.algorithm, params | dict(case.params), tuning)
    state, _ = train_model(table, config)
    description = json.loads(json.dumps(encode_description(state)))
    loaded_state = decode_model(description, encode_nodes(state, ""))
    train_model(table, config, PreviousModel(loaded_state, config.features.scaling))
    for model in (FittedModel(state, config), FittedModel(loaded_state, config)):
        _call_model_methods(model, frame)


def _call_model_methods(model: FittedModel, frame: pd.DataFrame) -> None:
    """Score, evaluate, describe and update `model` on the rows of `frame`."""
    table = PandasTable(frame)
    config = model.config
    model.transform(table)
    model.predict(frame)
    if not model.pipeline.schema.is_vector:
        model.predict(frame.iloc[-1].to_dict())
    elif not model.pipeline.schema.is_sparse:
        matrix = np.stack(frame["features"])
        model.predict(matrix)
        model.predict(matrix[0])
    model.compute_scores(table)
    model.describe_clusters(table, ["demand"])
    model.align_to(model.state)
    is_lloyd = config.algorithm == "kmeans" and not (config.trim or config.has_constraints)
    if is_lloyd and model.pipeline.measure.name in MEAN_BASED_DISTANCES:
        model.update(table)


def _list_job_cases(algorithm: str, distance: str) -> list[WarmupCase]:
    """Return the cases to compile beside a job on raw columns. `distance` is "" for the default.

    The job first compiles the kernels that encode and scale columns. The first case needs none of
    them, so it compiles the search in the meantime.
    """
    if distance == "gower":
        return [
            WarmupCase(algorithm, "columns", 2, {"distanceMeasure": distance}, (_SMALL_SAMPLE,))
        ]
    return [
        WarmupCase(algorithm, "float64", 2),
        WarmupCase(algorithm, "columns", 2, {"scaling": "auto"}, (_SMALL_SAMPLE,)),
    ]


def main(arguments: list[str]) -> None:
    """Run `fit ALGORITHM DISTANCE`, or `shard INDEX COUNT` for one part of all cases."""
    mode, first, second = arguments
    if mode == "fit":
        cases = _list_job_cases(first, second)
    else:
        all_cases = list_warmup_cases()
        bounds = np.linspace(0, len(all_cases), int(second) + 1).astype(int)
        cases = all_cases[bounds[int(first)] : bounds[int(first) + 1]]
    gc.freeze()  # compiling triggers many collections, which need not scan the imported objects
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in cases:
            run_warmup_case(case)
