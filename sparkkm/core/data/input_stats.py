"""What every pass records about its input: row counts, invalid rows and a checksum."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from sparkkm.core.preprocessing.invalid_rows import InvalidRows
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.preprocessing.vectors import VectorShape
from sparkkm.errors import InputError

# Sparse vectors with fewer features are faster, and no larger, as dense rows.
_MIN_SPARSE_FEATURES = 65
_MAX_EXAMPLE_CHARACTERS = 100
_MAX_DESCRIBED_CAUSES = 5
_CHECKSUM_MODULUS = 2**64


class _Cause(NamedTuple):
    """Why rows are invalid: the names of the columns, and a predicate such as "is null"."""

    column_names: str
    reason: str


@dataclass
class InputStats:
    """An accumulator of statistics on the rows that a pass has read.

    Attributes:
        row_count: The number of valid rows.
        checksum: Of the valid rows, independent of their order.
        invalid_counts_by_role: The rows with an unusable "weight", "demand" or "capacity".
        sparse_row_count: The number of sparse vectors, counted while their shape is unknown.
        vector_length_counts: The number of vectors of each length, counted likewise.
        invalid_counts: The number of invalid rows for each cause.
        invalid_examples: The values of one invalid row for each cause, as text.
    """

    row_count: int = 0
    checksum: int = 0
    invalid_counts_by_role: Counter[str] = field(default_factory=Counter)
    sparse_row_count: int = 0
    vector_length_counts: Counter[int] = field(default_factory=Counter)
    invalid_counts: Counter[_Cause] = field(default_factory=Counter)
    invalid_examples: dict[_Cause, str] = field(default_factory=dict)

    def merge(self, other: "InputStats") -> "InputStats":
        """Merge two partitions' row counts, checksums and examples of invalid rows.

        Of two examples for one cause, the text that sorts first is kept.
        """
        examples = [*self.invalid_examples.items(), *other.invalid_examples.items()]
        return InputStats(
            self.row_count + other.row_count,
            (self.checksum + other.checksum) % _CHECKSUM_MODULUS,
            self.invalid_counts_by_role + other.invalid_counts_by_role,
            self.sparse_row_count + other.sparse_row_count,
            self.vector_length_counts + other.vector_length_counts,
            self.invalid_counts + other.invalid_counts,
            dict(sorted(examples, reverse=True)),
        )

    @property
    def invalid_row_count(self) -> int:
        """The number of invalid rows, of all causes."""
        return self.invalid_counts.total()

    def add_checksum(self, checksum: int) -> None:
        """Add `checksum`, that of further rows, to the order-independent checksum of the input."""
        self.checksum = (self.checksum + checksum) % _CHECKSUM_MODULUS

    def infer_vector_shape(self, allow_sparse: bool) -> VectorShape:
        """Return the most frequent vector length, and whether to keep the vectors sparse."""
        counts = self.vector_length_counts
        feature_count = max(counts, key=lambda size: (counts[size], size), default=1)
        has_sparse_rows = allow_sparse and self.sparse_row_count > 0
        return VectorShape(feature_count, has_sparse_rows and feature_count >= _MIN_SPARSE_FEATURES)

    def record_invalid(
        self, pipeline: FeaturePipeline, batch: pa.RecordBatch, invalid_rows: list[InvalidRows]
    ) -> None:
        """Count the `invalid_rows` that `pipeline` found in `batch`, and keep an example each."""
        columns = pipeline.schema.columns
        for invalid in invalid_rows:
            names = ", ".join(columns[index].name for index in invalid.column_indices)
            cause = _Cause(names, invalid.reason)
            self.invalid_counts[cause] += int(invalid.mask.sum())
            if cause not in self.invalid_examples:
                self.invalid_examples[cause] = _format_example(batch, invalid)

    def describe_invalid_rows(self, with_examples: bool = True) -> str:
        """Return a clause that lists the most frequent causes of invalid rows, with counts."""
        counts = self.invalid_counts
        causes = sorted(counts, key=lambda cause: (-counts[cause], cause))
        clauses = [
            f"'{cause.column_names}' {cause.reason} in {counts[cause]:,} of them"
            + (f" (for example {self.invalid_examples[cause]})" if with_examples else "")
            for cause in causes[:_MAX_DESCRIBED_CAUSES]
        ]
        if len(causes) > _MAX_DESCRIBED_CAUSES:
            clauses.append("and more")
        return "; ".join(clauses)

    def create_invalid_rows_error(self, count_text: str) -> InputError:
        """Return the error of handleInvalid="error", with `count_text` such as "3 invalid rows"."""
        return InputError(
            f"Found {count_text}: {self.describe_invalid_rows()}. Fix them, or set handleInvalid "
            "(--invalid) to 'skip', 'keep' or 'impute'."
        )


def _format_example(batch: pa.RecordBatch, invalid: InvalidRows) -> str:
    """Return the offending values of the first `invalid` row of `batch`, with its id if any."""
    row = batch.slice(int(invalid.mask.argmax()), 1)
    values = [row.column(index)[0].as_py() for index in invalid.column_indices]
    text = ", ".join(map(_format_value, values))
    if len(text) > _MAX_EXAMPLE_CHARACTERS:
        text = text[:_MAX_EXAMPLE_CHARACTERS] + "..."
    return f"{text} at id {row['id'][0].as_py()!r}" if "id" in row.schema.names else text


def _format_value(value: object) -> str:
    """Return the text of a Python `value` from Arrow, with "null" for None at any depth."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        fields = (f"{name!r}: {_format_value(field)}" for name, field in value.items())
        return f"{{{', '.join(fields)}}}"
    return "null" if value is None else str(value)
