"""Test cases that several Spark tests share. Each case of such a test runs many Spark jobs."""

import pytest

from sparkkm import BisectingKMeans, KMeans, KMedoids


def mark_long(*cases):
    """Return `cases` as parameters that only `make test-long` and the portable targets run."""
    argument_tuples = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*arguments, marks=pytest.mark.long) for arguments in argument_tuples]


# The estimators share the Spark adapter, and test_records.py checks their buffers without Spark.
ESTIMATOR_TYPES = [KMeans, *mark_long(BisectingKMeans, KMedoids)]
