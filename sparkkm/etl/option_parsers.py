"""Parsers that convert the value of an option, from a flag or a job file, to its Python type.

Like the parsers in `sparkkm.params`, they raise TypeError with the reason for an invalid value.
`ParamDefinition.validate_value` adds the name of the option.
"""

import csv
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sparkkm import params
from sparkkm.errors import InputError
from sparkkm.etl.readers.text.time_pattern import compile_pattern
from sparkkm.params import ParamDefinition

_DELIMITER_ALIASES = {"tab": "\t", "\\t": "\t", " ": "spaces"}


def parse_option_value(option: ParamDefinition, value: Any, label: str) -> Any:
    """Return the validated `value` of `option`. A flag's string is first converted to its type.

    `label` identifies the flag or the job file entry in the InputError for an invalid value.
    """
    if isinstance(value, str) and (decoder := _STRING_DECODERS.get(option.parser)):
        try:
            value = decoder.decode(value)
        except (ValueError, KeyError):
            raise InputError(f"{label} needs {decoder.expected}, not '{value}'.") from None
    return option.validate_value(value, label)


def parse_key_values(value: Any) -> dict[str, str]:
    """Flatten a mapping to strings. TOML nests `a.b = 1`, but Spark expects the one key `a.b`."""
    if not isinstance(value, Mapping):
        raise TypeError("it must be a table of keys and values")
    flattened: dict[str, str] = {}
    for key, item in value.items():
        if isinstance(item, Mapping):
            nested = parse_key_values(item)
            flattened |= {f"{key}.{nested_key}": nested[nested_key] for nested_key in nested}
        else:
            flattened[key] = str(item).lower() if isinstance(item, bool) else str(item)
    return flattened


def parse_cluster_names(value: Any) -> dict[int, str]:
    """Return the names of `--name ID=NAME` by cluster id."""
    names = parse_key_values(value)
    for key in names:
        if not key.isdecimal():
            raise TypeError(f"the key '{key}' is not a cluster id, as 2 is in 2=Regulars")
    return {int(key): name for key, name in names.items()}


def parse_feature_weights(value: Any) -> dict[str, float]:
    """Return the weights of `--feature-weight COLUMN=WEIGHT` by column name."""
    try:
        weights = {name: float(weight) for name, weight in parse_key_values(value).items()}
    except ValueError:
        raise TypeError("each weight must be a number, as in spend=2") from None
    return params.parse_feature_weights(weights)


def parse_category_orders(value: Any) -> dict[str, list[str]]:
    """Return each ordinal column's levels, given as a comma-separated string or as a list."""
    if isinstance(value, Mapping):
        value = {
            name: _split_names(levels) if isinstance(levels, str) else levels
            for name, levels in value.items()
        }
    return params.parse_category_orders(value)


def parse_repeated_values(value: Any) -> list[str]:
    """Return the values of a repeatable flag as strings. A job file may give a single value."""
    return params.parse_ids(value if isinstance(value, list) else [value])


def parse_k_values(value: Any) -> list[int]:
    """Return the cluster counts of `--k`: an integer, a list, or an inclusive range like 2..12."""
    if not isinstance(value, str):
        return [params.parse_integer(k) for k in (value if isinstance(value, list) else [value])]
    if match := re.fullmatch(r"(\d{1,6})\.\.(\d{1,6})", value):
        first, last = map(int, match.groups())
        if first > last:
            raise TypeError(f"the range {value} starts above its end")
        return list(range(first, last + 1))
    if not re.fullmatch(r"-?\d+(,\d+)*", value):
        raise TypeError(f"'{value}' is not an integer (4), a range (2..12) or a list (10,20,50)")
    return [int(k) for k in value.split(",")]


def parse_delimiter(value: Any) -> str:
    """Return the delimiter character, or "spaces" for fields separated by runs of spaces."""
    name = params.parse_string(value)
    delimiter = _DELIMITER_ALIASES.get(name, name)
    if delimiter != "spaces" and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise TypeError(f"it must be one character, 'tab' or 'spaces', not '{delimiter}'")
    return delimiter


def parse_date_format(value: Any) -> str:
    """Return a Spark datetime pattern, rejecting strftime codes and letters in the wrong case.

    Spark would read the `mm` of `dd/mm/yyyy` as minutes, and put every date in January.
    """
    pattern = params.parse_string(value)
    letters = set(re.sub("'[^']*'", "", pattern))
    has_day_without_month = "d" in letters and not letters & set("ML")
    if letters & set("%Y") or has_day_without_month or {"D", "M"} <= letters:
        raise TypeError(
            f"'{pattern}' is not a Spark date pattern, where d is the day, M the month and y the "
            "year"
        )
    compile_pattern(pattern)
    return pattern


def parse_condition_option(value: Any) -> str:
    """Return a SQL condition. A blank one, as from an unset shell variable, is rejected."""
    condition = params.parse_string(value)
    if not condition.strip():
        raise TypeError("it must be a SQL condition, such as amount > 0")
    return condition


def parse_source_format(value: Any) -> str:
    """Return the name of a Spark data source: in lower case, unless it is a class name."""
    name = params.parse_string(value)
    return name if "." in name else name.lower()


# Options with these parsers are KEY=VALUE pairs. Their flags add to the job file's pairs.
KEY_VALUE_PARSERS = (
    parse_key_values,
    parse_cluster_names,
    parse_feature_weights,
    parse_category_orders,
)


def _decode_boolean(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def _split_ids(text: str) -> list[str]:
    return next(csv.reader([text]))


class _StringDecoder(NamedTuple):
    """Converts a flag's string to the type that a parser accepts."""

    decode: Callable[[str], Any]
    # The valid strings, as an error message describes them.
    expected: str


_STRING_DECODERS: dict[Callable[[Any], Any], _StringDecoder] = {
    params.parse_integer: _StringDecoder(int, "an integer"),
    params.parse_number: _StringDecoder(float, "a number"),
    params.parse_boolean: _StringDecoder(_decode_boolean, "a boolean"),
    params.parse_column_names: _StringDecoder(_split_names, "comma-separated names"),
    params.parse_ids: _StringDecoder(_split_ids, "comma-separated ids"),
    params.parse_points: _StringDecoder(json.loads, "a JSON list of centers"),
}
