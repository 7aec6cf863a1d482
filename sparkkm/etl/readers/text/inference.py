"""Inferring a text column's kind, decimal mark and date pattern from its profile of all rows."""

from collections.abc import Collection, Iterable, Mapping

from sparkkm.core.preprocessing.columns import CATEGORY, NUMBER, TIME
from sparkkm.core.preprocessing.value_patterns import (
    NUMBER_PATTERNS,
    QUANTITY_PATTERNS,
    TIME_PATTERNS,
    ValuePattern,
    is_non_null_pattern,
)
from sparkkm.errors import InputError
from sparkkm.etl.readers.text.notation import NOT_FLOAT64, NOT_INT64, SYMBOL, ZERO_PADDED
from sparkkm.etl.readers.text.profiles import ColumnProfiles, PatternStats

# The statistics of one column, by ValuePattern or by a flag of `notation`.
ColumnProfile = Mapping[int, PatternStats]

_UNAMBIGUOUS_PATTERNS = {".": ValuePattern.DECIMAL_POINT, ",": ValuePattern.DECIMAL_COMMA}
_AMBIGUOUS_PATTERNS = (ValuePattern.AMBIGUOUS_COMMA, ValuePattern.AMBIGUOUS_POINT)
_OPTIONAL_SECONDS = "[:ss[.SSSSSS]]"


def count_values(profile: ColumnProfile, patterns: Collection[int]) -> int:
    """Return how many values of a column are of the kinds `patterns`, such as integer or date."""
    return sum(stats.value_count for pattern, stats in profile.items() if pattern in patterns)


def _collect_examples(profile: ColumnProfile, patterns: Collection[int]) -> set[str]:
    """Return a column's first and last text, in sort order, of each kind of value in `patterns`."""
    return {
        text
        for pattern, stats in profile.items()
        if pattern in patterns
        for text in (stats.min_text, stats.max_text)
    }


def infer_kind(profile: ColumnProfile) -> str:
    """Return a column's kind, TIME, NUMBER or CATEGORY, from its counts by kind of value.

    It is TIME or NUMBER if at least half of the non-null values are such, or if varied numbers or
    times occur with only one distinct word. Booleans, or no values at all, give NUMBER.
    """
    value_count = count_values(profile, list(filter(is_non_null_pattern, profile)))
    if 2 * count_values(profile, TIME_PATTERNS) >= value_count > 0:
        return TIME
    is_boolean = count_values(profile, [ValuePattern.BOOLEAN]) == value_count
    if is_boolean or 2 * count_values(profile, QUANTITY_PATTERNS) >= value_count:
        return NUMBER
    # However frequent, a single word among varied numbers or times stands for a missing one.
    words = _collect_examples(profile, (ValuePattern.WORD, ValuePattern.BOOLEAN))
    for kind, patterns in ((NUMBER, QUANTITY_PATTERNS), (TIME, TIME_PATTERNS)):
        if len(words) == 1 < len(_collect_examples(profile, patterns)):
            return kind
    return CATEGORY


def find_null_tokens(profiles: ColumnProfiles) -> frozenset[str]:
    """Return the words, such as NA, that mark missing values in any numeric or time column."""
    tokens: set[str] = set()
    for profile in profiles.values():
        has_typed_values = count_values(profile, QUANTITY_PATTERNS | TIME_PATTERNS)
        if has_typed_values and infer_kind(profile) != CATEGORY:
            patterns = [pattern for pattern in profile if pattern >= ValuePattern.NULL_TOKEN]
            tokens |= _collect_examples(profile, patterns)
    return frozenset(tokens)


def get_symbol(profile: ColumnProfile, name: str, training_symbol: str) -> str:
    """Return the one currency or percent sign of column `name`, or else `training_symbol`.

    Raises InputError if the signs differ, within the column or from that of the model's fit.
    """
    if SYMBOL not in profile:
        return training_symbol
    symbols = _collect_examples(profile, [SYMBOL])
    # A plain 0.1 beside 10% may be a fraction or a percentage.
    if "%" in symbols and profile[SYMBOL].value_count < count_values(profile, NUMBER_PATTERNS):
        symbols.add("no symbol")
    if len(symbols) > 1:
        raise InputError(
            f"The column '{name}' mixes numbers with {' and with '.join(sorted(symbols))}. Convert "
            "them to one unit."
        )
    if training_symbol not in ("", *symbols):
        raise InputError(
            f"The column '{name}' has numbers with {profile[SYMBOL].min_text}, but the model was "
            f"fitted on numbers with {training_symbol}. Convert them to that unit."
        )
    return symbols.pop()


def has_only_integers(profile: ColumnProfile, decimal_mark: str) -> bool:
    """Return whether the column has numbers, and all are 64-bit integers under `decimal_mark`."""
    grouped = ValuePattern.AMBIGUOUS_COMMA if decimal_mark == "." else ValuePattern.AMBIGUOUS_POINT
    integer_count = count_values(profile, (ValuePattern.INTEGER, grouped))
    return NOT_INT64 not in profile and 0 < count_values(profile, NUMBER_PATTERNS) == integer_count


def has_lossy_numbers(profile: ColumnProfile, is_integer: bool) -> bool:
    """Return whether parsing the column as integers, or else as doubles, would lose a digit."""
    return ZERO_PADDED in profile or (NOT_FLOAT64 in profile and not is_integer)


