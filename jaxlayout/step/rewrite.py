"""Rewrites a traced loss, so that an unmodified model gathers each weight where it uses it.

The compiler, left alone with split weights, may move activations instead of weights, and even return wrong
gradients. So every use of a weight is constrained to its spec without the batch axes. Doing that on the jaxpr
reaches every library's models alike, inside scans too. Rematerialisation is applied here for the same reason:
a jaxpr is pure, so no library's state has to be carried through `jax.checkpoint`.
"""

import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.sharding import AbstractMesh

from jaxlayout.errors import UserError
from jaxlayout.step.passes.gather import Weight, gather, is_weight, rearranged
from jaxlayout.step.passes.plain_products import plain_product
from jaxlayout.trace.replay import bind, inside, opened, read, variables

_MARK = re.compile(r"remat\.(\w+)\.\w{8}")
_MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def remat_mark(path: str, policy: str) -> Any:
    """A context for a module's call. `rewritten` rematerialises what is traced inside it."""
    return jax.named_scope(f"remat.{policy}.{zlib.crc32(path.encode()):08x}")


def rewritten(function: Callable[[Any], Any], weights: Any, mesh: AbstractMesh, for_cpu: bool = False) -> Any:
    """`function(weights)`, with each `Weight` gathered where it is used and marked calls rematerialised.

    `for_cpu` makes products plain, and gathers light weights only once. The mesh must split only the batch.
    """
    values = jax.tree.map(lambda leaf: leaf.value if is_weight(leaf) else leaf, weights, is_leaf=is_weight)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(values)
    outputs = _Interpreter(mesh, for_cpu).run(traced, jax.tree.leaves(weights, is_leaf=is_weight))
    return jax.tree.unflatten(jax.tree.structure(shapes), [gather(output, mesh) for output in outputs])


