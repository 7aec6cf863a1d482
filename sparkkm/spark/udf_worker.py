"""The functions that executors run for the prediction UDF.

Every Python worker imports this module, so it must not import `pyspark.ml`, which is slow.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sparkkm.core.data.prediction import Predictor
from sparkkm.spark.pickling import load_pickle
from sparkkm.spark.worker import use_task_resources


def predict_arrays(
    pickled_predictor: bytes,
    input_names: list[str],
    packed_names: list[str],
    fields: list[str],
    batches: Iterable[Any],
) -> Iterator[pa.Array]:
    """Score `batches` in an Arrow UDF on an executor.

    A batch is one array or a tuple of them: one for each of `input_names` that is not in
    `packed_names`, and then, if there are `packed_names`, an array of lists of those columns.
    """
    names = [name for name in input_names if name not in packed_names] + packed_names
    predictor: Predictor = load_pickle(pickled_predictor)

    def create_batch(arrays: Any) -> pa.RecordBatch:
        """Return the UDF's arguments `arrays` as a batch of `input_names`."""
        columns = list(arrays) if isinstance(arrays, tuple) else [arrays]
        if packed_names:
            columns[-1:] = unpack_columns(columns[-1], len(packed_names))
        return pa.record_batch(columns, names).select(input_names)

    with use_task_resources():
        for outputs in predictor.predict_batches(map(create_batch, batches), fields):
            yield pa.StructArray.from_arrays(outputs, fields) if len(fields) > 1 else outputs[0]


def unpack_columns(lists: pa.Array, column_count: int) -> list[pa.Array]:
    """Return an array for each index of `lists`, which all have `column_count` elements."""
    values = lists.flatten()
    starts = pa.array(np.arange(0, len(values), column_count))
    return [values[index:].take(starts) for index in range(column_count)]


def predict_series(
    pickled_predictor: bytes, serialized_schema: bytes, fields: list[str], batches: Iterable[Any]
) -> Iterator[Any]:
    """Score `batches` in a pandas UDF on an executor. A batch is one Series or a tuple of them."""
    import pandas as pd

    schema = pa.ipc.read_schema(pa.py_buffer(serialized_schema))

    def convert_to_arrays(batch: Any) -> tuple[pa.Array, ...]:
        """Convert the Series of `batch` to the Arrow types of `schema`."""
        columns = batch if isinstance(batch, tuple) else (batch,)
        return tuple(
            pa.array(series, arrow_type, from_pandas=True)
            for series, arrow_type in zip(columns, schema.types, strict=True)
        )

    nullable_dtypes = {pa.int32(): pd.Int32Dtype(), pa.bool_(): pd.BooleanDtype()}
    arrow_batches = map(convert_to_arrays, batches)
    for scores in predict_arrays(pickled_predictor, schema.names, [], fields, arrow_batches):
        output = pa.RecordBatch.from_struct_array(scores) if len(fields) > 1 else scores
        yield output.to_pandas(types_mapper=nullable_dtypes.get)
