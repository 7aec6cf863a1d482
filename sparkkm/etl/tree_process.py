"""The subprocess that imports scikit-learn for the rules of a local job's report."""

import sys
from contextlib import ExitStack, suppress

from sparkkm.core.description import trees
from sparkkm.core.kernels.threads import count_usable_cpus
from sparkkm.etl.config import JobConfig
from sparkkm.etl.launch import build_python_command


def may_need_trees(job: JobConfig) -> bool:
    """Return whether the report of `job` can have rules, as far as its options tell."""
    has_locations = job.distance == "haversine" or job.distance_table is not None
    return job.command == "fit" and job.group_by is None and not has_locations


def start_tree_process(job: JobConfig, cleanup: ExitStack) -> None:
    """Start the process until `cleanup` closes, if the job may need it and it would save time."""
    # A process that runs many jobs has no imports left to overlap, and imports scikit-learn once.
    has_imports_ahead = "sparkkm.core.training" not in sys.modules
    if may_need_trees(job) and has_imports_ahead and count_usable_cpus(2) > 1:
        with suppress(OSError):  # the trees are then fitted in this process
            cleanup.enter_context(trees.open_tree_process(build_python_command(trees.__name__, [])))
