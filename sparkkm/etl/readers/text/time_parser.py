"""Reading an array of texts by the elements of a datetime pattern, as Spark reads each one.

Java's parser is greedy and never backtracks, which a regular expression cannot express. Here each
element instead advances a cursor in all the texts at once.
"""

import re
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkkm.core.kernels.arrays import Bools, Ints
from sparkkm.core.preprocessing.times import localize_seconds
from sparkkm.etl.readers.text.time_pattern import (
    Choice,
    Element,
    Fraction,
    Number,
    OptionalSection,
    Zone,
    compile_pattern,
)
from sparkkm.etl.readers.text.time_zones import find_zone, list_region_ids

_UNSET = np.iinfo(np.int64).min
# No valid UTF-8 has this byte, so it ends each text without matching any element.
_TERMINATOR = b"\xff"
# Numbers saturate here, above the range of every field.
_MAX_NUMBER = 10**10
_FRACTION_DIGITS = 9
# Dates and weekdays repeat every 400 years.
_CYCLE_SECONDS = 146_097 * 86_400
# What Spark's cast trims: white space and control characters.
_ISO_PADDING = "".join(map(chr, [*range(33), 127]))
_RANGE_BY_FIELD = {
    "year": (-290_000, 290_000),  # microseconds since 1970 fit in 64 bits
    "month": (1, 12),
    "day": (1, 31),
    "day_of_year": (1, 366),
    "hour": (0, 23),
    "hour_from_1": (1, 24),
    "half_day_hour": (0, 11),
    "half_day_hour_from_1": (1, 12),
    "minute": (0, 59),
    "second": (0, 59),
}
# The abbreviations that the pattern letter z reads. Each names a region, whatever the season.
# Ambiguous ones are unreadable: Java takes BST for Bougainville, and IST for Abidjan.
_REGION_BY_ABBREVIATION = {
    abbreviation: region
    for region, abbreviations in {
        "America/New_York": "EST EDT ET",
        "America/Chicago": "CST CDT CT",
        "America/Denver": "MST MDT",
        "America/Los_Angeles": "PST PDT PT",
        "America/Juneau": "AKST AKDT",
        "America/Halifax": "AST ADT",
        "America/St_Johns": "NST NDT",
        "America/Sao_Paulo": "BRT",
        "Pacific/Honolulu": "HST",
        "Pacific/Auckland": "NZST NZDT",
        "Atlantic/Canary": "WET WEST",
        "Europe/Paris": "CET CEST",
        "Europe/Bucharest": "EET EEST",
        "Europe/Moscow": "MSK",
        "Africa/Johannesburg": "SAST",
        "Africa/Lagos": "WAT",
        "Africa/Maputo": "CAT",
        "Africa/Nairobi": "EAT",
        "Asia/Karachi": "PKT",
        "Asia/Bangkok": "ICT",
        "Asia/Jakarta": "WIB",
        "Asia/Singapore": "SGT",
        "Asia/Hong_Kong": "HKT",
        "Asia/Seoul": "KST",
        "Asia/Tokyo": "JST",
        "Australia/Perth": "AWST",
        "Australia/Sydney": "AEST AEDT",
    }.items()
    for abbreviation in abbreviations.split()
}


