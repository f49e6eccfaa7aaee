"""Rewrites a traced loss, so that an unmodified model gathers each weight where it uses it.

The compiler, left alone with split weights, may move activations instead of weights, and even return wrong
gradients. So every use of a weight is constrained to its spec without the batch axes. Doing that on the jaxpr
reaches every library's models alike, inside scans too. Rematerialisation is applied here for the same reason:
a jaxpr is pure, so no library's state has to be carried through `jax.checkpoint`.
"""

import functools
import itertools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh

from jaxlayout.errors import UserError
from jaxlayout.layout.record import Spec
from jaxlayout.layout.shardings import sharding

_MARK = re.compile(r"remat\.(\w+)\.\w{8}")
_MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_VIEWS = ("reshape", "broadcast_in_dim", "transpose", "squeeze", "slice", "convert_element_type", "rev")


def remat_mark(path: str, policy: str) -> Any:
    """A context for a module's call. `rewritten` rematerialises what is traced inside it."""
    return jax.named_scope(f"remat.{policy}.{zlib.crc32(path.encode()):08x}")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["value"], meta_fields=["stored", "used", "views"]
)
@dataclass(frozen=True)
class Weight:
    """A parameter, or a part of one, that has not been gathered yet."""

    value: Any
    stored: Spec
    used: Spec
    views: tuple[Callable[[Any], Any], ...] = ()
    """Reshapes and the like, held until the gather so that the backward pass need not keep their results."""

    def dims(self, value: Any, order: Sequence[int | None]) -> "Weight":
        """The same weight as `value`, whose dimensions are these of ours."""
        stored, used = (
            tuple(() if d is None else spec[d] for d in order) for spec in (self.stored, self.used)
        )
        return Weight(value, stored, used)


def gather(weight: Any, mesh: AbstractMesh) -> Any:
    if not isinstance(weight, Weight):
        return weight
    value = weight.value
    if mesh.size > 1:
        # Transposed, this puts the gradient into the weight's own shards.
        value = jax.lax.with_sharding_constraint(value, sharding(mesh, weight.stored))
    if weight.used != weight.stored:
        value = jax.lax.with_sharding_constraint(value, sharding(mesh, weight.used))
    return functools.reduce(lambda value, view: view(value), weight.views, value)


def rewritten(function: Callable[[Any], Any], weights: Any, mesh: AbstractMesh, flat: bool = False) -> Any:
    """`function(weights)`, with each `Weight` gathered where it is used and marked calls rematerialised.

    With `flat`, a stack of rows times a weight becomes one plain matrix product, whose gradient the CPU's
    compiler handles far better.
    """
    values = jax.tree.map(lambda leaf: leaf.value if _is_weight(leaf) else leaf, weights, is_leaf=_is_weight)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(values)
    outputs = _Interpreter(mesh, flat).run(traced, jax.tree.leaves(weights, is_leaf=_is_weight))
    return jax.tree.unflatten(jax.tree.structure(shapes), [gather(output, mesh) for output in outputs])


