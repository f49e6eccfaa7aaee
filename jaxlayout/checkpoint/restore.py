"""Restores stored arrays straight into their shards. With several processes, all make the same call."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlayout.checkpoint import boxes, workers
from jaxlayout.checkpoint.boxes import Box, Shape
from jaxlayout.checkpoint.contents import StoredArray
from jaxlayout.checkpoint.matching import check_targets
from jaxlayout.checkpoint.reader import Reader
from jaxlayout.checkpoint.stored import Stored
from jaxlayout.checkpoint.warm_start import plan_weights
from jaxlayout.cluster.agreement import Peers

Targets = Mapping[str, jax.ShapeDtypeStruct]
_BATCH_BYTES = 256 << 20
_IN_FLIGHT_BYTES = 512 << 20


def restore(stored: Stored, targets: Targets) -> dict[str, jax.Array]:
    """The arrays at the targets' paths, in the targets' shardings. Other stored arrays are not read."""
    sources = {path: path for path in targets}
    check_targets(stored, targets, sources)
    return _load(stored, targets, sources)


def restore_weights(
    stored: Stored,
    targets: Targets,
    *,
    rename: Mapping[str, str],
    fresh: Sequence[str],
    ignore: Sequence[str],
) -> dict[str, jax.Array]:
    """The arrays that `plan_weights` finds for a warm start. The caller initialises the rest."""
    return _load(stored, targets, plan_weights(stored, targets, rename=rename, fresh=fresh, ignore=ignore))


def _load(stored: Stored, targets: Targets, sources: Mapping[str, str]) -> dict[str, jax.Array]:
    restored: dict[str, jax.Array] = {}

    def load() -> None:
        reader = Reader(stored)
        for batch in _batches({path: stored.arrays[source] for path, source in sources.items()}):
            shards = {path: _empty_shards(array, targets[path]) for path, array in batch.items()}
            jobs = (job for path, array in batch.items() for job in _reads(reader, array, shards[path]))
            workers.run_all(jobs, _IN_FLIGHT_BYTES, threads=8)
            for path, array in batch.items():
                restored[path] = _place(array, targets[path], shards.pop(path))

    Peers().together(load)  # Damage that one process finds is raised by all.
    return {path: _typed(data, targets[path]) for path, data in restored.items()}


def _batches(arrays: Mapping[str, StoredArray]) -> Iterator[dict[str, StoredArray]]:
    """Groups of arrays to read side by side, so that the host never holds the whole state."""
    batch: dict[str, StoredArray] = {}
    size = 0
    for path, array in arrays.items():
        if batch and size + array.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        batch[path] = array
        size += array.nbytes
    yield batch


def _sharding(target: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
    return target.sharding or jax.device_put(0).sharding


def _empty_shards(array: StoredArray, target: jax.ShapeDtypeStruct) -> dict[Box, np.ndarray]:
    indices: Any = _sharding(target).addressable_devices_indices_map(array.data_shape).values()
    distinct = {boxes.from_slices(index, array.data_shape) for index in indices}
    return {box: np.empty(boxes.shape_of(box), array.data_dtype) for box in sorted(distinct)}


def _reads(reader: Reader, array: StoredArray, shards: Mapping[Box, np.ndarray]) -> Iterator[tuple[int, Any]]:
    by_chunk: dict[Shape, list[tuple[Box, np.ndarray]]] = {}
    for box, data in shards.items():
        for position, piece in boxes.pieces(box, array.chunk):
            by_chunk.setdefault(position, []).append((piece, data[boxes.index(piece, box)]))
    for position, parts in by_chunk.items():
        yield 2 * array.chunk_bytes, partial(reader.scatter, array.path, position, parts)


def _place(array: StoredArray, target: jax.ShapeDtypeStruct, shards: Mapping[Box, np.ndarray]) -> jax.Array:
    def shard(index: Any) -> np.ndarray:
        return shards[boxes.from_slices(index, array.data_shape)]

    data = jax.make_array_from_callback(array.data_shape, _sharding(target), shard, array.data_dtype)
    return data.block_until_ready()


def _typed(data: jax.Array, target: jax.ShapeDtypeStruct) -> jax.Array:
    if jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(data, dtype=target.dtype)
    return data