class DecimalMarkInference:
    """Decides whether the decimal mark of each column is a point or a comma.

    Files can come from different sources, so only its own file can resolve a value like 1,250.
    """

    def __init__(
        self, files: Collection[ColumnProfiles], merged: ColumnProfiles, delimiter: str
    ) -> None:
        self._merged = merged
        self._delimiter = delimiter
        numeric = [name for name, profile in merged.items() if infer_kind(profile) == NUMBER]
        self._files = [
            (file, _find_unambiguous_marks(file.get(name, {}) for name in numeric))
            for file in files
        ]

    def infer_mark(self, name: str, profile: ColumnProfile, training_mark: str | None) -> str:
        """Return the decimal mark of column `name`. Raise InputError if it is ambiguous.

        `profile` is that of the rows to parse, which may be fewer than the files have.
        `training_mark` is the mark that the column had when the model was fitted.
        """
        if count_values(profile, _AMBIGUOUS_PATTERNS):
            profile = self._merged[name]
        most_frequent = max(
            ".,", key=lambda mark: count_values(profile, [_UNAMBIGUOUS_PATTERNS[mark]])
        )
        marks = {most_frequent} & _find_unambiguous_marks([profile])
        ambiguous = [profile[pattern] for pattern in _AMBIGUOUS_PATTERNS if pattern in profile]
        for file, file_marks in self._files if ambiguous else ():
            marks |= self._find_possible_marks(file.get(name, {}), file_marks, training_mark)
        if len(marks) > 1:
            raise InputError(
                f"In the column '{name}', '{ambiguous[0].min_text}' may be a fraction or a number "
                "of thousands. Give the decimal mark: --decimal . or --decimal ,"
            )
        return marks.pop() if marks else "."

    def _find_possible_marks(
        self, profile: ColumnProfile, file_marks: set[str], training_mark: str | None
    ) -> set[str]:
        """Return the marks that the ambiguous values in one column of one file may have.

        `file_marks` are the marks of the unambiguous values in all numeric columns of that file.
        """
        if not count_values(profile, _AMBIGUOUS_PATTERNS):
            return set()
        if column_marks := _find_unambiguous_marks([profile]):
            return column_marks
        # Semicolons go with decimal commas, so a point beside them may well be in a coordinate.
        # And in a comma-separated file, "1,2" may well be a list.
        if {";": ".", ",": ","}.get(self._delimiter) in file_marks:
            return {".", ","}
        is_ambiguous = self._delimiter == ";" or training_mark == ","
        is_ambiguous |= ValuePattern.AMBIGUOUS_COMMA in profile
        # In 950, 1.250 and 12.500, the point may well separate thousands.
        is_ambiguous |= ValuePattern.INTEGER in profile and training_mark != "."
        return file_marks or ({".", ","} if is_ambiguous else {"."})


def _find_unambiguous_marks(profiles: Iterable[ColumnProfile]) -> set[str]:
    """Return the decimal marks that some value in `profiles` certainly has."""
    return {
        mark
        for profile in profiles
        for mark, pattern in _UNAMBIGUOUS_PATTERNS.items()
        if pattern in profile
    }


def add_date_order(profile: ColumnProfile, all_rows_profile: ColumnProfile) -> ColumnProfile:
    """Return `profile`, with the order of day and month in `all_rows_profile` if it shows none."""
    orders = {ValuePattern.DAY_FIRST, ValuePattern.MONTH_FIRST} & all_rows_profile.keys()
    if not orders.isdisjoint(profile):
        return profile
    evidence = {int(order): all_rows_profile[order]._replace(value_count=0) for order in orders}
    return {**profile, **evidence}


def infer_date_pattern(
    profile: ColumnProfile, name: str, training_pattern: str | None
) -> str | None:
    """Return Spark's datetime pattern for column `name`, or None if it has ISO 8601 times.

    Raises InputError if the order of day and month, or the century, is ambiguous.
    """
    most_frequent = max(TIME_PATTERNS, key=lambda pattern: count_values(profile, [pattern]))
    if most_frequent == ValuePattern.ISO_TIME or most_frequent not in profile:
        return None
    example = profile[most_frequent].min_text
    date, _, time = example.partition(":")
    date = date.rpartition(" ")[0] if time else date
    is_12_hour = time.endswith(("M", "m"))
    time_pattern = f" h:mm{_OPTIONAL_SECONDS}[ ]a" if is_12_hour else f"[ H:mm{_OPTIONAL_SECONDS}]"
    separator = next((separator for separator in "./-" if separator in date), " ")
    first, *_, last = date.split(separator)
    orders = {ValuePattern.DAY_FIRST: "dM", ValuePattern.MONTH_FIRST: "Md"}
    possible_orders = [order for pattern, order in orders.items() if pattern in profile]
    if not possible_orders and separator == "." and not (training_pattern or "").startswith("M"):
        possible_orders = ["dM"]
    if most_frequent == ValuePattern.NAMED_MONTH and len(last) == 4:
        if first.isalpha():
            return "[MMMM][MMM] d, yyyy" + time_pattern
        return separator.join(["d", "[MMMM][MMM]", "yyyy"]) + time_pattern
    if len(first) == 4:
        return separator.join(["yyyy", "M", "d"]) + time_pattern
    if len(last) == 4 and len(possible_orders) == 1:
        return separator.join([*possible_orders[0], "yyyy"]) + time_pattern
    raise InputError(
        f"In the column '{name}', '{example}' can be read as more than one date. Give "
        "--date-format, such as d/M/yyyy or M/d/yy."
    )