@dataclass(frozen=True)
class ParsedTimes:
    """The times in some texts. The other arrays are arbitrary where `is_valid` is false.

    Attributes:
        wall_clock_seconds: The seconds since 1970 that the date and the time of day show.
        nanoseconds: The fraction of a second.
        zone_indices: The index in `zones` of each text's time zone, or -1 if it names none.
    """

    is_valid: Bools
    wall_clock_seconds: Ints
    nanoseconds: Ints
    zone_indices: Ints
    zones: list[tzinfo]

    @property
    def has_zone(self) -> bool:
        """Whether any valid time names a time zone."""
        return bool((self.is_valid & (self.zone_indices >= 0)).any())

    def compute_epoch_seconds(self, default_zone: tzinfo) -> Ints:
        """Return the instants in seconds since 1970. A time without a zone is in `default_zone`."""
        # Python has no year after 9999, so far times use the offsets of an earlier calendar cycle.
        shifts = (self.wall_clock_seconds // _CYCLE_SECONDS - 1).clip(0) * _CYCLE_SECONDS
        seconds = (self.wall_clock_seconds - shifts).astype(np.float64)
        for index, zone in enumerate([default_zone, *self.zones], start=-1):
            is_in_zone = self.is_valid & (self.zone_indices == index)
            if is_in_zone.any():
                seconds[is_in_zone] = localize_seconds(seconds[is_in_zone], zone)
        return np.asarray(seconds.astype(np.int64) + shifts)


def parse_times(texts: pa.Array, pattern: str | None) -> ParsedTimes:
    """Parse `texts` by the Spark datetime `pattern`, or as ISO 8601 if that is None."""
    if pattern is None:
        texts = pc.ascii_trim(texts, _ISO_PADDING)
    cursor = _Cursor.from_texts(texts)
    cursor.read_elements(compile_pattern(pattern))
    cursor.is_valid &= cursor.positions == cursor.ends
    for field, (minimum, maximum) in _RANGE_BY_FIELD.items():
        if field in cursor.fields:
            values = cursor.get_field(field, minimum)
            cursor.is_valid &= (minimum <= values) & (values <= maximum)
    seconds = _resolve_days(cursor) * 86_400 + _resolve_hours(cursor) * 3600
    seconds += cursor.get_field("minute", 0) * 60 + cursor.get_field("second", 0)
    return ParsedTimes(
        cursor.is_valid,
        np.where(cursor.is_valid, seconds, 0),
        cursor.get_field("nanosecond", 0),
        cursor.get_field("zone", cursor.get_field("offset", -1)),
        list(cursor.index_by_zone),
    )


@dataclass
class _Cursor:
    """A position in each of some texts, and the fields that were read before it.

    Attributes:
        data: The bytes of all the texts, each followed by `_TERMINATOR`.
        ends: The index in `data` of each text's terminator.
        is_valid: Whether each text has matched all the elements so far.
        fields: The values by field name, with `_UNSET` for a text that lacks the field.
        index_by_zone: The time zones that the fields "zone" and "offset" refer to.
    """

    data: NDArray[np.uint8]
    positions: Ints
    ends: Ints
    is_valid: Bools
    fields: dict[str, Ints]
    index_by_zone: dict[tzinfo, int]

    @staticmethod
    def from_texts(texts: pa.Array) -> "_Cursor":
        """Return a cursor at the start of each of `texts`. A null text is invalid."""
        binary = texts.cast(pa.binary()).fill_null(b"")
        terminated = pc.binary_join_element_wise(binary, b"", _TERMINATOR)
        lengths = pc.binary_length(terminated).to_numpy().astype(np.int64)
        ends = np.cumsum(lengths) - 1
        data = np.frombuffer(terminated.buffers()[2], np.uint8)
        return _Cursor(data, ends + 1 - lengths, ends, texts.is_valid().to_numpy(False), {}, {})

    def get_field(self, field: str, default: int | Ints) -> Ints:
        """Return the values of `field`, with `default` for the texts that lack it."""
        values = self.fields.get(field)
        if values is None:
            return np.broadcast_to(default, len(self.ends))
        return np.where(values == _UNSET, default, values)

    def has_field(self, field: str) -> Bools:
        """Return which texts have `field`."""
        return np.asarray(self.get_field(field, _UNSET) != _UNSET)

    def set_field(self, field: str, values: Ints) -> None:
        """Set `field` where `values` is not `_UNSET`. A conflict makes a text invalid."""
        if field in self.fields:
            merged = self.get_field(field, values)
            self.is_valid &= (merged == values) | (values == _UNSET)
            values = merged
        self.fields[field] = values

    def read_elements(self, elements: tuple[Element, ...]) -> None:
        """Advance over `elements`, and mark the texts that do not match them as invalid."""
        for element in elements:
            if not self.is_valid.any():
                return
            match element:
                case Number():
                    self._read_number(element)
                case Fraction():
                    self._read_fraction(element)
                case Choice():
                    self._read_choice(element)
                case Zone():
                    self._read_zone(element)
                case OptionalSection():
                    self._read_optional_section(element)

    def _peek_bytes(self, distance: int) -> NDArray[np.uint8]:
        return self.data.take(self.positions + distance, mode="clip")

    def _peek_digits(self, max_count: int) -> tuple[list[NDArray[np.uint8]], Ints]:
        """Return an array for each of the next digits, and how many of them each text has."""
        digits = []
        counts = np.zeros(len(self.ends), np.uint8)
        is_digit = self.is_valid.copy()
        for distance in range(max_count):
            digit = self._peek_bytes(distance) - np.uint8(ord("0"))
            is_digit &= digit < 10
            if not is_digit.any():
                break
            digits.append(digit)
            counts += is_digit
        return digits, counts.astype(np.int64)

    def _read_number(self, number: Number) -> None:
        is_negative = is_positive = np.zeros(len(self.ends), bool)
        if number.signs:
            is_negative = self._peek_bytes(0) == ord("-")
            is_positive = (self._peek_bytes(0) == ord("+")) & ("+" in number.signs)
            self.positions = self.positions + (is_negative | is_positive)
        digits, counts = self._peek_digits(number.max_digits + number.reserved_digits)
        self.is_valid &= counts >= number.min_digits
        if number.reserved_digits:
            counts = np.minimum(counts, (counts - number.reserved_digits).clip(number.min_digits))
        values = np.zeros(len(self.ends), np.int64)
        for index, digit in enumerate(digits):
            values = np.where(index < counts, np.minimum(values * 10 + digit, _MAX_NUMBER), values)
        if number.needs_sign_if_longer:
            self.is_valid &= is_negative | (is_positive == (counts > number.min_digits))
        self.positions = self.positions + counts
        self.set_field(number.field, np.where(is_negative, -values, values + number.base))

    def _read_fraction(self, fraction: Fraction) -> None:
        digits, counts = self._peek_digits(fraction.max_digits)
        self.is_valid &= counts >= fraction.min_digits
        nanoseconds = np.zeros(len(self.ends), np.int64)
        for index, digit in enumerate(digits[:_FRACTION_DIGITS]):
            digit_values = digit.astype(np.int64) * 10 ** (_FRACTION_DIGITS - 1 - index)
            nanoseconds += digit_values * (index < counts)
        self.positions = self.positions + counts
        self.set_field("nanosecond", nanoseconds)

    def _read_choice(self, choice: Choice) -> None:
        peek_bytes = cache(self._peek_bytes)
        lengths = np.zeros(len(self.ends), np.int64)
        values = np.zeros(len(self.ends), np.int64)
        for value, text in enumerate(map(str.encode, choice.texts), start=1):
            is_match = self.is_valid.copy()
            cases = (text.lower(), text.upper()) if choice.ignores_case else (text, text)
            for distance, (lower, upper) in enumerate(zip(*cases, strict=True)):
                is_match &= (peek_bytes(distance) == lower) | (peek_bytes(distance) == upper)
            lengths[is_match] = len(text)
            values[is_match] = value
        self.is_valid &= values > 0
        self.positions = self.positions + lengths
        if choice.field:
            self.set_field(choice.field, values)

    def _read_zone(self, element: Zone) -> None:
        """Read a time zone once for each distinct suffix of a text, of which there are few."""
        starts = np.where(self.is_valid, self.positions, self.ends)
        offsets = np.column_stack([starts, self.ends]).ravel()
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.data)]
        segments = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        suffixes = segments.take(np.arange(0, len(segments), 2)).dictionary_encode()
        matches = [self._match_zone(element, suffix) for suffix in suffixes.dictionary.to_pylist()]
        lengths, zone_indices = np.array(matches).T[:, suffixes.indices.to_numpy()]
        self.is_valid &= lengths > 0
        self.positions = self.positions + lengths
        self.set_field("offset" if element.syntax == "offset" else "zone", zone_indices)

    def _match_zone(self, element: Zone, suffix: bytes) -> tuple[int, int]:
        """Return the length and the index of the zone at the start of `suffix`, or zeros."""
        match = re.match(element.regex.encode(), suffix, re.IGNORECASE | re.DOTALL)
        zone = _resolve_zone(match[0].decode("latin-1"), element.syntax) if match else None
        if match is None or zone is None:
            return 0, 0
        return match.end(), self.index_by_zone.setdefault(zone, len(self.index_by_zone))

    def _read_optional_section(self, section: OptionalSection) -> None:
        attempt = replace(self, is_valid=self.is_valid.copy(), fields=dict(self.fields))
        attempt.read_elements(section.elements)
        if np.array_equal(attempt.is_valid, self.is_valid):
            self.positions, self.fields = attempt.positions, attempt.fields
            return
        self.positions = np.where(attempt.is_valid, attempt.positions, self.positions)
        for field, values in attempt.fields.items():
            earlier_values = self.fields.get(field, _UNSET)
            if values is not earlier_values:
                self.fields[field] = np.where(attempt.is_valid, values, earlier_values)


