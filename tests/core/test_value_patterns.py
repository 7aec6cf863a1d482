"""The classification of text values by syntax."""

import pyarrow as pa
import pytest

from sparkkm.core.preprocessing.value_patterns import ValuePattern, classify_values

_ASCII_PATTERNS = {
    "-12": ValuePattern.INTEGER,
    "1 250": ValuePattern.INTEGER,
    "1.250": ValuePattern.AMBIGUOUS_POINT,
    "1,234.5": ValuePattern.DECIMAL_POINT,
    "$12": ValuePattern.AMOUNT,
    "12 km/h": ValuePattern.AMOUNT,
    "3 MARCH 2020": ValuePattern.NAMED_MONTH,
    "A12B": ValuePattern.WORD,
    "True": ValuePattern.BOOLEAN,
}


@pytest.mark.parametrize(
    "other_patterns", [{}, {"12 €": ValuePattern.AMOUNT, "\u22125": ValuePattern.INTEGER}]
)
def test_classify_values_with_or_without_non_ascii_text_gives_same_patterns(other_patterns):
    expected = _ASCII_PATTERNS | other_patterns
    assert classify_values(pa.array(list(expected))).tolist() == list(expected.values())
