"""scikit-learn estimators over sparkkm's core. They need neither PySpark nor Java."""

from sparkkm.requirements import COMPUTE_REQUIREMENTS, check_versions

check_versions(COMPUTE_REQUIREMENTS)

from sparkkm.sklearn.estimators import BisectingKMeans, KMeans, KMedoids  # noqa: E402

__all__ = ["BisectingKMeans", "KMeans", "KMedoids"]
