"""Ten nights of one scheduled job, checked against pandas and NumPy after every command.

The job runs only through the `sparkkm` command, and the checks read only what it publishes.
"""

import json
import re
import secrets
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import sparkkm

pytestmark = [pytest.mark.long, pytest.mark.both_engines]

HISTORY_LENGTH = 4
FEATURES = ["spend", "visits"]
# The segments' means on night 0, and their drift per night. The noise has a deviation of 3.
SEGMENT_MEANS = np.array([[20.0, 20.0], [80.0, 25.0], [45.0, 80.0]])
SEGMENT_DRIFTS = np.array([[0.0, 0.0], [2.0, 1.0], [-1.0, 2.0]])
FIRST_NIGHT_WITH_REGION = 3
FIRST_NIGHT_WITH_DOUBLE_VISITS = 6
JOB_FILE = f"""
input = "${{DATA}}/customers/${{DAY}}"
output = "${{DATA}}/segments"
previous = "${{DATA}}/segments"
overwrite = true
run_id = "${{DAY}}"
history = {HISTORY_LENGTH}
k = 3
id = "customer_id"
features = {FEATURES}
max_drift = 0.5
max_moved_share = 0.25
max_duplicate_share = 0.01
max_row_change = 0.3
max_population_shift = 0.2
"""


def format_run_id(night):
    return f"2027-01-{night:02}"


def make_customers(night, seed=0):
    """Return the customers of `night`. Each night 10 leave, 25 join and a few change segment."""
    rng = np.random.default_rng([night, seed])
    customer_ids = np.arange(10 * night, 600 + 25 * night)
    segments = np.digitize(customer_ids % 10, [5, 8])
    is_moved = rng.random(len(segments)) < 0.05
    segments[is_moved] = rng.integers(3, size=is_moved.sum())
    spend, visits = rng.normal((SEGMENT_MEANS + night * SEGMENT_DRIFTS)[segments], 3).T
    if night < FIRST_NIGHT_WITH_DOUBLE_VISITS:
        visits = visits.round().astype("int64")
    customers = pd.DataFrame({"customer_id": customer_ids, "spend": spend, "visits": visits})
    if night >= FIRST_NIGHT_WITH_REGION:
        customers["region"] = rng.choice(["north", "south"], len(customers))
    return customers.iloc[rng.permutation(len(customers))]


def find_nearest_centers(customers, centers):
    """Return the index of each customer's nearest row of `centers`, and the distance to it."""
    distances = np.linalg.norm(customers[FEATURES].to_numpy()[:, None] - centers, axis=2)
    return distances.argmin(axis=1), distances.min(axis=1)


def normalize_rows(rows, columns):
    """Return `columns` of `rows` in a fixed order, with one dtype for numbers and one for text."""
    rows = rows.reindex(columns=columns).sort_values("customer_id", ignore_index=True)
    return rows.astype({name: "string" if name == "region" else float for name in columns})


def assert_rows_equal(actual, expected):
    """Compare the rows in any order. A column that only `actual` has must be null."""
    columns = sorted({*actual.columns, *expected.columns})
    pd.testing.assert_frame_equal(
        normalize_rows(actual, columns), normalize_rows(expected, columns), rtol=1e-9, atol=1e-9
    )


