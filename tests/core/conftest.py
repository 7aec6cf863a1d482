"""The core's tests start no JVM. tests/spark verifies that Spark gives the same results."""

import pytest

from sparkkm.core.persistence.store import ArrowStore


@pytest.fixture
def spark():
    """Override the session fixture, so that a test in this directory cannot start Spark."""
    pytest.fail("A test that needs Spark belongs in tests/spark.")


@pytest.fixture(autouse=True)
def use_arrow_store(monkeypatch):
    """Save and load without Spark, even if another test of this process has started a session."""
    monkeypatch.setattr("sparkkm.ml.saving.create_store", lambda path, spark: ArrowStore())
