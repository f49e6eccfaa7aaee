"""A traced step as one flat list of operations, in which a loop's body appears once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

from jaxlayout.trace.replay import opened

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_IDENTITIES = ("copy", "stop_gradient", "name", "optimization_barrier", "device_put")


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    size: int

    @classmethod
    def of(cls, aval: Any) -> "Value":
        shape = tuple(getattr(aval, "shape", ()))
        return cls(shape, getattr(aval, "dtype", None), math.prod(shape))

    @property
    def itemsize(self) -> int:
        return getattr(self.dtype, "itemsize", 0)


@dataclass(eq=False, slots=True)
class Loop:
    times: int
    """Iterations in a step, those of the loops around it included."""
    outer: "Loop | None"


@dataclass(eq=False, slots=True)
class Op:
    """One of JAX's primitives, or an edge of a loop.

    `enter` starts a carry, and `take_slice` takes one slice of a scanned array. `leave` ends a carry,
    from its new and its old value, and `collect` stacks the results. `barrier` makes a value exist.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    params: Mapping[str, Any]
    scope: str
    loop: Loop | None

    @property
    def times(self) -> int:
        return self.loop.times if self.loop else 1


@dataclass
class Graph:
    ops: list[Op] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    unseen: set[str] = field(default_factory=set)
    """Primitives whose work cannot be counted in full from the trace."""


def flatten_jaxpr(jaxpr: Any, platform: str | None = None) -> Graph:
    """`platform` chooses among the branches of `jax.lax.platform_dependent`."""
    graph = Graph(inputs=[Value.of(var.aval) for var in opened(jaxpr).invars])
    graph.outputs = _Flattener(graph, platform).inline(jaxpr, graph.inputs, "", None)
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if op.name == "leave" or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    graph.ops = kept[::-1]
    return graph


@dataclass
class _Flattener:
    graph: Graph
    platform: str | None

    def inline(self, jaxpr: Any, arguments: Sequence[Value], scope: str, loop: Loop | None) -> list[Value]:
        jaxpr = opened(jaxpr)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {var: Value.of(var.aval) for var in jaxpr.constvars}

        def read(atom: Any) -> Value:
            return Value.of(atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            inner = f"{scope}/{eqn.source_info.name_stack}"
            outputs = self._equation(eqn, [read(atom) for atom in eqn.invars], inner, loop)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[Value], scope: str, loop: Loop | None) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _IDENTITIES:
            return inputs
        if name == "remat2" and params["differentiated"] and params["prevent_cse"]:
            inputs = [self._edge("barrier", [value], value.shape, scope, loop) for value in inputs]
        if name in _CALLS:
            body = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            return self.inline(body, inputs, scope, loop)
        if name == "cond":
            return self.inline(self._branch(params), inputs[1:], scope, loop)
        if name == "scan":
            return self._loop(params["jaxpr"], inputs, *_scan_counts(params), params["length"], scope, loop)
        if name == "while":
            self.graph.unseen.add("while")
            inputs, consts = inputs[params["cond_nconsts"] :], params["body_nconsts"]
            return self._loop(params["body_jaxpr"], inputs, consts, len(inputs) - consts, 1, scope, loop)
        if name in ("shard_map", "pallas_call", "ffi_call", "custom_partitioning"):
            self.graph.unseen.add(name)
        outputs = [Value.of(var.aval) for var in eqn.outvars]
        self.graph.ops.append(Op(name, inputs, outputs, params, scope, loop))
        return outputs

    def _branch(self, params: Mapping[str, Any]) -> Any:
        """The branch for this platform, or else the longest."""
        for platforms, branch in zip(
            params.get("branches_platforms") or (), params["branches"], strict=False
        ):
            if platforms is None or self.platform in platforms:
                return branch
        return max(params["branches"], key=lambda branch: len(opened(branch).eqns))

    def _loop(
        self, body: Any, inputs: list[Value], consts: int, carries: int, length: int, scope: str, outer: Any
    ) -> list[Value]:
        loop = Loop(length * (outer.times if outer else 1), outer)
        old = [self._edge("enter", [v], v.shape, scope, loop) for v in inputs[consts : consts + carries]]
        slices = [self._edge("take_slice", [v], v.shape[1:], scope, loop) for v in inputs[consts + carries :]]
        results = self.inline(body, [*inputs[:consts], *old, *slices], scope, loop)
        stacks = [self._edge("collect", [v], (length, *v.shape), scope, loop) for v in results[carries:]]
        pairs = zip(results, old, strict=False)
        return [*(self._edge("leave", list(pair), pair[1].shape, scope, loop) for pair in pairs), *stacks]

    def _edge(self, name: str, inputs: list[Value], shape: tuple[int, ...], scope: str, loop: Any) -> Value:
        output = Value(shape, inputs[0].dtype, math.prod(shape))
        self.graph.ops.append(Op(name, inputs, [output], {}, scope, loop))
        return output


def _scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many operands are constants, and how many are carried."""
    if "num_consts" in params:  # Before jax 0.12.
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)