@dataclass(frozen=True)
class ExpectedRun:
    """The result that one night must have."""

    customers: pd.DataFrame
    assignments: pd.DataFrame
    centers: np.ndarray
    previous_run: "ExpectedRun | None"

    @property
    def cluster_fractions(self):
        return np.bincount(self.assignments["prediction"]) / len(self.assignments)

    @staticmethod
    def from_customers(customers, night, previous_run):
        """Cluster `customers`. The segments are far apart, so they are the optimal clusters.

        The first night numbers them by size, which is their order in SEGMENT_MEANS.
        """
        segments, _ = find_nearest_centers(customers, SEGMENT_MEANS + night * SEGMENT_DRIFTS)
        centers = customers[FEATURES].groupby(segments).mean().to_numpy()
        cluster_ids, distances = find_nearest_centers(customers, centers)
        assignments = customers.assign(prediction=cluster_ids, cluster_distance=distances)
        if previous_run is not None:
            previous_clusters = previous_run.assignments[["customer_id", "prediction"]]
            previous_clusters.columns = ["customer_id", "previous_prediction"]
            assignments = assignments.merge(previous_clusters, "left", "customer_id")
        return ExpectedRun(customers, assignments, centers, previous_run)

    def check_directory(self, run_directory, night):
        """Assert that `run_directory` is a whole OUTPUT with this result."""
        assert (run_directory / "_SUCCESS").exists()
        assignments = pd.read_parquet(run_directory / "assignments")
        assert_rows_equal(assignments, self.assignments)
        assert assignments[self.customers.columns].dtypes.equals(self.customers.dtypes)
        summary = read_summary(run_directory)
        sizes = np.bincount(self.assignments["prediction"]).tolist()
        assert (summary["run_id"], summary["rows"]) == (format_run_id(night), len(self.customers))
        assert (summary["ids"], summary["sizes"]) == ([0, 1, 2], sizes)
        np.testing.assert_allclose(summary["centers"], self.centers, rtol=1e-9)
        np.testing.assert_allclose(
            sparkkm.load(str(run_directory)).clusterCenters(), self.centers, rtol=1e-9
        )
        assert all(gate["passed"] for gate in summary["gates"])
        if self.previous_run:
            current, previous = self.cluster_fractions, self.previous_run.cluster_fractions
            population_shift = np.sum((current - previous) * np.log(current / previous))
            assert summary["population_shift"] == pytest.approx(population_shift)
            moves = {(move["from"], move["to"]): move["rows"] for move in summary["moves"]}
            pairs = self.assignments[["previous_prediction", "prediction"]]
            assert moves == pairs.value_counts().to_dict()


def read_summary(run_directory):
    return json.loads((run_directory / "summary.json").read_text())


class NightlyJob:
    """Runs the job's commands, and records the result that each night must have."""

    def __init__(self, run_cli, data_directory, spark=None, table_name=None):
        self.run_cli = run_cli
        self.data_directory = data_directory
        self.output_directory = data_directory / "segments"
        self.spark = spark
        self.table_name = table_name
        self.expected_runs = {}
        (data_directory / "job.toml").write_text(JOB_FILE)

    def run_fit(self, night, customers):
        """Write `customers` as the input of `night`, and return the command's result."""
        run_id = format_run_id(night)
        input_directory = self.data_directory / "customers" / run_id
        input_directory.mkdir(parents=True, exist_ok=True)
        customers.to_parquet(input_directory / "customers.parquet", index=False)
        flags = ["--var", f"DATA={self.data_directory}", "--var", f"DAY={run_id}"]
        if self.table_name:
            flags += ["--output-table", self.table_name, "--output-partition", f"day={run_id}"]
        return self.run_cli("fit", "--config", self.data_directory / "job.toml", *flags)

    def publish_night(self, night, previous_night, seed=0):
        """Run `night`, which must succeed and continue from `previous_night`."""
        customers = make_customers(night, seed)
        result = self.run_fit(night, customers)
        assert result.exit_code == 0, result.console_text
        previous_run = self.expected_runs[previous_night] if previous_night else None
        self.expected_runs[night] = ExpectedRun.from_customers(customers, night, previous_run)

    def check_state(self, live, history, rolled_back=()):
        """Assert that OUTPUT is night `live`, `history` is kept, and the table has every night."""
        self.expected_runs[live].check_directory(self.output_directory, live)
        history_directory = self.data_directory / "segments.history"
        entry_names = sorted(path.name for path in history_directory.glob("[!._]*"))
        assert entry_names == [format_run_id(night) for night in history]
        for night in history:
            run_directory = history_directory / format_run_id(night)
            self.expected_runs[night].check_directory(run_directory, night)
        self._check_run_listing(live, history, rolled_back)
        if self.table_name:
            self._check_table()

    def _check_run_listing(self, live, history, rolled_back):
        listing = self.run_cli("runs", self.output_directory)
        assert listing.exit_code == 0, listing.console_text
        statuses = dict.fromkeys(history, "kept") | dict.fromkeys(rolled_back, "rolled-back")
        expected = [
            (format_run_id(night), status, str(len(self.expected_runs[night].customers)))
            for night, status in sorted((statuses | {live: "live"}).items())
        ]
        assert re.findall(r"(?m)^(2027\S+) +(\S+) +\S+ +(\d+)", listing.console_text) == expected

    def _check_table(self):
        table = self.spark.table(self.table_name).toPandas()
        partitions = dict(list(table.groupby(table.pop("day").astype(str))))
        assert sorted(partitions) == sorted(map(format_run_id, self.expected_runs))
        for night, run in self.expected_runs.items():
            assert_rows_equal(partitions[format_run_id(night)], run.assignments)
        is_widened = max(self.expected_runs) >= FIRST_NIGHT_WITH_DOUBLE_VISITS
        assert table["visits"].dtype == ("float64" if is_widened else "int64")


