"""Regrouping of Arrow batches by size, and their compression for transport."""

from collections.abc import Iterable, Iterator

import pyarrow as pa


def group_batches(
    batches: Iterable[pa.RecordBatch], min_bytes: int
) -> Iterator[list[pa.RecordBatch]]:
    """Yield lists of consecutive `batches`, each but the last of at least `min_bytes`."""
    group = []
    group_bytes = 0
    for batch in batches:
        group.append(batch)
        group_bytes += batch.get_total_buffer_size()
        if group_bytes >= min_bytes:
            yield group
            group = []
            group_bytes = 0
    if group:
        yield group


def compress_table(table: pa.Table) -> bytes:
    """Return `table` as a compressed IPC stream. A pickle of a slice would hold whole buffers."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def decompress_table(stream: bytes) -> pa.Table:
    """Return the table that `compress_table` wrote to `stream`."""
    return pa.ipc.open_stream(stream).read_all()
