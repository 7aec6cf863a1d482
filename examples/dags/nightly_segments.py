"""An Airflow 3 DAG that runs conf/segments.toml every night. See docs/guides/airflow.md.

It calls the `sparkkm` command, so Airflow's environment needs neither sparkkm nor PySpark.
"""

import json
import logging
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from airflow.providers.standard.hooks.subprocess import SubprocessHook
from airflow.sdk import DAG, BaseOperator, Context, Variable, task
from airflow.sdk.exceptions import AirflowFailException

# Another attempt on the same input would end with the same exit code.
PERMANENT_FAILURES = {2: "The job file or the input is wrong", 3: "A quality gate failed"}

log = logging.getLogger(__name__)


class FitSegmentsOperator(BaseOperator):
    """Runs `sparkkm fit` for the logical date, and returns that run's summary.json."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hook = SubprocessHook()

    def execute(self, context: Context) -> dict[str, Any]:
        """Run the job. Airflow retries after any exception but AirflowFailException."""
        day = context.get("ds")
        if day is None:
            raise AirflowFailException("This run has no logical date. Trigger it with one.")
        data_directory = Variable.get("segments_data_directory")
        command = [Variable.get("sparkkm_command"), "fit"]
        command += ["--config", Variable.get("segments_job_file")]
        command += ["--var", f"DATA={data_directory}", "--var", f"DAY={day}"]
        exit_code = self.hook.run_command(command).exit_code
        if exit_code in PERMANENT_FAILURES:
            raise AirflowFailException(f"{PERMANENT_FAILURES[exit_code]}. See the log above.")
        if exit_code != 0:
            raise RuntimeError(f"sparkkm ended with exit code {exit_code}.")
        return read_run_summary(data_directory, day)

    def on_kill(self) -> None:
        """Stop the job when the task times out or is cleared."""
        self.hook.send_sigterm()


def read_run_summary(data_directory: str, run_id: str) -> dict[str, Any]:
    """Return the summary of `run_id`. A late rerun or a backfill is in the history."""
    for run_directory in ("segments", f"segments.history/{run_id}"):
        summary = json.loads(Path(data_directory, run_directory, "summary.json").read_bytes())
        if summary["run_id"] == run_id:
            return summary
    raise RuntimeError(f"{data_directory} has no output with run_id={run_id}.")


@task
def report_sizes(summary: dict[str, Any]) -> str:
    """Log and return the size of each segment. Replace this with your own downstream task."""
    segments = zip(summary["names"], summary["sizes"], strict=True)
    sizes = "; ".join(f"{name}: {size}" for name, size in segments)
    message = f"Segments of {summary['run_id']}: {sizes}"
    log.info("%s", message)
    return message


with DAG(
    "nightly_segments",
    schedule="0 3 * * *",
    start_date=datetime(2027, 1, 1, tzinfo=timezone.utc),
    catchup=False,
    max_active_runs=1,
) as dag:
    fit_segments = FitSegmentsOperator(
        task_id="fit_segments",
        retries=2,
        retry_delay=timedelta(minutes=10),
        execution_timeout=timedelta(hours=1),
        # Each run continues from the one before. Unlike max_active_runs, this covers backfills.
        max_active_tis_per_dag=1,
    )
    report_sizes(fit_segments.output)
