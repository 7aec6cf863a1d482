"""The order of runs: a job must not replace, or continue from, a run that comes after it.

summary.json lists the runs that preceded its own in `earlier_run_ids`. Those ids, and the dates
in them, define the order.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from typing import Any

from sparkkm.errors import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.writers.summary import get_setting

# An ISO 8601 month, week, date or date-time, in the extended or the basic format.
_ISO_TIME = re.compile(
    r"(?<!\d)(?P<year>(?:19|20)\d\d)"
    r"(?:-?W(?P<week>\d\d)"
    r"|(?P<dash>-?)(?P<month>\d\d)(?P=dash)(?P<day>\d\d)"
    r"(?:[T _]?(?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d(?:\.\d+)?))?)?"
    r"(?:Z|(?P<sign>[+-])(?P<offset_hours>\d\d)(?::?(?P<offset_minutes>\d\d))?)?)?"
    r"|-(?P<only_month>\d\d))(?!\d)"
)


@dataclass(frozen=True)
class _Period:
    """The half-open time interval that a run id names, and the text around it in the id."""

    start: datetime
    end: datetime
    affixes: tuple[str, str]


def merge_earlier_run_ids(run_id: str, summaries: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the ids of the runs before `run_id` that `summaries` record, without duplicates.

    A summary that has a later run than `run_id` is ignored.
    """
    merged = [
        earlier_id
        for summary in summaries
        if not find_later_run(run_id, summary)
        for earlier_id in list_run_ids(summary)
    ]
    return [earlier_id for earlier_id in dict.fromkeys(merged) if earlier_id != run_id]


def is_same_run(run_id: str | None, summary: Mapping[str, Any]) -> bool:
    """Whether `run_id` is set, and is that of the run that wrote `summary`."""
    return bool(run_id) and run_id == summary.get("run_id")


def find_later_run(run_id: str | None, summary: Mapping[str, Any]) -> str | None:
    """Return the id of a run in `summary` that comes after `run_id`, if there is one."""
    if not run_id or run_id == summary.get("run_id"):
        return None
    run_ids = list_run_ids(summary)
    if run_id in run_ids:
        return str(summary["run_id"])
    return next((other for other in reversed(run_ids) if is_earlier_time(run_id, other)), None)


