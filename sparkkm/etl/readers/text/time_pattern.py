"""Compiling Spark's datetime patterns, and its ISO 8601 syntax, to sequences of elements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from sparkkm.errors import InputError

_MAX_DIGITS = 19
_TOKEN = re.compile(r"(?:'[^']*')+|([A-Za-z])\1*|.", re.DOTALL)
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
# The fields that one or two letters read as a number.
_FIELD_BY_LETTER = {
    "M": "month",
    "L": "month",
    "d": "day",
    "H": "hour",
    "k": "hour_from_1",
    "K": "half_day_hour",
    "h": "half_day_hour_from_1",
    "m": "minute",
    "s": "second",
}
# The offsets that one to five of the letters X or x read. Java tries the zero offset first.
_OFFSET_REGEXES = (
    r"[+-]\d\d(?:[0-5]\d)?",
    r"[+-]\d{4}",
    r"[+-]\d\d:\d\d",
    r"[+-]\d{4}(?:[0-5]\d)?",
    r"[+-]\d\d:\d\d(?::[0-5]\d)?",
)
_ZERO_OFFSET_REGEXES = (r"\+00", r"\+0000", r"\+00:00", r"\+0000", r"\+00:00")
_SHORT_GMT_REGEX = r"GMT(?:[+-]\d\d?(?::\d\d){0,2})?"
_FULL_GMT_REGEX = r"GMT(?:[+-]\d\d(?::\d\d){1,2})?"
_ZONE_ID_REGEX = rf"(?:UTC?|GMT)?{_OFFSET_REGEXES[4]}|[A-Z][\w/]*(?:-[A-Z][\w-]*|(?<=/GMT)[+-]\d+)?"


@dataclass(frozen=True)
class Number:
    """Digits that give `field`, after `base` is added.

    Attributes:
        reserved_digits: The digits that it leaves for the fixed-width numbers directly after it.
        signs: The signs that may precede it.
        needs_sign_if_longer: Whether a plus sign marks exactly the numbers over `min_digits`.
    """

    field: str
    min_digits: int
    max_digits: int
    reserved_digits: int = 0
    base: int = 0
    signs: str = ""
    needs_sign_if_longer: bool = False


@dataclass(frozen=True)
class Fraction:
    """The digits of a second after the decimal point."""

    min_digits: int
    max_digits: int


@dataclass(frozen=True)
class Choice:
    """One of `texts`. Its index, counted from 1, gives `field` unless that is None."""

    texts: tuple[str, ...]
    field: str | None = None
    ignores_case: bool = True


@dataclass(frozen=True)
class Zone:
    """A match of `regex` that names a time zone.

    Attributes:
        syntax: "offset", "id" or "name" for those pattern letters, or "iso" for Spark's cast.
    """

    regex: str
    syntax: str


@dataclass(frozen=True)
class OptionalSection:
    """Elements that are all read, or else all skipped."""

    elements: tuple["Element", ...]


Element = Number | Fraction | Choice | Zone | OptionalSection


def compile_pattern(pattern: str | None) -> tuple[Element, ...]:
    """Return the elements of a Spark datetime `pattern`, or those of ISO 8601 if it is None.

    Raises InputError, which names the letters or the character, if `pattern` is not supported.
    """
    if pattern is None:
        return _build_iso_elements()
    tokens = (match[0] for match in _TOKEN.finditer(pattern))
    return _compile_section(tokens, pattern, is_optional=False)


def has_zone_element(elements: tuple[Element, ...]) -> bool:
    """Return whether `elements`, or any optional section in them, reads a time zone."""
    sections = (element for element in elements if isinstance(element, OptionalSection))
    has_zone = any(isinstance(element, Zone) for element in elements)
    return has_zone or any(has_zone_element(section.elements) for section in sections)


def _build_iso_elements() -> tuple[Element, ...]:
    """Return the syntax of Spark's cast to a timestamp, in which the text may end at any field."""
    fraction = OptionalSection((Choice((".",)), Fraction(0, 2 * _MAX_DIGITS)))
    elements: tuple[Element, ...] = (fraction, OptionalSection((Zone(".+", "iso"),)))
    separators_by_field = {"month": "-", "day": "-", "hour": " T", "minute": ":", "second": ":"}
    for field, separators in reversed(separators_by_field.items()):
        separator = Choice(tuple(separators), ignores_case=False)
        elements = (OptionalSection((separator, Number(field, 1, 2), *elements)),)
    return (Number("year", 4, 6, signs="+-"), *elements)