@dataclass(frozen=True)
class _Interpreter:
    mesh: AbstractMesh
    flat: bool
    in_loop: bool = False
    in_remat: bool = False

    def run(self, traced: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, consts = (
            (traced.jaxpr, traced.consts) if isinstance(traced, core.ClosedJaxpr) else (traced, ())
        )
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))
        self._equations(jaxpr.eqns, values, jaxpr.outvars, depth=0)
        return [_read(values, var) for var in jaxpr.outvars]

    def _equations(
        self, eqns: Sequence[Any], values: dict[Any, Any], results: Sequence[Any], depth: int
    ) -> None:
        """Evaluate `eqns` into `values`. They lie inside `depth` marks that are dealt with."""
        last_use = {var: index for index, eqn in enumerate(eqns) for var in _variables(eqn.invars)}
        last_use |= dict.fromkeys(_variables(results), len(eqns))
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
                    outputs = self._equation(eqn, [_read(values, var) for var in eqn.invars])
                values.update(zip(eqn.outvars, outputs, strict=True))

    def _remat(
        self, eqns: list[Any], values: dict[Any, Any], needed: list[Any], mark: str, depth: int
    ) -> Any:
        inputs = list(dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars) if var in values))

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
        weights = [operand for operand in operands if _is_weight(operand)]
        marked = any(_has_marks(inner) for inner in core.jaxprs_in_params(eqn.params))
        if not weights and not marked:
            return _bind(eqn, operands)
        if name == "jit":
            return self.run(eqn.params["jaxpr"], operands)
        if name in ("scan", "remat2"):
            return self._inside(eqn, operands)
        if marked:
            raise UserError(
                f"A layout.remat rule matches a module that runs inside JAX's `{name}`, where it cannot be "
                "applied. Match the module that contains that call instead."
            )
        if len(weights) == 1 and operands[0] is weights[0] and (view := _view(eqn, operands)):
            return [view]

        def use(*operands: Any) -> list[Any]:
            arrays = [gather(operand, self.mesh) for operand in operands]
            return _flat_product(eqn, *arrays) if self.flat and _is_stacked(eqn) else _bind(eqn, arrays)

        if _keeps_operands(eqn) and not self.in_remat and any(w.stored != w.used for w in weights):
            # The backward pass gathers again, instead of keeping every layer's gathered weights.
            return jax.checkpoint(use, prevent_cse=not self.in_loop)(*operands)
        return use(*operands)

    def _inside(self, eqn: Any, operands: list[Any]) -> list[Any]:
        """Bind a scan or a checkpoint again, with its body rewritten."""
        old = eqn.params["jaxpr"]
        avals: list[Any] = [
            var.aval for var in (old.jaxpr if isinstance(old, core.ClosedJaxpr) else old).invars
        ]
        is_scan = eqn.primitive.name == "scan"
        inner = replace(self, in_loop=self.in_loop or is_scan, in_remat=not is_scan)
        outside, pieces = [], []
        for operand, aval in zip(operands, avals, strict=True):
            stacked = _is_weight(operand) and operand.value.ndim > aval.ndim
            if _is_weight(operand) and (operand.views or (stacked and operand.stored[0])):
                operand = gather(operand, self.mesh)
            outside.append(operand.value if _is_weight(operand) else operand)
            pieces.append(
                operand.dims(None, range(stacked, operand.value.ndim)) if _is_weight(operand) else None
            )
        passed_on: list[Weight | None] = []

        def body(*values: Any) -> list[Any]:
            arguments = [
                replace(p, value=value) if p else value for p, value in zip(pieces, values, strict=True)
            ]
            outputs = inner.run(old, arguments)
            passed_on.extend(out if _is_weight(out) and not out.views else None for out in outputs)
            return [
                w.value if w else gather(out, self.mesh) for w, out in zip(passed_on, outputs, strict=True)
            ]

        if is_scan:
            outputs = _bind(eqn, outside, jaxpr=jax.make_jaxpr(body)(*avals))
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


def _is_stacked(eqn: Any) -> bool:
    """Whether this is `rows @ matrix`, with the rows in more than one dimension."""
    if eqn.primitive.name != "dot_general":
        return False
    (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
    rows, matrix = (var.aval.ndim for var in eqn.invars)
    return rows > 2 and matrix == 2 and tuple(contracted) == (rows - 1,) and not batched


def _flat_product(eqn: Any, rows: Any, matrix: Any) -> list[Any]:
    (_, contracted), batched = eqn.params["dimension_numbers"]
    flat = jax.lax.collapse(rows, 0, rows.ndim - 1)
    (product,) = _bind(eqn, [flat, matrix], dimension_numbers=(((1,), contracted), batched))
    return [product.reshape(eqn.outvars[0].aval.shape)]


def _keeps_operands(eqn: Any) -> bool:
    """Whether the backward pass needs the weight itself. A custom rule may, unless it is a whole loss."""
    name = eqn.primitive.name
    return name in _MATMULS or (name == "custom_vjp_call" and eqn.outvars[0].aval.ndim > 0)


def _view(eqn: Any, operands: list[Any]) -> Weight | None:
    """The result as a weight, where this equation only rearranges one."""
    weight, name = operands[0], eqn.primitive.name
    if not weight.views:
        shape, order = weight.value.shape, None
        if name in ("convert_element_type", "copy", "stop_gradient"):
            order = [*range(len(shape))]
        elif name == "transpose":
            order = eqn.params["permutation"]
        elif name == "squeeze":
            order = [dim for dim in range(len(shape)) if dim not in eqn.params["dimensions"]]
        elif name in ("slice", "dynamic_slice"):
            sizes = zip(shape, eqn.outvars[0].aval.shape, weight.stored, strict=True)
            order = None if any(axes and old != new for old, new, axes in sizes) else [*range(len(shape))]
        if order is not None:
            return weight.dims(_bind(eqn, [weight.value, *operands[1:]])[0], order)
    if name in _VIEWS and len(operands) == 1:
        return replace(weight, views=(*weight.views, lambda value: _bind(eqn, [value])[0]))
    return None


def _bind(eqn: Any, operands: Sequence[Any], **changed: Any) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed))
    return result if eqn.primitive.multiple_results else [result]


def _is_weight(value: Any) -> bool:
    return isinstance(value, Weight)


def _read(values: Mapping[Any, Any], var: Any) -> Any:
    return var.val if isinstance(var, core.Literal) else values[var]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _marks(eqn: Any) -> list[str]:
    return [found[0] for found in _MARK.finditer(str(eqn.source_info.name_stack))]


def _has_marks(jaxpr: Any) -> bool:
    return any(_marks(eqn) or any(map(_has_marks, core.jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns)
