"""python -m benchmarks [OPTION...] NAME...: prints the Markdown tables of docs/benchmarks.md."""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks import explanations, harness, quality, scale, whole_jobs, yarn
from benchmarks.features import constraints, groups
from benchmarks.features.suite import run_features
from benchmarks.fits import medoids, mllib, peers
from benchmarks.workloads import DATA_DIRECTORY

# The part of a name before its slash is the name of its suite.
BENCHMARKS = {
    "whole-jobs": whole_jobs.run_local_jobs,
    "fits/mllib": mllib.run_mllib,
    "fits/small": peers.run_small,
    "fits/medoids": medoids.run_medoids,
    "fits/sparse": peers.run_sparse,
    "fits/embeddings": peers.run_embeddings,
    "features/interfaces": run_features,
    "features/constraints": constraints.run_constraints,
    "features/groups": groups.run_groups,
    "quality/labelled": quality.run_labelled,
    "quality/optima": quality.run_optima,
    "quality/explanations": explanations.run_explanations,
    "scale": scale.run_scale,
    "clusters/standalone": whole_jobs.run_standalone_jobs,
    "clusters/yarn": yarn.run_yarn,
}


def get_suite_name(name: str) -> str:
    """Return the suite of the benchmark `name`."""
    return name.partition("/")[0]


def parse_options() -> argparse.Namespace:
    """Return the command-line options, or exit with a usage error."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog="\n".join(f"{name:23}{run.__doc__}" for name, run in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names",
        nargs="+",
        choices=sorted({*BENCHMARKS, *map(get_suite_name, BENCHMARKS)}),
        metavar="NAME",
        help="a suite, such as fits, or one of its tables, such as fits/sparse",
    )
    parser.add_argument("--quick", action="store_true", help="use a twentieth of the rows or cases")
    parser.add_argument("--data", type=Path, help="the directory of public data; see quality.py")
    parser.add_argument("--all-cases", action="store_true", help="solve every published case")
    options = parser.parse_args()
    if options.data is None and "quality" in map(get_suite_name, options.names):
        parser.error("the suite quality needs --data")
    return options


def run_benchmarks(options: argparse.Namespace) -> None:
    """Print the tables that `options.names` select, and the elapsed time of each name."""
    for selected_name in options.names:
        start = time.perf_counter()
        for name, run in BENCHMARKS.items():
            if selected_name in (name, get_suite_name(name)):
                with harness.report_failure(name):
                    run(options)
        print(f"\n{selected_name} took {time.perf_counter() - start:.0f} s.", flush=True)


if __name__ == "__main__":
    command_options = parse_options()
    DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    log_path = DATA_DIRECTORY.parent / "stderr.log"
    print(f"{harness.describe_machine()}. Spark's log and any error go to {log_path}.", flush=True)
    with log_path.open("a") as log_file:
        os.dup2(log_file.fileno(), sys.stderr.fileno())
    run_benchmarks(command_options)
    if harness.failed_cases:
        print(f"These cases failed: {'; '.join(harness.failed_cases)}. See {log_path}.")
        sys.exit(1)
