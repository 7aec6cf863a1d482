"""Fixtures for the tests of size and capacity constraints."""

import pytest

from sparkkm.core.constraints.fit import ConstrainedFitTuning
from sparkkm.core.constraints.price_correction import PriceCorrectionTuning
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.kmeans.search_plan import SearchPlanTuning


@pytest.fixture(autouse=True)
def shorten_searches(set_tuning):
    """Limit each search to about 0.1 s of estimated time."""
    set_tuning(
        ConstrainedFitTuning(max_budget_seconds=0.1), SearchPlanTuning(small_input_budget_ns=1e8)
    )


@pytest.fixture
def partial_samples(set_tuning):
    """Make both the search's sample and the boundary samples smaller than the input."""
    set_tuning(
        SamplingTuning(default_rows=600, default_feature_count=1, rows_per_cluster=50),
        PriceCorrectionTuning(min_boundary_rows=0, boundary_rows_per_cluster=150),
    )


@pytest.fixture(params=["complete sample", "partial sample"])
def either_sample_size(request):
    """Run a test twice: with all rows in the sample, and with `partial_samples`."""
    if request.param == "partial sample":
        request.getfixturevalue("partial_samples")
