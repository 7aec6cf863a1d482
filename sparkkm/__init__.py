"""Fast k-means, bisecting k-means and k-medoids for PySpark."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkkm.errors import FewerClustersWarning, GateError, InputError

if TYPE_CHECKING:
    from sparkkm.core.distances.registry import register_distance
    from sparkkm.etl.api import run_job
    from sparkkm.ml.bisecting import BisectingKMeans, BisectingKMeansModel
    from sparkkm.ml.evaluation import ClusterEvaluator, evaluate
    from sparkkm.ml.grouped import GroupedClustering, GroupedClusteringModel
    from sparkkm.ml.importing.api import import_model
    from sparkkm.ml.kmeans import KMeans, KMeansModel
    from sparkkm.ml.kmedoids import KMedoids, KMedoidsModel
    from sparkkm.ml.loading import load
    from sparkkm.ml.selection import choose_k
    from sparkkm.ml.summary import BisectingKMeansSummary, KMeansSummary
    from sparkkm.report.api import render_report

__version__ = "0.3.0.dev0"
__all__ = [
    "BisectingKMeans",
    "BisectingKMeansModel",
    "BisectingKMeansSummary",
    "ClusterEvaluator",
    "FewerClustersWarning",
    "GateError",
    "GroupedClustering",
    "GroupedClusteringModel",
    "InputError",
    "KMeans",
    "KMeansModel",
    "KMeansSummary",
    "KMedoids",
    "KMedoidsModel",
    "choose_k",
    "evaluate",
    "import_model",
    "load",
    "register_distance",
    "render_report",
    "run_job",
]

# Imported on first use, so that neither `sparkkm --help` nor an executor imports pyspark.ml.
_EXPORTS_BY_MODULE = {
    "core.distances.registry": ["register_distance"],
    "etl.api": ["run_job"],
    "ml.bisecting": ["BisectingKMeans", "BisectingKMeansModel"],
    "ml.evaluation": ["ClusterEvaluator", "evaluate"],
    "ml.grouped": ["GroupedClustering", "GroupedClusteringModel"],
    "ml.importing.api": ["import_model"],
    "ml.kmeans": ["KMeans", "KMeansModel"],
    "ml.kmedoids": ["KMedoids", "KMedoidsModel"],
    "ml.loading": ["load"],
    "ml.selection": ["choose_k"],
    "ml.summary": ["BisectingKMeansSummary", "KMeansSummary"],
    "report.api": ["render_report"],
}


def __dir__() -> list[str]:
    """List the public names, including those that have not been imported yet."""
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` on first access."""
    if name in ("mlflow", "sklearn"):
        return import_module(f"sparkkm.{name}")
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"sparkkm.{module}"), name)
    raise AttributeError(f"module 'sparkkm' has no attribute '{name}'")
