"""Conversion of times to seconds since 1970, without reading the machine's time zone.

A naive time is converted as if its wall-clock reading were UTC, and an instant from the epoch.
"""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa

from sparkkm.core.kernels.arrays import Floats
from sparkkm.core.preprocessing.vectors import to_float_array
from sparkkm.errors import InputError

_SECONDS_PER_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)
# The range in which `datetime` can look up an offset.
_MIN_SECONDS = (datetime(1, 1, 3) - _EPOCH).total_seconds()
_MAX_SECONDS = (datetime(9999, 12, 29) - _EPOCH).total_seconds()
# Java's forms of a fixed offset, such as Z, +02:00 and GMT+2.
_FIXED_OFFSET = re.compile(r"(?:Z|UTC?|GMT)?(?:([+-])(\d\d?)(?::?(\d\d))?(?::?(\d\d))?)?")


@cache
def parse_time_zone(name: str | None) -> tzinfo:
    """Return the zone whose IANA name or fixed offset is `name`. None is UTC."""
    if match := _FIXED_OFFSET.fullmatch(name or ""):
        hours, minutes, seconds = (int(part or 0) for part in match.groups()[1:])
        offset = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(str(name))
    except (ZoneInfoNotFoundError, ValueError):
        raise InputError(
            f"A time without a zone is read in the fit's time zone, '{name}', which is not an IANA "
            "name. Pass times with a zone, or fit in a zone such as 'America/Los_Angeles'."
        ) from None


def convert_to_seconds(times: pa.Array) -> Floats:
    """Return the dates or timestamps `times` as seconds since 1970, with NaN for null."""
    if pa.types.is_date32(times.type):
        return to_float_array(times.cast(pa.int32())) * _SECONDS_PER_DAY
    microseconds = times.cast(pa.timestamp("us", times.type.tz), safe=False)
    return to_float_array(microseconds.cast(pa.int64())) / 1e6


def get_utc_offset(wall_clock_seconds: float, zone: tzinfo) -> float:
    """Return the UTC offset of `zone`, in seconds, when its clocks show `wall_clock_seconds`.

    A time that a transition repeats or skips gets the offset before the transition, as in Spark.
    """
    seconds = min(max(wall_clock_seconds, _MIN_SECONDS), _MAX_SECONDS)
    offset = zone.utcoffset(_EPOCH + timedelta(seconds=seconds // 1))
    return offset.total_seconds() if offset else 0.0


def localize_seconds(wall_clock_seconds: Floats, zone: tzinfo) -> Floats:
    """Return the instants, in seconds since 1970, at which `zone` shows `wall_clock_seconds`."""
    if isinstance(zone, timezone):
        return wall_clock_seconds - get_utc_offset(0, zone)
    # Arrow's and pandas' own conversions ignore daylight saving time after 2037.
    days = np.floor(np.nan_to_num(wall_clock_seconds) / _SECONDS_PER_DAY)
    distinct_days, day_indices = np.unique(days, return_inverse=True)
    day_starts = (distinct_days * _SECONDS_PER_DAY).tolist()
    start_offsets = np.array([get_utc_offset(start, zone) for start in day_starts])
    end_offsets = np.array([get_utc_offset(start + _SECONDS_PER_DAY, zone) for start in day_starts])
    offsets = start_offsets[day_indices]
    has_transition = (start_offsets != end_offsets)[day_indices] & ~np.isnan(wall_clock_seconds)
    offsets[has_transition] = [
        get_utc_offset(seconds, zone) for seconds in wall_clock_seconds[has_transition].tolist()
    ]
    return np.asarray(wall_clock_seconds - offsets)
