"""Telling one thread's Spark jobs from the others of the same context, by a job tag."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from py4j.protocol import Py4JError
from pyspark import SparkContext

from sparkkm.errors import is_caused_by_interrupt
from sparkkm.progress import Completion, register_probe
from sparkkm.spark import private

_JOB_TAGS_KEY = "spark.job.tags"


@contextmanager
def tag_spark_jobs(context: SparkContext) -> Iterator[str]:
    """Yield a new tag for the jobs that this thread starts, and report their tasks as progress.

    An interrupt cancels those jobs. Unlike a job group, a tag does not replace the caller's.
    """
    tag = f"sparkkm-{uuid.uuid4().hex}"
    previous_tags = context.getLocalProperty(_JOB_TAGS_KEY)
    context.addJobTag(tag)
    try:
        with register_probe(partial(measure_running_stages, context, tag)):
            yield tag
    except BaseException as error:
        if is_caused_by_interrupt(error):  # an interrupt stops only Python
            with suppress(Py4JError, ConnectionError):
                context.cancelJobsWithTag(tag)
        raise
    finally:
        with suppress(Py4JError, ConnectionError):  # a dead JVM must not mask the original error
            context.setLocalProperty(_JOB_TAGS_KEY, previous_tags)  # type: ignore[arg-type]


def list_running_jobs(context: SparkContext, tag: str) -> list[int]:
    """Return the ids of the running jobs that have `tag`."""
    active_ids = set(context.statusTracker().getActiveJobsIds())
    return sorted(active_ids.intersection(private.get_job_ids_for_tag(context, tag)))


def measure_running_stages(context: SparkContext, tag: str) -> Completion | None:
    """Return the completed tasks of the running stages of the jobs with `tag`, if there are any."""
    with suppress(Py4JError, ConnectionError):  # the job's own thread reports a dead JVM
        tracker = context.statusTracker()
        jobs = filter(None, map(tracker.getJobInfo, list_running_jobs(context, tag)))
        stage_ids = {stage_id for job in jobs for stage_id in job.stageIds}
        running_ids = stage_ids.intersection(tracker.getActiveStageIds())
        if stages := list(filter(None, map(tracker.getStageInfo, running_ids))):
            done_count = sum(stage.numCompletedTasks for stage in stages)
            return Completion(done_count, sum(stage.numTasks for stage in stages), "tasks")
    return None
