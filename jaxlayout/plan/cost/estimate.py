"""What one step needs of one device: memory, traffic and time, estimated from its trace."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import jax.numpy as jnp

from jaxlayout.layout.folding import fold
from jaxlayout.layout.groups import group_of
from jaxlayout.plan.cost.hardware import Hardware
from jaxlayout.plan.cost.memory import Buffer, peak_buffers
from jaxlayout.plan.cost.network import Network
from jaxlayout.plan.cost.partition import Share, partition
from jaxlayout.plan.cost.traced_step import TracedStep
from jaxlayout.step.placement import Arrangement
from jaxlayout.step.task import tokens_an_example
from jaxlayout.trace.graph import changes_memory
from jaxlayout.trace.primitives import REDUCTIONS, is_recomputed, runs
from jaxlayout.trace.splits import parts

HEADROOM = 0.85
"""The share of capacity below which an estimate that is 15% too low still fits."""
SLACK = 1.1
"""Temporaries take this much more than their sum, for gaps between buffers and the compiler's own copies."""
KINDS = ("params", "optimizer", "gradients", "weight_copies", "activations")


@dataclass(frozen=True)
class Memory:
    kinds: dict[str, int]
    """Bytes of each kind at the moment of the peak."""
    largest: list[tuple[str, int]]
    all_gradients: int
    """The peak may come before every gradient exists."""

    @property
    def peak(self) -> int:
        return sum(self.kinds.values())


@dataclass(frozen=True)
class Times:
    """Seconds that a step would take if only this one thing limited it."""

    compute: float
    memory: float
    weights: float
    """Weights and gradients on the links, which can travel while the device computes."""
    activations: float
    """Activations on the links, which the next operation waits for."""
    host: float
    """Copies to or from host memory, whichever take longer. They too overlap with computing."""

    @property
    def step(self) -> float:
        return max(self.compute, self.memory, self.weights, self.host) + self.activations

    @property
    def communication(self) -> float:
        return self.weights + self.activations

    @property
    def bound(self) -> str:
        hidden = max(self.compute, self.memory)
        if self.host > max(hidden, self.weights, self.activations):
            return "copies to and from the host"
        if max(self.weights, self.activations) > hidden:
            return "communication"
        return "compute" if self.compute >= self.memory else "memory bandwidth"


@dataclass(frozen=True)
class Budget:
    """What the whole run takes, at the estimated step time."""

    examples_per_second: float
    tokens_per_second: float | None
    days: float
    checkpoint_bytes: int
    network_bytes: int
    """What a device sends to other hosts or slices in a step."""


@dataclass(frozen=True)
class Estimate:
    hardware: Hardware
    memory: Memory
    traffic: dict[str, dict[str, int]]
    """For each mesh axis, the bytes of `weights` and of `activations` that a device sends along it."""
    times: Times
    recomputed: float
    """The share of FLOPs that remat repeats."""
    caveats: list[str]
    budget: Budget

    @property
    def verdict(self) -> str:
        share = self.memory.peak / self.hardware.capacity
        return "fits" if share <= HEADROOM else "tight" if share <= 1 else "does not fit"

    def to_json(self) -> dict[str, Any]:
        return {
            "hardware": self.hardware.name,
            "verdict": self.verdict,
            "capacity_bytes": self.hardware.capacity,
            "peak_bytes": self.memory.peak,
            "memory_bytes": self.memory.kinds,
            "traffic_bytes": self.traffic,
            "step_seconds": self.times.step,
            "bound": self.times.bound,
            "budget": asdict(self.budget),
        }


def estimate(
    arrangement: Arrangement, hardware: Hardware, dcn: Mapping[str, int], step: TracedStep | None = None
) -> Estimate:
    step = step or TracedStep(arrangement, hardware)
    mesh = arrangement.layout.mesh
    share = partition(step.specs, mesh)
    memory = _memory(arrangement, step, share, peak_buffers(share))
    traffic, crossing, weights, activations = _traffic(step, share, Network(hardware, mesh, dcn))
    compute, repeated, moved = 0.0, 0.0, 2.0 * (memory.kinds["params"] + memory.kinds["optimizer"])
    for work in share.work:
        if work.flops:
            floats = (s.whole for s in work.inputs if jnp.issubdtype(s.whole.dtype, jnp.inexact))
            wide = min((value.itemsize for value in floats), default=1) > 2
            seconds = work.flops * runs(work.op) / ((wide and hardware.float32_flops) or hardware.flops)
            compute, repeated = compute + seconds, repeated + seconds * is_recomputed(work.op)
        if work.flops or work.name in REDUCTIONS:
            moved += runs(work.op) * sum(s.bytes for s in (*work.inputs, *work.outputs))
    host = _host_bytes(share) / hardware.host_bandwidth
    times = Times(compute, moved / hardware.memory_bandwidth, weights, activations, host)

    caveats = list(_caveats(arrangement, step, traffic))
    if hardware.cudnn_attention and 0.75 < memory.peak / hardware.capacity <= 1:
        caveats.append(
            "JAX takes only 75% of a GPU's memory unless you set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95."
        )
    train, tokens = arrangement.step.train, tokens_an_example(arrangement.blueprint.task.fields)
    rate, stored = (
        train.batch_size / times.step,
        sum(array.bytes for array in arrangement.layout.arrays.values()),
    )
    budget = Budget(rate, tokens and tokens * rate, train.steps * times.step / 86400, stored, crossing)
    return Estimate(hardware, memory, traffic, times, repeated / compute if compute else 0.0, caveats, budget)


