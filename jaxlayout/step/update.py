"""One member's update: from a gradient to the next state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxlayout.adapters.interface import Arrays
from jaxlayout.layout.paths import flatten
from jaxlayout.step.gradients import Outcome
from jaxlayout.step.state import State, model_arrays

SCOPE = "jaxlayout.update"
"""Names the operations that follow the gradient, which is how a plan tells gradients from activations."""


def update(
    kinds: State,
    member: Any,
    state: Arrays,
    gradient: Callable[[Arrays], tuple[Arrays, Outcome]],
    clip_norm: float | None,
) -> tuple[Arrays, Arrays]:
    """The next state, and the step's metrics. `gradient` takes the model's arrays."""
    arrays = model_arrays(state)

    def loss_at(params: Any) -> jax.Array:
        return gradient(arrays | flatten({"params": params}))[1].metrics["loss"]

    grads, outcome = gradient(arrays)
    metrics, unclipped = dict(outcome.metrics), kinds.optimizer_view(grads)
    if outcome.norms is not None:
        spread: dict[str, Any] = {"min": jnp.min, "median": jnp.median, "max": jnp.max}
        metrics |= {f"example_norm_{name}": take(outcome.norms) for name, take in spread.items()}
    with jax.named_scope(SCOPE):
        if clip_norm is not None:
            wide = [grad.astype(jnp.promote_types(grad.dtype, jnp.float32)) for grad in grads.values()]
            metrics["grad_norm"] = norm = optax.tree.norm(wide)
            scale = clip_norm / jnp.maximum(norm, clip_norm)
            grads = {path: (grad * scale).astype(grad.dtype) for path, grad in grads.items()}
        params = kinds.optimizer_view(state)
        updates, optimizer_state = kinds.optimizer(member).update(
            kinds.optimizer_view(grads),
            kinds.optimizer_state(state),
            params,
            value=metrics["loss"],
            grad=unclipped,
            value_fn=loss_at,
        )
        changed = flatten({"params": optax.apply_updates(params, updates), "optimizer": optimizer_state})
        # A schedule's float32 can promote lower-precision state, which must keep its type.
        changed = {
            path: a if a.dtype == state[path].dtype else a.astype(state[path].dtype)
            for path, a in changed.items()
        }
    return state | outcome.variables | changed, metrics