def sort_summaries(summaries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `summaries` from the earliest run to the latest."""
    run_ids = [summary["run_id"] for summary in summaries]

    def compute_rank(summary: Mapping[str, Any]) -> tuple[int, int, str]:
        recorded_ids = set(list_run_ids(summary))
        earlier_count = sum(
            run_id in recorded_ids or is_earlier_time(run_id, summary["run_id"])
            for run_id in run_ids
        )
        return earlier_count, len(recorded_ids), summary.get("finished_at", "")

    return sorted(summaries, key=compute_rank)


def is_earlier_time(text: str, other_text: str) -> bool:
    """Whether the texts differ only in an ISO date or time, and that of `text` is earlier."""
    period = _parse_period(text)
    other_period = _parse_period(other_text)
    if period is None or other_period is None:
        return False
    return period.affixes == other_period.affixes and period.end <= other_period.start


def check_follows_output(job: JobConfig, summary: Mapping[str, Any], output_directory: str) -> None:
    """Raise InputError if `job` would replace the OUTPUT of a run that comes after it.

    `summary` is that OUTPUT's summary.json. Runs are ordered by the dates in their ids, and by the
    order in which they were published.
    """
    run_id = job.run_id
    later_id = find_later_run(run_id, summary)
    if not later_id:
        return
    if not job.update:
        remedy = (
            "For a backfill, add --history N or choose another OUTPUT. To replace the live result "
            f"on purpose, give a new run id, such as --run-id {run_id}-again."
        )
    elif run_id in list_run_ids(summary):
        remedy = (
            "Only the latest update can be run again, unless --history keeps the run. To correct "
            "earlier rows, fit all the rows without --update, under a new --run-id."
        )
    else:
        remedy = f"To add rows that arrived late, give a run id such as --run-id {run_id}-late."
    raise InputError(
        f"Nothing was changed: run '{run_id}' comes before run '{later_id}', which was published "
        f"in OUTPUT ({output_directory}) already. {remedy}"
    )


def check_follows_previous(
    job: JobConfig, summary: Mapping[str, Any], previous_directory: str
) -> None:
    """Raise InputError if `--previous`, whose summary.json is `summary`, holds a later run."""
    if later_id := find_later_run(job.run_id, summary):
        cause = f"run '{job.run_id}' comes before run '{later_id}'"
    elif _is_earlier_partition(job.output_partition or {}, get_partition(summary)):
        cause = f"--output-partition is earlier than the partition of run '{summary['run_id']}'"
    else:
        return
    raise InputError(
        f"Nothing was changed: {cause}, which --previous ({previous_directory}) holds. Give the "
        "OUTPUT of an earlier run as --previous. To take only the centers and cluster ids from the "
        f"later run, and compare no rows with it, give --previous {previous_directory}/model."
    )


def list_run_ids(summary: Mapping[str, Any]) -> list[str]:
    """Return the id of the run that wrote `summary`, after those of the runs before it."""
    if "run_id" not in summary:
        return []
    # Outputs of formats 1 and 2 have no `earlier_run_ids`, but their `run_ids` lists every run.
    earlier_ids = summary.get("earlier_run_ids", summary.get("run_ids", []))
    return list(dict.fromkeys([*earlier_ids, summary["run_id"]]))


def get_partition(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the `--output-partition` of the run that wrote `summary`."""
    return dict(get_setting(summary, "output_partition") or {})


def has_partition(summary: Mapping[str, Any], partition: Mapping[str, str]) -> bool:
    """Whether `partition` is that of the run that wrote `summary`. Keys ignore case."""
    stored_partition = _convert_keys_to_lowercase(get_partition(summary))
    return stored_partition == _convert_keys_to_lowercase(partition)


def _convert_keys_to_lowercase(partition: Mapping[str, str]) -> dict[str, str]:
    return {key.lower(): value for key, value in partition.items()}


def _is_earlier_partition(partition: Mapping[str, str], other_partition: Mapping[str, str]) -> bool:
    """Whether two table partitions differ only in a date, and that of `partition` is earlier."""
    values = _convert_keys_to_lowercase(partition)
    other_values = _convert_keys_to_lowercase(other_partition)
    if not values or values.keys() != other_values.keys():
        return False
    # Joined in this order, year=2027, month=01 and day=03 are one ISO date.
    keys = sorted(values, key=lambda key: ("year month day hour".find(key), key))
    return is_earlier_time(
        "-".join(values[key] for key in keys), "-".join(other_values[key] for key in keys)
    )


@lru_cache(maxsize=4096)
def _parse_period(text: str) -> _Period | None:
    """Return the period of the first ISO date in `text`, or None if it is absent or invalid.

    A time without an offset is taken as UTC.
    """
    if not (match := _ISO_TIME.search(text)):
        return None
    offset = timedelta(
        hours=int(match["offset_hours"] or 0), minutes=int(match["offset_minutes"] or 0)
    )
    try:
        start, end = _compute_local_interval(match)
        zone = timezone(-offset if match["sign"] == "-" else offset)
    except ValueError:
        return None
    affixes = (text[: match.start()], text[match.end() :])
    return _Period(start.replace(tzinfo=zone), end.replace(tzinfo=zone), affixes)


def _compute_local_interval(match: re.Match[str]) -> tuple[datetime, datetime]:
    """Return the naive start and end of the week, month, day or instant that _ISO_TIME matched."""
    year = int(match["year"])
    if match["week"]:
        start = datetime.fromisocalendar(year, int(match["week"]), 1)
        return start, start + timedelta(weeks=1)
    if match["only_month"]:
        start = datetime(year, int(match["only_month"]), 1)
        return start, (start + timedelta(days=31)).replace(day=1)
    hour = int(match["hour"] or 0)
    minute = int(match["minute"] or 0)
    start = datetime(year, int(match["month"]), int(match["day"]), hour, minute)
    start += timedelta(seconds=float(match["second"] or 0))
    return start, start + (timedelta(microseconds=1) if match["hour"] else timedelta(days=1))