@dataclass(frozen=True)
class _Interpreter:
    mesh: AbstractMesh
    for_cpu: bool
    in_loop: bool = False
    in_remat: bool = False

    def run(self, traced: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, consts = opened(traced), getattr(traced, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))
        self._equations(jaxpr.eqns, values, jaxpr.outvars, depth=0)
        return [read(values, var) for var in jaxpr.outvars]

    def _equations(
        self, eqns: Sequence[Any], values: dict[Any, Any], results: Sequence[Any], depth: int
    ) -> None:
        """Evaluate `eqns` into `values`. They lie inside `depth` marks that are dealt with."""
        last_use = {var: index for index, eqn in enumerate(eqns) for var in variables(eqn.invars)}
        last_use |= dict.fromkeys(variables(results), len(eqns))
        done = 0
        for mark, grouped in itertools.groupby(eqns, lambda eqn: _marks(eqn)[depth : depth + 1]):
            group = list(grouped)
            done += len(group)
            if mark:
                needed = [var for eqn in group for var in eqn.outvars if last_use.get(var, -1) >= done]
                values.update(zip(needed, self._remat(group, values, needed, mark[0], depth), strict=True))
                continue
            for eqn in group:
                names = source_info_util.current_name_stack() + eqn.source_info.name_stack
                with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
                    outputs = self._equation(eqn, [read(values, var) for var in eqn.invars])
                values.update(zip(eqn.outvars, outputs, strict=True))

    def _remat(
        self, eqns: list[Any], values: dict[Any, Any], needed: list[Any], mark: str, depth: int
    ) -> Any:
        inputs = list(dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var in values))

        def body(arguments: list[Any]) -> list[Any]:
            inner = dict(zip(inputs, arguments, strict=True))
            replace(self, in_remat=True)._equations(eqns, inner, needed, depth + 1)
            return [inner[var] for var in needed]

        name = mark.split(".")[1]
        policy = None if name == "full" else getattr(jax.checkpoint_policies, name)
        return jax.checkpoint(body, policy=policy, prevent_cse=not self.in_loop)(
            [values[var] for var in inputs]
        )

    def _equation(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        weights = [operand for operand in operands if is_weight(operand)]
        marked = any(map(_marks, inside(eqn)))
        if not weights and not marked:
            return self._apply(eqn, operands)
        if name == "jit":
            return self.run(eqn.params["jaxpr"], operands)
        if name in ("scan", "remat2"):
            return self._loop_or_checkpoint(eqn, operands)
        if marked:
            raise UserError(
                f"A layout.remat rule matches a module that runs inside JAX's `{name}`, where it cannot be "
                "applied. Match the module that contains that call instead."
            )
        if len(weights) == 1 and operands[0] is weights[0] and (view := rearranged(eqn, operands)):
            return [view]

        def use(*operands: Any) -> list[Any]:
            return self._apply(eqn, [gather(operand, self.mesh) for operand in operands])

        split = any(weight.stored != weight.used for weight in weights)
        if split and _keeps_operands(eqn) and not self.in_remat and not self._is_light(eqn, operands):
            # The backward pass gathers again, instead of keeping every layer's gathered weights.
            return jax.checkpoint(use, prevent_cse=not self.in_loop)(*operands)
        return use(*operands)

    def _is_light(self, eqn: Any, operands: list[Any]) -> bool:
        """On CPU a gather overlaps with nothing, so a weight is kept if its activations are larger."""
        sizes = [var.aval.size for var in (*eqn.invars, *eqn.outvars)]
        weights = sum(size for size, operand in zip(sizes, operands, strict=False) if is_weight(operand))
        return self.for_cpu and weights <= (sum(sizes) - weights) / self.mesh.size

    def _apply(self, eqn: Any, arrays: list[Any]) -> list[Any]:
        if not self.for_cpu or eqn.primitive.name != "dot_general":
            return bind(eqn, arrays)

        def dot(left: jax.Array, right: jax.Array, numbers: Any) -> jax.Array:
            return bind(eqn, [left, right], dimension_numbers=numbers)[0]

        left, right = map(jnp.asarray, arrays)
        return [plain_product(dot, left, right, eqn.params["dimension_numbers"])]

    def _loop_or_checkpoint(self, eqn: Any, operands: list[Any]) -> list[Any]:
        """Bind a scan or a checkpoint again, with its body rewritten."""
        old = eqn.params["jaxpr"]
        avals: list[Any] = [var.aval for var in opened(old).invars]
        is_scan = eqn.primitive.name == "scan"
        inner = replace(self, in_loop=self.in_loop or is_scan, in_remat=not is_scan)
        outside, pieces = [], []
        for operand, aval in zip(operands, avals, strict=True):
            stacked = is_weight(operand) and operand.value.ndim > aval.ndim
            if is_weight(operand) and (operand.views or (stacked and operand.stored[0])):
                operand = gather(operand, self.mesh)
            outside.append(operand.value if is_weight(operand) else operand)
            pieces.append(
                operand.dims(None, range(stacked, operand.value.ndim)) if is_weight(operand) else None
            )
        passed_on: list[Weight | None] = []

        def body(*values: Any) -> list[Any]:
            arguments = [
                replace(p, value=value) if p else value for p, value in zip(pieces, values, strict=True)
            ]
            outputs = inner.run(old, arguments)
            passed_on.extend(out if is_weight(out) and not out.views else None for out in outputs)
            return [
                w.value if w else gather(out, self.mesh) for w, out in zip(passed_on, outputs, strict=True)
            ]

        if is_scan:
            outputs = bind(eqn, outside, jaxpr=jax.make_jaxpr(body)(*avals))
        else:
            # Unlike the primitive, this takes the constants that an inlined `jit` brings.
            options = {name: eqn.params[name] for name in ("policy", "prevent_cse")}
            outputs = jax.checkpoint(body, **options)(*outside)
        return [
            weight.dims(out, [None] * (out.ndim - len(weight.stored)) + [*range(len(weight.stored))])
            if weight
            else out
            for weight, out in zip(passed_on, outputs, strict=True)
        ]


def _keeps_operands(eqn: Any) -> bool:
    """Whether the backward pass needs the weight itself. A custom rule may, unless it is a whole loss."""
    name = eqn.primitive.name
    return name in _MATMULS or (name == "custom_vjp_call" and eqn.outvars[0].aval.ndim > 0)


def _marks(eqn: Any) -> list[str]:
    return [found[0] for found in _MARK.finditer(str(eqn.source_info.name_stack))]