@pytest.fixture
def job(request, engine_name, run_cli, tmp_path):
    """The job. On Spark it also writes a table, with one partition for each night."""
    if engine_name == "local":
        yield NightlyJob(run_cli, tmp_path)
        return
    spark = request.getfixturevalue("spark")
    database = f"shop_{secrets.token_hex(3)}"
    spark.sql(f"CREATE DATABASE {database}")
    yield NightlyJob(run_cli, tmp_path, spark, f"{database}.segments")
    spark.sql(f"DROP DATABASE {database} CASCADE")


def test_nightly_job_over_ten_nights_matches_pandas(job):
    job.publish_night(1, previous_night=None)
    job.check_state(live=1, history=[])
    job.publish_night(2, previous_night=1)
    job.check_state(live=2, history=[1])

    # The input gains the column `region`.
    job.publish_night(3, previous_night=2)
    job.check_state(live=3, history=[1, 2])
    job.publish_night(4, previous_night=3)
    job.check_state(live=4, history=[1, 2, 3])

    # Night 5 does not run, and `visits` changes from an integer to a double.
    job.publish_night(6, previous_night=4)
    job.check_state(live=6, history=[1, 2, 3, 4])

    # A doubled load is rejected. The corrected load passes, and night 1 is pruned.
    customers = make_customers(7)
    result = job.run_fit(7, pd.concat([customers, customers]))
    assert result.exit_code == 3, result.console_text
    job.check_state(live=6, history=[1, 2, 3, 4])
    rejected_directory = job.data_directory / "segments.rejected"
    assert {path.name for path in rejected_directory.glob("[!._]*")} == {
        "summary.json",
        "report.html",
    }
    assert not (rejected_directory / "_SUCCESS").exists()
    gates = read_summary(rejected_directory)["gates"]
    failed_gates = {gate["name"]: gate["value"] for gate in gates if not gate["passed"]}
    row_change = 2 * len(customers) / len(make_customers(6)) - 1
    assert failed_gates == pytest.approx({"max_duplicate_share": 0.5, "max_row_change": row_change})
    job.publish_night(7, previous_night=6)
    job.check_state(live=7, history=[2, 3, 4, 6])

    # A late rerun gives the same result, although the run before it is pruned.
    job.publish_night(2, previous_night=1)
    job.check_state(live=7, history=[2, 3, 4, 6])

    # A late rerun on corrected input replaces only its own entry and partition.
    job.publish_night(4, previous_night=3, seed=1)
    job.check_state(live=7, history=[2, 3, 4, 6])

    # The backfill starts from the corrected night 4, and has integers for the widened column.
    job.publish_night(5, previous_night=4)
    job.check_state(live=7, history=[3, 4, 5, 6])

    job.publish_night(8, previous_night=7)
    job.check_state(live=8, history=[4, 5, 6, 7])
    job.publish_night(9, previous_night=8)
    job.check_state(live=9, history=[5, 6, 7, 8])

    # After a rollback, the next night continues from the run that is live again.
    result = job.run_cli("rollback", job.output_directory, format_run_id(8))
    assert result.exit_code == 0, result.console_text
    job.check_state(live=8, history=[5, 6, 7, 9], rolled_back=[9])
    job.publish_night(10, previous_night=8)
    job.check_state(live=10, history=[6, 7, 8, 9], rolled_back=[9])