def _resolve_zone(text: str, syntax: str) -> tzinfo | None:
    """Return the zone that `text` names in the `syntax` of a `Zone`, or None."""
    if syntax == "iso":
        return find_zone(text.strip(_ISO_PADDING))
    text = text.upper()
    if syntax == "name" and text in _REGION_BY_ABBREVIATION:
        return find_zone(_REGION_BY_ABBREVIATION[text])
    if re.fullmatch(r"Z|(UTC?|GMT)?([+-][\d:]+)?", text):
        return find_zone(text)
    return find_zone(_index_region_ids().get(text, ""))


@cache
def _index_region_ids() -> dict[str, str]:
    """Return the IANA names of the time zones by their upper case."""
    return {region_id.upper(): region_id for region_id in list_region_ids()}


def _resolve_days(cursor: _Cursor) -> Ints:
    """Return the dates as days since 1970, and mark the impossible ones as invalid."""
    years = np.where(cursor.is_valid, cursor.get_field("year", 1970), 1970)
    january = (years - 1970) * 12
    if "day_of_year" in cursor.fields:
        has_day_of_year = cursor.has_field("day_of_year")
        days = _count_days(january) + cursor.get_field("day_of_year", 1) - 1
        months = days.view("M8[D]").astype("M8[M]").view(np.int64)
        cursor.set_field("month", np.where(has_day_of_year, months - january + 1, _UNSET))
        cursor.set_field("day", np.where(has_day_of_year, days - _count_days(months) + 1, _UNSET))
        cursor.is_valid &= months < january + 12
    months = january + cursor.get_field("month", 1) - 1
    days = _count_days(months) + cursor.get_field("day", 1) - 1
    cursor.is_valid &= days < _count_days(months + 1)
    return days


def _count_days(months: Ints) -> Ints:
    """Return the days from 1970 to the start of each of `months`, which also count from 1970."""
    return months.view("M8[M]").astype("M8[D]").view(np.int64)


def _resolve_hours(cursor: _Cursor) -> Ints:
    """Return the hours of the day, and mark the texts whose hour fields conflict as invalid."""
    for field, period in (("hour", 24), ("half_day_hour", 12)):
        if (values := cursor.fields.get(f"{field}_from_1")) is not None:
            cursor.set_field(field, np.where(values == _UNSET, _UNSET, values % period))
    if cursor.fields.keys() & {"half_day", "half_day_hour"}:
        has_hour = cursor.has_field("hour")
        half_days, hours = np.divmod(cursor.get_field("hour", 0), 12)
        cursor.set_field("half_day", np.where(has_hour, half_days + 1, _UNSET))
        cursor.set_field("half_day_hour", np.where(has_hour, hours, _UNSET))
        return (cursor.get_field("half_day", 1) - 1) * 12 + cursor.get_field("half_day_hour", 0)
    return cursor.get_field("hour", 0)
