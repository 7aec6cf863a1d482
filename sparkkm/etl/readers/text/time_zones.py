"""Time zones by the names that Java, and therefore Spark, gives them."""

import re
from datetime import timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

_MAX_OFFSET = timedelta(hours=18)
_OFFSET_ID = re.compile(
    r"(?:UTC?|GMT)?(?P<sign>[+-])(?:(?P<hours>\d\d?)(?:(?<=\d\d)(?P<colon>:?)(?P<minutes>[0-5]\d)"
    r"(?:(?P=colon)(?P<seconds>[0-5]\d))?)?)",
    re.ASCII,
)
# Those of java.time.ZoneId.SHORT_IDS that mean what they commonly do. Its BST is Bangladesh's.
_SHORT_IDS = {
    "CAT": "Africa/Harare",
    "CST": "America/Chicago",
    "EAT": "Africa/Addis_Ababa",
    "EST": "-05:00",
    "HST": "-10:00",
    "JST": "Asia/Tokyo",
    "MST": "-07:00",
    "PST": "America/Los_Angeles",
}


@cache
def list_region_ids() -> frozenset[str]:
    """Return the IANA names of the time zones, such as Europe/Paris."""
    return frozenset(available_timezones() - {"localtime", "Factory", *_SHORT_IDS})


def find_zone(zone_id: str) -> tzinfo | None:
    """Return the zone that Spark reads `zone_id` as, or None if it is not a valid id."""
    if zone_id in ("Z", "UT", "UTC", "GMT"):
        return timezone.utc
    zone_id = _SHORT_IDS.get(zone_id, zone_id)
    # Spark also accepts one digit for the hours or the minutes of an offset with a colon.
    padded_id = re.sub(r"(?<=[+-])(?=\d:)", "0", zone_id)
    padded_id = re.sub(r"(?<=[+-]\d\d:)(?=\d$)", "0", padded_id)
    if match := _OFFSET_ID.fullmatch(padded_id):
        parts = {name: int(match[name] or 0) for name in ("hours", "minutes", "seconds")}
        offset = timedelta(**parts)
        if offset > _MAX_OFFSET:
            return None
        return timezone(-offset if match["sign"] == "-" else offset)
    return ZoneInfo(zone_id) if zone_id in list_region_ids() else None
