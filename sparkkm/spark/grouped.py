"""`transform` of a grouped model on Spark: by broadcast or, for large models, by a shuffle."""

import secrets
from typing import Any, cast

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparkkm.core.data.prediction import Predictor
from sparkkm.core.grouped.keys import list_key_aliases
from sparkkm.core.grouped.prediction import GroupedPredictor
from sparkkm.core.grouped.shards import (
    PREDICTOR_COLUMN,
    SHARD_COLUMN,
    ShardedPredictor,
    ShardRouter,
)
from sparkkm.errors import InputError
from sparkkm.spark.pickling import dump_pickle, load_pickle
from sparkkm.spark.udf import append_prediction_columns


def append_grouped_predictions(
    frame: DataFrame,
    inputs: dict[str, Column],
    predictor: GroupedPredictor,
    output_columns: dict[str, str],
    metadata: dict[str, Any],
    will_be_filtered: bool,
) -> DataFrame:
    """Return what `append_prediction_columns` does, for `inputs` that include the key."""
    key_aliases = list_key_aliases(len(predictor.state.group_columns))
    keys = {alias: _preserve_key(frame, inputs[alias]) for alias in key_aliases}
    inputs = inputs | keys
    router = ShardRouter.from_predictor(predictor)
    if router is None:
        return append_prediction_columns(
            frame, inputs, cast(Predictor, predictor), output_columns, metadata, will_be_filtered
        )
    if frame.isStreaming:
        raise InputError(
            f"The models of all groups take {predictor.byte_count / 2**20:,.0f} MB, too much to "
            "broadcast, and a stream cannot be sorted by group. Call transform in foreachBatch."
        )
    names = {alias: f"{alias}_{secrets.token_hex(4)}" for alias in (SHARD_COLUMN, PREDICTOR_COLUMN)}
    routed = append_prediction_columns(
        frame, keys, cast(Predictor, router), {"cluster": names[SHARD_COLUMN]}, {}, False
    )
    pickles = [dump_pickle(shard) for shard in router.split_predictor(predictor)]
    shuffled = _shuffle_with_shards(routed, pickles, *names.values())
    inputs |= {alias: F.col(name) for alias, name in names.items()}
    # As a nondeterministic UDF it keeps the sort, and no filter moves in front of it.
    sharded = cast(Predictor, ShardedPredictor(load_pickle))
    scored = append_prediction_columns(shuffled, inputs, sharded, output_columns, metadata, True)
    return scored.where(F.col(names[PREDICTOR_COLUMN]).isNull()).drop(*names.values())


def _preserve_key(frame: DataFrame, key: Column) -> Column:
    """Return `key`, as text if it is a long. A pandas UDF rounds longs with nulls to floats."""
    if hasattr(F, "arrow_udf"):
        return key
    [field] = frame.select(key).schema
    return key.cast("string") if isinstance(field.dataType, T.LongType) else key


def _shuffle_with_shards(
    rows: DataFrame, pickles: list[bytes], shard_name: str, predictor_name: str
) -> DataFrame:
    """Return `rows` partitioned and sorted by shard, after a row with each shard's pickle."""
    schema = T.StructType().add(shard_name, T.IntegerType()).add(predictor_name, T.BinaryType())
    shards = rows.sparkSession.createDataFrame(list(enumerate(pickles)), schema)
    combined = rows.unionByName(shards, allowMissingColumns=True)
    # With an explicit count, Spark does not coalesce partitions that are small but slow.
    partitioned = combined.repartition(len(pickles), shard_name)
    return partitioned.sortWithinPartitions(shard_name, F.col(predictor_name).isNull())
