"""Runs an attention kernel on each device's own rows and heads, however its operands are split.

A fused kernel needs whole sequences, and each query head beside its key head. JAX's partition rules for
cuDNN's ensure neither: they take the operands as they come, and compare only their specs. Here the compiler
says how it has split the queries, and is told the nearest split that works. No axis is known by name.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The kinds of array, by their dimensions after the leading ones, which are rows and whatever is mapped.
QUERIES = "length head feature"
KEYS = "key_length key_head key_feature"
SUMS = "head length"
SEGMENTS = "token"

Axes = tuple[str, ...]


def on_shards(kernel: Callable[..., Any], operands: Sequence[str], results: Sequence[str]) -> Any:
    """`kernel` takes and returns arrays of these kinds, queries first. Its last operands may be left out."""

    def call(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        lead = arrays[0].shape[:-3]
        outputs = kernel(*(x.reshape(-1, *x.shape[len(lead) :]) for x in arrays))
        return tuple(x.reshape(*lead, *x.shape[1:]) for x in outputs)

    def partition(mesh: Mesh, arrays: Sequence[Any], _: Any) -> tuple[Any, ...]:
        split = _Split.nearest(mesh, arrays[0], key_heads=arrays[operands.index(KEYS)].shape[-2])
        given = operands[: len(arrays)]

        def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(map(split.leave, results, call(*map(split.enter, given, shards))))

        return split.mesh, local, tuple(map(split.sharding, results)), tuple(map(split.sharding, given))

    def rule(_: Any, arrays: Sequence[Any], __: Any) -> str:
        sides = operands[: len(arrays)], results
        return " -> ".join(", ".join(f"... {kind}" for kind in side) for side in sides)

    partitioned = custom_partitioning(call)
    # Decoding fails where the compiler has spread one mesh axis over two dimensions.
    partitioned.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    return lambda *arrays: partitioned(*arrays)


@dataclass(frozen=True)
class _Split:
    mesh: Mesh
    lead: tuple[Axes, ...]
    key_axes: Axes
    """These split the key heads and the query heads."""
    query_axes: Axes
    """These split the query heads further, among devices that hold the same key heads."""
    heads: int
    key_heads: int

    @classmethod
    def nearest(cls, mesh: Mesh, query: Any, key_heads: int) -> "_Split":
        """An axis on the length or the features moves to the heads, or to rows if it divides only those."""
        mesh = _with_prime_axes(mesh)
        *lead, length, over_heads, feature = _axes_by_dimension(mesh, query)
        heads = query.shape[-2]
        for axis in (*feature, *length):
            roomy = [d for d, axes in enumerate(lead) if query.shape[d] % _ways(mesh, (*axes, axis)) == 0]
            if heads % _ways(mesh, (*over_heads, axis)) and roomy:
                lead[roomy[-1]] += (axis,)
            else:
                over_heads += (axis,)
        # The compiler pads heads that do not divide, and then they line up with no split of the key heads.
        shared = 0 if heads % _ways(mesh, over_heads) else len(over_heads)
        while key_heads % _ways(mesh, over_heads[:shared]):
            shared -= 1
        return cls(mesh, tuple(lead), over_heads[:shared], over_heads[shared:], heads, key_heads)

    def sharding(self, kind: str) -> NamedSharding:
        axes = {"head": self.key_axes + self.query_axes, "key_head": self.key_axes}
        return NamedSharding(self.mesh, PartitionSpec(*self.lead, *map(axes.get, kind.split())))

    def enter(self, kind: str, shard: jax.Array) -> jax.Array:
        """Picks the key heads that this device's queries need, and zeroes padding, which may hold NaN."""
        if kind == KEYS and self.query_axes:
            return jnp.take(shard, self._needed_key_heads(), axis=-2, mode="clip")
        if kind in (QUERIES, SUMS) and self.heads % _ways(self.mesh, self.query_axes):
            return jnp.where(self._own_heads()[:, None] < self.heads, shard, 0)
        return shard

    def leave(self, kind: str, shard: jax.Array) -> jax.Array:
        """A key head's gradient is the sum over all that picked it."""
        if kind != KEYS or not self.query_axes:
            return shard
        held = self.key_heads // _ways(self.mesh, self.key_axes)
        total = jnp.zeros((*shard.shape[:-2], held, shard.shape[-1]), jnp.float32)
        total = total.at[..., self._needed_key_heads(), :].add(shard.astype(jnp.float32), mode="drop")
        return jax.lax.psum(total, self.query_axes).astype(shard.dtype)

    def _own_heads(self) -> jax.Array:
        """This device's query heads, counted from the first whose key head it holds."""
        count = math.ceil(self.heads / _ways(self.mesh, self.key_axes + self.query_axes))
        return jax.lax.axis_index(self.query_axes) * count + jnp.arange(count, dtype=jnp.int32)

    def _needed_key_heads(self) -> jax.Array:
        """One for each of the longest equal runs of query heads that never straddle two groups."""
        own, group = self._own_heads(), self.heads // self.key_heads
        return own[:: math.gcd(len(own), group)] // group


def _ways(mesh: Mesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _with_prime_axes(mesh: Mesh) -> Mesh:
    """The same devices in the same order, so that a part of an axis can be placed on its own."""
    sizes = []
    for size in mesh.axis_sizes:
        for factor in range(2, size + 1):
            while size % factor == 0:
                sizes.append(factor)
                size //= factor
    return Mesh(mesh.devices.reshape(sizes), tuple(f"part{n}" for n in range(len(sizes))))


def _axes_by_dimension(mesh: Mesh, array: Any) -> list[Axes]:
    """Read from where the first device's neighbours begin. A misreading would cost only traffic."""
    blocks = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    steps = {
        axis: [part.start or 0 for part in blocks[mesh.devices.take([1], axis=n).flat[0]]]
        for n, axis in enumerate(mesh.axis_names)
    }
    moved = {axis: max((step, d) for d, step in enumerate(starts)) for axis, starts in steps.items()}
    major_first = sorted((axis for axis in moved if moved[axis][0]), key=moved.__getitem__, reverse=True)
    return [tuple(axis for axis in major_first if moved[axis][1] == d) for d in range(array.ndim)]
