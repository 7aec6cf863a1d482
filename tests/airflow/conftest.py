"""These tests run only in Airflow's own environment, by `make test-airflow`."""

import os

collect_ignore_glob = [] if "SPARKKM_COMMAND" in os.environ else ["test_*.py"]