def _compile_section(tokens: Iterator[str], pattern: str, is_optional: bool) -> tuple[Element, ...]:
    """Consume `tokens` to the end of the current section, and return its elements."""
    elements: list[Element] = []
    for token in tokens:
        if token == "]" and is_optional:
            break
        if token == "[":
            elements.append(OptionalSection(_compile_section(tokens, pattern, is_optional=True)))
        elif element := _compile_token(token):
            elements.append(element)
        else:
            raise InputError(
                f"sparkkm cannot use this --date-format: {token} in {pattern} is not supported. "
                "Put literal text in single quotes. One example is d/M/yyyy."
            )
    return tuple(
        _reserve_digits(element, elements[index + 1 :]) for index, element in enumerate(elements)
    )


def _reserve_digits(element: Element, following: list[Element]) -> Element:
    """Return `element`, which leaves digits if only fixed-width numbers adjoin it, as in yyyyMM."""
    if not isinstance(element, Number):
        return element
    adjacent = takewhile(_is_adjacent_number, following)
    widths = [
        (number.min_digits, number.max_digits)
        for number in adjacent
        if isinstance(number, Number | Fraction)
    ]
    if any(min_digits != max_digits for min_digits, max_digits in widths):
        return element
    return replace(element, reserved_digits=sum(min_digits for min_digits, _ in widths))


def _is_adjacent_number(element: Element) -> bool:
    return isinstance(element, Number) or element == Fraction(1, 1)


def _compile_token(token: str) -> Element | None:
    """Return the element of a literal or of a run of one letter, or None if it is unsupported."""
    letter, count = token[0], len(token)
    if letter == "'":
        return Choice((token[1:-1].replace("''", "'") or "'",)) if count > 1 else None
    if not (letter.isascii() and letter.isalpha()):
        return None if letter in "]{}#" else Choice((token,))
    if letter in "ML" and count in (3, 4):
        return Choice(tuple(name[:3] if count == 3 else name for name in _MONTH_NAMES), "month")
    if token == "a":
        return Choice(("am", "pm"), "half_day")
    return _compile_number(letter, count) or _compile_zone(letter, count)


def _compile_number(letter: str, count: int) -> Number | Fraction | None:
    """Return the element of `count` times `letter` if that is a number, or else None."""
    if letter == "y" and count == 2:
        return Number("year", 2, 2, base=2000)
    if letter == "y" and count <= 6:
        signs = "+-" if count >= 4 else "-"
        return Number("year", count, _MAX_DIGITS, signs=signs, needs_sign_if_longer=count >= 4)
    if letter in _FIELD_BY_LETTER and count <= 2:
        return Number(_FIELD_BY_LETTER[letter], count, _MAX_DIGITS if count == 1 else 2)
    if letter == "D" and count <= 3:
        return Number("day_of_year", count, _MAX_DIGITS if count == 1 else 3)
    return Fraction(1, count) if letter == "S" and count <= 9 else None


def _compile_zone(letter: str, count: int) -> Zone | None:
    """Return the element of `count` times `letter` if that is a time zone, or else None."""
    token = letter * count
    token = {"Z": "xx", "ZZ": "xx", "ZZZ": "xx", "ZZZZ": "OOOO", "ZZZZZ": "XXXXX"}.get(token, token)
    if token[0] in "Xx" and len(token) <= len(_OFFSET_REGEXES):
        zero_regex = "Z" if token[0] == "X" else _ZERO_OFFSET_REGEXES[len(token) - 1]
        return Zone(f"{zero_regex}|{_OFFSET_REGEXES[len(token) - 1]}", "offset")
    if token in ("O", "OOOO"):
        return Zone(_SHORT_GMT_REGEX if token == "O" else _FULL_GMT_REGEX, "offset")
    if token in ("VV", "z", "zz", "zzz"):
        return Zone(_ZONE_ID_REGEX, "id" if token == "VV" else "name")
    return None
