"""The rows of a source as transformed features, validated on every pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from sparkkm.core.data.constraint_attributes import AttributeReader
from sparkkm.core.data.input_stats import InputStats
from sparkkm.core.data.sampling import SamplingTuning
from sparkkm.core.data.table import Projection, TableAdapter
from sparkkm.core.data.validation import ValidatingAggregator, find_shape_error
from sparkkm.core.engine.aggregator import Aggregator, Result
from sparkkm.core.engine.coroutines import Coroutine, Request, TaskBatch, run_coroutine
from sparkkm.core.engine.source import BatchSource, SchedulingTuning
from sparkkm.core.kernels.arrays import Ints
from sparkkm.core.kernels.threads import use_driver_threads
from sparkkm.core.preprocessing.columns import Column
from sparkkm.core.preprocessing.pipeline import FeaturePipeline
from sparkkm.core.tuning import Tuning
from sparkkm.errors import InputError
from sparkkm.progress import show_fit_progress


@dataclass(frozen=True)
class ReadOptions:
    """Which columns to read besides the features, and how to treat the rows.

    Attributes:
        handle_invalid: The Param handleInvalid. Invalid rows are skipped unless it is "error".
        numeric_columns: The name of the column for each role, such as "weight" or "demand".
        allow_sparse: Whether sparse vectors may stay sparse.
        attribute_reader: Reads each row's constraint attributes, if there are constraints.
        extra_columns: Further columns for aggregators that read `Block.raw_batch`.
        tuning: The tuning overrides of the work on these rows.
    """

    handle_invalid: str
    numeric_columns: Mapping[str, str]
    allow_sparse: bool = False
    attribute_reader: AttributeReader | None = None
    extra_columns: tuple[Column, ...] = ()
    tuning: Tuning = field(default_factory=Tuning)


@dataclass(frozen=True)
class EncodedDataset:
    """The valid rows of `source`, which each pass transforms with `pipeline`.

    `input_stats` is that of the first pass, or None before it. Later passes must match it.
    """

    source: BatchSource
    pipeline: FeaturePipeline
    options: ReadOptions
    input_stats: InputStats | None = None

    @property
    def row_count(self) -> int:
        """The number of valid rows, which is known after the first pass."""
        assert self.input_stats is not None
        return self.input_stats.row_count

    @property
    def tuning(self) -> Tuning:
        """The tuning overrides of the work on these rows."""
        return self.options.tuning

    def run_with_stats(self, coroutine: Coroutine[Result]) -> tuple[Result, "EncodedDataset"]:
        """Run `coroutine` on the rows. Return its result and the dataset after its passes.

        After a pass, the dataset has `input_stats`, and its pipeline has the shape of any vectors.
        """
        dataset = self

        def execute_request(request: Request) -> Any:
            nonlocal dataset
            if isinstance(request, TaskBatch):
                return self.run_tasks(request)
            result, dataset = dataset._run_validated_pass(request)
            return result

        result = run_coroutine(coroutine, execute_request)
        return result, dataset

    def run_coroutine(self, coroutine: Coroutine[Result]) -> Result:
        """Run `coroutine` on the rows, and return its result."""
        return self.run_with_stats(coroutine)[0]

    def run_tasks(self, tasks: TaskBatch) -> list[Any]:
        """Run `tasks` on the driver or on the source's executors, and return their results."""
        return self.source.run_tasks(tasks, self.tuning.get(SchedulingTuning))

    def select_features(self, feature_indices: Ints | None) -> "EncodedDataset":
        """Return the dataset with only these features of its sparse rows, or with all if None."""
        return replace(self, pipeline=self.pipeline.replace_nonzero_features(feature_indices))

    def _run_validated_pass(
        self, aggregator: Aggregator[Any, Result]
    ) -> tuple[Result, "EncodedDataset"]:
        """Return the result of `aggregator`, and the dataset with its shape and `input_stats`."""
        options = self.options
        buffer = self.source.run_pass(
            ValidatingAggregator(
                aggregator, self.pipeline, options.allow_sparse, options.attribute_reader
            )
        )
        dataset = self
        if self.pipeline.schema.is_vector and self.pipeline.schema.shape is None:
            shape = buffer.stats.infer_vector_shape(options.allow_sparse)
            dataset = replace(self, pipeline=self.pipeline.replace_shape(shape))
            if message := find_shape_error(dataset.pipeline):
                raise InputError(message)
            if set(buffer.inner_buffers) - {shape}:  # some batches were read with another shape
                return dataset._run_validated_pass(aggregator)
        if self.input_stats is None:
            _check_rows_are_usable(buffer.stats, options)
            dataset = replace(dataset, input_stats=buffer.stats)
        else:
            _check_rows_are_unchanged(buffer.stats, self.input_stats)
        inner_buffer = buffer.inner_buffers[dataset.pipeline.schema.shape]
        return aggregator.finish_result(inner_buffer), dataset


def _check_rows_are_usable(stats: InputStats, options: ReadOptions) -> None:
    """Raise InputError if there is no valid row, or if `options` do not allow the invalid ones."""
    invalid_count = stats.invalid_row_count
    total_count = invalid_count + stats.row_count
    if invalid_count and options.handle_invalid == "error":
        raise stats.create_invalid_rows_error(
            f"{invalid_count:,} invalid rows among {total_count:,}"
        )
    if invalid_count and not stats.row_count:
        raise InputError(f"All {total_count:,} rows are invalid: {stats.describe_invalid_rows()}.")
    if not stats.row_count:
        raise InputError("The input has no rows. Check its path and any filter on it.")
    for role, row_count in sorted(stats.invalid_counts_by_role.items()):
        if row_count:
            reason = "negative" if role == "capacity" else "negative, null, NaN or infinite"
            raise InputError(
                f"The {role} column '{options.numeric_columns[role]}' is {reason} in "
                f"{row_count:,} rows. Filter those rows out, or give them a {role} of 0 or more."
            )


def _check_rows_are_unchanged(stats: InputStats, first_stats: InputStats) -> None:
    """Raise InputError if a pass has read other rows than the first pass."""
    if (stats.row_count, stats.checksum) != (first_stats.row_count, first_stats.checksum):
        raise InputError(
            "Spark had to read part of the input again, and the rows had changed. Its plan is "
            "not repeatable (for example rand(), limit, or a table that is being written). Save "
            "the input, or checkpoint() it, and fit on that."
        )


@contextmanager
def open_dataset(
    table: TableAdapter,
    pipeline: FeaturePipeline,
    options: ReadOptions,
    id_column: str | None,
    storage_level: str = "MEMORY_AND_DISK",
) -> Iterator[EncodedDataset]:
    """Yield the rows of `table` as a dataset, cached at `storage_level` until the context exits.

    For the same duration, kernels in this process may use several threads.
    """
    projection = Projection(
        pipeline.schema.columns, options.numeric_columns, id_column, options.extra_columns
    )
    table.check_projection(projection)
    with (
        show_fit_progress(),
        table.open_source(projection, storage_level) as source,
        use_driver_threads(),
    ):
        # A sample could hold this many rows on the driver, whether they are dense or sparse.
        sampling = options.tuning.get(SamplingTuning)
        source.collect_if_small(min(sampling.default_rows, sampling.max_sparse_rows))
        yield EncodedDataset(source, pipeline, options)
