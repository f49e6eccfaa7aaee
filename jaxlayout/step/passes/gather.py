"""A weight on its way from its shards to the operation that uses it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jaxlayout.layout.record import Spec
from jaxlayout.layout.shardings import sharding
from jaxlayout.trace.replay import bind

_VIEWS = ("reshape", "broadcast_in_dim", "transpose", "squeeze", "slice", "convert_element_type", "rev")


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


def is_weight(value: Any) -> bool:
    return isinstance(value, Weight)


def rearranged(eqn: Any, operands: list[Any]) -> Weight | None:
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
            return weight.dims(bind(eqn, [weight.value, *operands[1:]])[0], order)
    if name in _VIEWS and len(operands) == 1:
        return replace(weight, views=(*weight.views, lambda value: bind(eqn, [value])[0]))
    return None