def _caveats(arrangement: Arrangement, step: TracedStep, traffic: dict[str, dict[str, int]]) -> Iterator[str]:
    if step.has_while_loop:
        yield "A while loop is counted as one iteration."
    for name in step.unknown:
        yield f"`{name}` is not known: what runs inside it is not counted, and its splits are a guess."
    if arrangement.step.train.matmul_precision in ("high", "highest", "float32"):
        yield "Times are for the default matmul precision; a higher one is several times slower."
    data_axes = {axis for field in arrangement.inputs.values() for axes in field.spec for axis in axes}
    total = sum(sum(sent.values()) for sent in traffic.values())
    for axis, sent in traffic.items():
        if axis not in data_axes and sent["weights"] > 0.1 * total:
            yield (
                f"Weights travel along {axis}, which is meant to keep them split. Rules seem to be at odds, "
                "and the compiler may then need far more memory than estimated. Check with --compile."
            )


def _memory(arrangement: Arrangement, step: TracedStep, share: Share, buffers: list[Buffer]) -> Memory:
    kinds, items = dict.fromkeys(KINDS, 0), Counter[str]()
    placed = arrangement.layout.arrays
    # One program runs on every stage, so each has room for as many blocks as the first holds.
    arrays = {path: a for path, a in placed.items() if a.memory == "device" and not a.stage}
    for array in arrays.values():
        kind = group_of(array.path).counts_as
        kinds[kind] = kinds.get(kind, 0) + array.shard_bytes
    for label, paths in fold({path: array.shape for path, array in arrays.items()}).items():
        items[label] = sum(arrays[path].shard_bytes for path in paths)
    kinds["activations"] = sum(shard.bytes for shard in share.inputs[-step.fields :])
    for buffer in buffers:
        value, kind = buffer.shard.whole, step.kind(buffer.shard.whole)
        kinds[kind] += int(buffer.bytes * SLACK)
        shape = " x ".join(
            str(-(-n // parts(f))) for n, f in zip(value.shape, buffer.shard.split, strict=True)
        )
        name = "attention scores" if value in step.scores else kind.replace("_", " ")
        items[f"{name}, {value.dtype} {shape}"] += buffer.bytes
    return Memory(
        kinds,
        items.most_common(5),
        sum(
            placed[path].shard_bytes for path in arrangement.blueprint.state.trained if not placed[path].stage
        ),
    )


def _host_bytes(share: Share) -> float:
    """In the busier direction. An array takes no room on the host's side, so its copy tells its size."""
    copies = [work for work in share.work if work.is_own and changes_memory(work.op)]
    fetched = sum(runs(w.op) * s.bytes for w in copies for s in w.outputs)
    return max(fetched, sum(runs(w.op) * s.bytes for w in copies for s in w.inputs))


def _traffic(
    step: TracedStep, share: Share, network: Network
) -> tuple[dict[str, dict[str, int]], int, float, float]:
    sent = {axis: {"weights": 0, "activations": 0} for axis, size in network.mesh.items() if size > 1}
    seconds, crossing = {"weights": 0.0, "activations": 0.0}, 0.0
    for work in share.work:
        if not work.among:
            continue
        kind = "weights" if step.is_weight(work.inputs[0].whole) else "activations"
        size = int(work.inputs[0].bytes * runs(work.op))
        size *= {"all-gather": parts(work.among), "all-reduce": 2}.get(work.name, 1)
        if work.name == "collective-permute":  # All of a device's part goes to the next stage.
            seconds[kind] += size * network.hop_seconds(work.among)
            crossing += size * bool(network.crossing(work.among, False))
            sent[next(iter(work.among)).axis][kind] += size
            continue
        exchange = work.name == "all-to-all"
        seconds[kind] += size * (network.exchange_seconds if exchange else network.seconds)(work.among)
        crossing += size * network.crossing(work.among, exchange)
        # The innermost axis carries the whole array, and each further one what is left to each device.
        for axis in reversed(sent):
            ways = parts(factor for factor in work.among if factor.axis == axis)
            sent[axis][kind] += size - size // ways
            size = size if exchange else size // ways
    return sent, int(crossing), seconds["weights"], seconds["activations"]
