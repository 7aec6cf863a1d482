"""Choosing the parser of each text column, from the column profiles and the job's options."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from sparkkm.core.preprocessing.categories import normalize_category
from sparkkm.core.preprocessing.columns import CATEGORY, TIME, Column
from sparkkm.core.preprocessing.value_patterns import ValuePattern, is_non_null_pattern
from sparkkm.etl.config import JobConfig
from sparkkm.etl.readers.text import inference
from sparkkm.etl.readers.text.conversion import BOOLEAN, TEXT, UNTRIMMED_TEXT, ColumnParser
from sparkkm.etl.readers.text.notation import NUMBER_PATTERNS_BY_MARK
from sparkkm.etl.readers.text.profiles import ColumnProfiles, PatternStats, merge_profiles


@dataclass(frozen=True)
class TrainingSchema:
    """The columns and text formats of a model's fit, by name. Later input may not show them."""

    columns: Mapping[str, Column] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)


class ParserPlanner:
    """Creates a ColumnParser for each column, and records the formats and the unreadable values.

    Attributes:
        date_patterns: The datetime pattern of each time column, or None for ISO 8601.
        number_formats: The decimal mark of each numeric column, followed by any symbol.
        unreadable: For each numeric column that has any, the values that will not parse.
    """

    def __init__(
        self,
        file_profiles: list[ColumnProfiles],
        job: JobConfig,
        strict_columns: Collection[str],
        delimiter: str,
        training_schema: TrainingSchema,
        selected_profiles: ColumnProfiles | None = None,
    ) -> None:
        """With `selected_profiles` of `--where`, the other rows only resolve ambiguous values."""
        self._all_profiles = merge_profiles(file_profiles)
        self._profiles = self._all_profiles if selected_profiles is None else selected_profiles
        self._job = job
        self._strict_columns = strict_columns
        self._training_schema = training_schema
        self._marks = inference.DecimalMarkInference(file_profiles, self._all_profiles, delimiter)
        self._null_tokens = inference.find_null_tokens(self._profiles)
        self.date_patterns: dict[str, str | None] = {}
        self.number_formats: dict[str, str] = {}
        self.unreadable: dict[str, PatternStats] = {}

    def create_parser(self, name: str, kind: str | None, exact_categories: bool) -> ColumnParser:
        """Return the parser for column `name` as `kind`, which is inferred if it is None."""
        profile = self._profiles[name]
        kind = kind or inference.infer_kind(profile)
        if kind == CATEGORY:
            # A word that was a category in the fit stays one.
            column = self._training_schema.columns.get(name, Column(name, CATEGORY))
            null_tokens = frozenset(
                token
                for token in self._null_tokens
                if column.get_category_key(token) not in column.category_to_index
            )
            return ColumnParser(UNTRIMMED_TEXT if exact_categories else TEXT, null_tokens)
        if kind == TIME:
            date_profile = inference.add_date_order(profile, self._all_profiles[name])
            self.date_patterns[name] = self._job.date_format or inference.infer_date_pattern(
                date_profile, name, self._training_schema.formats.get(name)
            )
            is_strict = name in self._strict_columns
            return ColumnParser(TEXT, frozenset() if is_strict else self._null_tokens)
        return self._create_number_parser(name)

    def _create_number_parser(self, name: str) -> ColumnParser:
        """Return the parser for a column of numbers or booleans."""
        profile = self._profiles[name]
        training_format = self._training_schema.formats.get(name, "")
        value_patterns = set(filter(is_non_null_pattern, profile))
        if value_patterns == {ValuePattern.BOOLEAN}:
            mode = BOOLEAN
        else:
            training_mark = training_format[:1] or None
            mode = self._job.decimal or self._marks.infer_mark(name, profile, training_mark)
        unreadable = value_patterns - NUMBER_PATTERNS_BY_MARK.get(mode, {ValuePattern.BOOLEAN})
        # A word such as NA belongs in an error message, but is no cause for a warning.
        if name in self._strict_columns:
            unreadable |= {pattern for pattern in profile if pattern >= ValuePattern.NULL_TOKEN}
        self._record_unreadable(name, [profile[pattern] for pattern in unreadable])
        if mode == BOOLEAN:
            return ColumnParser(mode, keeps_unreadable=bool(unreadable))
        self.number_formats[name] = mode + inference.get_symbol(profile, name, training_format[1:])
        is_integer = inference.has_only_integers(profile, mode)
        return ColumnParser(
            mode,
            keeps_unreadable=bool(unreadable),
            is_integer=is_integer,
            keeps_text=inference.has_lossy_numbers(profile, is_integer),
        )

    def _record_unreadable(self, name: str, pattern_stats: list[PatternStats]) -> None:
        """Record the unparsable values of column `name`, except a value that --missing lists.

        `pattern_stats` has their count and examples, by kind of value.
        """
        missing_values = {normalize_category(value) for value in self._job.missing or []}
        for stats in pattern_stats:
            is_single_value = stats.min_text == stats.max_text
            if not (is_single_value and normalize_category(stats.min_text) in missing_values):
                self.unreadable[name] = stats.merge(self.unreadable.get(name))
