"""Which run may follow which, decided from summaries alone."""

import json

import pytest

from sparkkm import InputError
from sparkkm.etl.config import JobConfig
from sparkkm.etl.run_order import (
    check_follows_previous,
    find_later_run,
    is_earlier_time,
    merge_earlier_run_ids,
)
from sparkkm.etl.update_checks import check_keeps_accumulated_rows
from tests.helpers import DATA


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2026-12-31", "2027-01-01"),
        ("20270103", "2027-01-04"),
        ("2027-01", "2027-02"),
        ("2027-W01", "2027-W02"),
        ("2027-01-03", "2027-01-04T00:00"),
        ("2027-01-03 09:00", "2027-01-03T10:00:00"),
        ("2027010309", "2027010310"),
        ("20270103T090000Z", "20270103T090001Z"),
        ("2027-01-03T10:00+02:00", "2027-01-03T09:00Z"),
        ("2027-01-03T10:00Z", "2027-01-03T06:00-0500"),
        ("2027-01-03T10:00:00.1", "2027-01-03T10:00:00.25"),
        ("scheduled__2027-01-03T00:00:00+00:00", "scheduled__2027-01-04T00:00:00+00:00"),
        ("eu-2027-01-03.a", "eu-2027-01-04.a"),
    ],
)
def test_is_earlier_time_of_iso_forms_follows_the_calendar(earlier, later):
    assert is_earlier_time(earlier, later)
    assert not is_earlier_time(later, earlier)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2027-01-03", "2027-01-03T10:00"),
        ("2027-01-03-again", "2027-01-04"),
        ("eu-2027-01-03", "us-2027-01-04"),
        ("2027-02-30", "2027-03-04"),
        ("9", "10"),
        ("20270107T230046Z-5286fe", "2027-01-02"),
    ],
)
def test_is_earlier_time_of_unrelated_ids_is_false_both_ways(first, second):
    assert not is_earlier_time(first, second)
    assert not is_earlier_time(second, first)


@pytest.mark.parametrize(
    ("run_id", "expected"),
    [
        (None, None),
        ("fix", None),
        ("new", None),
        ("2027-01-05", None),
        ("monday", "fix"),
        ("2027-01-04", "fix"),
        ("2027-01-03", "2027-01-04"),
    ],
)
def test_find_later_run_after_mixed_ids_names_it(run_id, expected):
    summary = {"run_id": "fix", "earlier_run_ids": ["monday", "2027-01-04"], "run_ids": ["fix"]}
    assert find_later_run(run_id, summary) == expected


def test_merge_earlier_run_ids_of_released_outputs_keeps_all_that_came_before():
    first, second = (
        json.loads((DATA / "outputs" / name / "summary.json").read_text())
        for name in ("1", "2/refit")
    )
    expected = ["release", "2027-01-01", "2027-01-02"]
    assert merge_earlier_run_ids("2027-01-03", [first, second, {}]) == expected
    assert merge_earlier_run_ids("2027-01-02", [first, second]) == expected[:2]
    assert merge_earlier_run_ids("2026-12-24", [first, second]) == expected[:1]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"day": "2027-01-03"}, {"DAY": "2027-01-04"}),
        (
            {"day": "31", "month": "01", "year": "2027"},
            {"day": "01", "month": "02", "year": "2027"},
        ),
        ({"day": "2027-01-03", "region": "eu"}, {"day": "2027-01-04", "region": "eu"}),
    ],
)
def test_check_follows_previous_with_earlier_partition_raises(earlier, later):
    def check_partition(partition, previous_partition):
        summary = {"run_id": "generated", "settings": {"output_partition": previous_partition}}
        check_follows_previous(JobConfig(output_partition=partition), summary, "out")

    check_partition(later, earlier)
    with pytest.raises(InputError, match="--output-partition is earlier"):
        check_partition(earlier, later)


def test_check_keeps_accumulated_rows_below_nine_tenths_raises_unless_intended():
    job = JobConfig(run_id="3")
    summary = {"settings": {"update": True}, "sizes": [1500, 500], "run_ids": ["1", "2"]}
    with pytest.raises(InputError, match=r"accumulated 2,000 rows.* only the 1,799"):
        check_keeps_accumulated_rows(job, 1799, summary, "out")
    check_keeps_accumulated_rows(job, 1800, summary, "out")
    check_keeps_accumulated_rows(JobConfig(run_id="3", allow_shrink=True), 50, summary, "out")
    check_keeps_accumulated_rows(job, 50, summary | {"settings": {"update": False}}, "out")
    check_keeps_accumulated_rows(job, 50, summary | {"run_ids": ["3"]}, "out")
