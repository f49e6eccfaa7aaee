"""Where a mesh's axes lie on the hardware's links, and how long a collective takes there."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxlayout.config.schema import MeshConfig
from jaxlayout.plan.cost.hardware import Hardware
from jaxlayout.trace.splits import Factor, factors_of, parts


class _Place(NamedTuple):
    side: int
    stride: int
    """Hops between neighbours, which is also how many groups share each link."""


class Network:
    """Inner axes get the fast links. On a torus each takes a whole side if one has its size."""

    def __init__(self, hardware: Hardware, mesh: Mapping[str, int], dcn: Mapping[str, int]) -> None:
        self.hardware, self.mesh = hardware, mesh
        count = hardware.fast_devices(MeshConfig(mesh, dcn))
        self.shape = hardware.slice_shape(count) if hardware.torus else (count,)
        self.places: dict[Factor, _Place] = {}
        free = list(self.shape)
        for axis, size in reversed(list(mesh.items())):
            left = size // dcn.get(axis, 1)
            sides = [side for *_, side in sorted((n != left, -n, side) for side, n in enumerate(free))]
            for factor in reversed(factors_of(axis, size)):
                side = next((side for side in sides if free[side] % factor.size == 0), None)
                if side is not None and left % factor.size == 0:
                    self.places[factor] = _Place(side, self.shape[side] // free[side])
                    free[side] //= factor.size
                    left //= factor.size
        self._slow = hardware.network_bandwidth or hardware.link_bandwidth
        self.seconds = functools.cache(self._seconds)

    def is_fast(self, axis: str) -> bool:
        return all(factor in self.places for factor in factors_of(axis, self.mesh[axis]))

    def _seconds(self, among: frozenset[Factor]) -> float:
        """For each byte of an array that these devices gather."""
        near = [factor for factor in among if factor in self.places]
        seconds = (1 - 1 / parts(near)) / self._bandwidth(near) if near else 0.0
        # Each device sends its own piece over the slow network, and the fast links share the pieces out.
        return max(seconds, self.crossing(among, False) / self._slow)

    def crossing(self, among: frozenset[Factor], exchange: bool) -> float:
        """The share of a gathered array, or of a device's part in an exchange, on the slow network."""
        inside = parts(factor for factor in among if factor in self.places)
        return (1 - inside / parts(among)) / (1 if exchange else inside)

    def hop_seconds(self, among: frozenset[Factor]) -> float:
        """For each byte that every device sends to its neighbour."""
        return 1 / (self._slow if self.crossing(among, False) else self.hardware.link_bandwidth)

    def exchange_seconds(self, among: frozenset[Factor]) -> float:
        """For each byte that a device holds in an all-to-all."""
        near = [factor for factor in among if factor in self.places]
        hops = 1.0
        if near and self.hardware.torus:  # A piece crosses about a quarter of a side, on average.
            hops = max(1, parts(near) ** (1 / len(self._sides(near))) / 4)
        return max(self.seconds(frozenset(near)) * hops, self.crossing(among, True) / self._slow)

    def _sides(self, factors: Collection[Factor]) -> set[int]:
        return {self.places[factor].side for factor in factors}

    def _bandwidth(self, factors: Collection[Factor]) -> float:
        if not self.hardware.torus:
            return self.hardware.link_bandwidth
        links = 0.0
        for side in self._sides(factors):
            along = [factor for factor in factors if self.places[factor].side == side]
            stride = min(self.places[factor].stride for factor in along)
            closed = stride * math.prod(factor.size for factor in along) == self.shape[side]
            links += (2 if closed and self.hardware.wraps(self.shape, side) else 1) / stride
        return links * self.hardware.link_bandwidth
