"""Formatting of numbers, timestamps and names for display."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from sparkkm.core.description.profiles import FeatureProfile
from sparkkm.core.preprocessing.columns import TIME
from sparkkm.core.tolerances import COMPARISON_TOLERANCE

MISSING_TEXT = "\N{EN DASH}"
# Timestamps that span more than this are shown as dates.
_MAX_TIME_OF_DAY_SPAN_SECONDS = 5 * 86_400
# A column of integers in this range is formatted as years.
_MIN_YEAR = 1800
_MAX_YEAR = 2200
# In characters: the names in a list together, and each of them.
_MAX_LIST_LENGTH = 600
_MAX_NAME_LENGTH = 80


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` with about `digits` significant digits, but never round its integer part.

    Only magnitudes below 1e-4 or from 1e15 on get an exponent.
    """
    if math.isnan(value):
        return MISSING_TEXT
    if value == 0 or not 1e-4 <= abs(value) < 1e15:
        return f"{value + 0.0:.3g}"
    decimals = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimals if abs(value) >= 1 else decimals - 1}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_timestamp(seconds: float) -> str:
    """Format `seconds` since the epoch as "YYYY-MM-DD HH:MM:SS", in UTC."""
    return str(np.datetime64(round(seconds), "s")).replace("T", " ")  # datetime ends at year 9999


def format_short_timestamp(seconds: float, span_seconds: float) -> str:
    """Format `seconds` since the epoch as a date, with the minute if `span_seconds` is a few days.

    `span_seconds` is the range of the timestamps that are shown together.
    """
    date, _, time = format_timestamp(seconds).partition(" ")
    if span_seconds > _MAX_TIME_OF_DAY_SPAN_SECONDS:
        return date
    return f"{date} {time[:5]}".removesuffix(" 00:00")


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage, which is 0% or 100% only if it is exactly that."""
    if math.isnan(fraction):
        return MISSING_TEXT
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    needs_decimal = 0 < min(fraction, 1 - fraction) < 0.0995
    return f"{fraction:.1%}" if needs_decimal else f"{abs(fraction):.0%}"


def format_profile_value(profile: FeatureProfile, mean: float) -> str:
    """Format a `mean` of the profiled column as a timestamp, percentage, year or plain number."""
    if math.isnan(mean):
        return MISSING_TEXT
    if profile.kind == TIME:
        return format_short_timestamp(mean, profile.max_value - profile.min_value)
    if profile.is_integral and profile.min_value >= 0 and profile.max_value <= 1:
        return format_percentage(mean)
    if profile.is_integral and profile.min_value >= _MIN_YEAR and profile.max_value <= _MAX_YEAR:
        return f"{mean:.0f}"
    if abs(mean) < COMPARISON_TOLERANCE * profile.overall_std:
        return format_number(0)
    # Means that vary little relative to their magnitude need more digits to differ.
    digits = 3 if profile.overall_std > abs(profile.overall_mean) / 20 else 5
    return format_number(mean, digits)


def format_names(names: Sequence[object]) -> str:
    """Return `names` as a comma-separated list, which ends with the count of any that it omits."""
    texts = [truncate_text(str(name), _MAX_NAME_LENGTH) for name in names]
    listed_count = sum(length <= _MAX_LIST_LENGTH for length in accumulate(map(len, texts)))
    text = ", ".join(texts[:listed_count])
    return text if listed_count == len(texts) else f"{text} and {len(texts) - listed_count:,} more"


def truncate_text(text: str, max_length: int = 32) -> str:
    """Return `text`, cut to `max_length` characters with an ellipsis if it is longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
