"""The jitted functions of a run: initialise, step, evaluate."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxlayout import prng
from jaxlayout.adapters.interface import Arrays
from jaxlayout.errors import UserError
from jaxlayout.layout.paths import flatten
from jaxlayout.layout.record import ways
from jaxlayout.layout.shardings import sharding
from jaxlayout.step import cpu
from jaxlayout.step.arrangement import Arrangement
from jaxlayout.step.objective import Objective


class Program:
    """On an abstract mesh the functions can be traced, and on a real one compiled and run."""

    def __init__(self, arrangement: Arrangement, mesh: Mesh | AbstractMesh) -> None:
        self.arrangement, self.blueprint, self.mesh = arrangement, arrangement.blueprint, mesh
        self.objective = Objective(arrangement, mesh.abstract_mesh, cpu.is_cpu(mesh))
        self.replicated = sharding(mesh, ())
        self.shardings = {
            path: sharding(mesh, a.spec, a.memory) for path, a in arrangement.layout.arrays.items()
        }
        self.abstract_state = {
            path: jax.ShapeDtypeStruct(
                array.shape, self.blueprint.dtypes[path], sharding=self.shardings[path]
            )
            for path, array in arrangement.layout.arrays.items()
        }
        self._counter = jax.ShapeDtypeStruct((), jnp.int32, sharding=self.replicated)

    def abstract_batch(self, rows: int | None = None) -> dict[str, jax.ShapeDtypeStruct]:
        """A step's batch, or so many rows to evaluate."""
        accumulate = self.arrangement.step.train.accumulate
        lead = (accumulate,) if rows is None and accumulate > 1 else ()
        batch = {}
        for name, field in self.arrangement.inputs.items():
            axes, size = field.spec[0], rows or field.shape[0]
            while size % ways(axes, self.arrangement.layout.mesh):
                axes = axes[:-1]  # An evaluation's last batch runs unpadded, on the axes that divide it.
            spec = (*[()] * len(lead), axes, *field.spec[1:])
            shape = (*lead, size, *field.shape[1:])
            batch[name] = jax.ShapeDtypeStruct(shape, field.dtype, sharding=sharding(self.mesh, spec))
        return batch

    def trace_step(self) -> jax.stages.Traced:
        """`(state, updates done, batch) -> (state, updates done, metrics)`, with the state donated."""
        outputs = (self.shardings, self.replicated, self.replicated)
        return self._trace(
            self._step, outputs, self.abstract_state, self._counter, self.abstract_batch(), donate=(0,)
        )

    def compile_step(self) -> jax.stages.Compiled:
        return self.compile(self.trace_step())

    def compile_evaluation(self, rows: int) -> jax.stages.Compiled:
        """`(state, updates done, place of the first row, batch) -> metrics`."""
        arguments = (self.abstract_state, self._counter, self._counter, self.abstract_batch(rows))
        return self.compile(self._trace(self._evaluate, self.replicated, *arguments))

    def compile_gradient(self) -> jax.stages.Compiled:
        """`(state, updates done, batch) -> (gradients, loss)`, as the step computes them."""
        outputs = ({path: self._on_device(path) for path in self.blueprint.trained}, self.replicated)
        return self.compile(
            self._trace(self._gradient, outputs, self.abstract_state, self._counter, self.abstract_batch())
        )

    def initialise(self, batch: Arrays, given: Arrays) -> Arrays:
        """The state at step 0, made straight into its shards. `given` arrays are used up."""

        def initial_state(seeds: Arrays, batch: Arrays, given: Arrays) -> Arrays:
            if self.arrangement.step.train.accumulate > 1:
                batch = {name: field[0] for name, field in batch.items()}
            if self.arrangement.step.train.per_example.enabled:
                batch = {name: field[:1] for name, field in batch.items()}
            return self._members(
                lambda member, seeds: self.blueprint.initial_state(seeds, member, batch, given), seeds
            )

        arguments = (self.blueprint.seeds(), batch, given)
        donate = () if self.blueprint.members else (2,)
        return self.compile(self._trace(initial_state, self.shardings, *arguments, donate=donate))(*arguments)

    def counter(self, value: int) -> jax.Array:
        return jax.make_array_from_callback((), self.replicated, lambda _: jnp.int32.dtype.type(value))

    @functools.cached_property
    def all_finite(self) -> Callable[[Arrays], jax.Array]:
        """Whether the trained parameters are, for each member."""

        def finite(_: Any, state: Arrays) -> jax.Array:
            return jnp.stack([jnp.isfinite(state[path]).all() for path in self.blueprint.trained]).all()

        return self.compile(
            self._trace(
                lambda state: self._members(finite, self._fetched(state)),
                self.replicated,
                self.abstract_state,
            )
        )

    def compile(self, traced: jax.stages.Traced) -> jax.stages.Compiled:
        gathered = self.arrangement.gathered_bytes
        options = cpu.compiler_options(traced, gathered) if cpu.is_cpu(self.mesh) else None
        with self.blueprint.settings(self.mesh.abstract_mesh):
            return traced.lower().compile(options)

    def _trace(
        self, function: Any, outputs: Any, *arguments: Any, donate: tuple[int, ...] = ()
    ) -> jax.stages.Traced:
        with self.blueprint.settings(self.mesh.abstract_mesh):
            traced = jax.jit(function, out_shardings=outputs, donate_argnums=donate).trace(*arguments)
        # JAX makes a further argument of a tracer that is left over from the model's construction.
        if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(arguments)):
            raise UserError(
                "The model uses an array that is made from its random keys but is not part of its state: it "
                "is in a closure, a static field or a global. Keep it in a variable or an array attribute."
            )
        return traced

    def _step(self, state: Arrays, done: jax.Array, batch: Arrays) -> tuple[Arrays, jax.Array, Arrays]:
        blueprint, train = self.blueprint, self.arrangement.step.train

        def update(member: Any, state: Arrays) -> tuple[Arrays, Arrays]:
            arrays, keys = _model_arrays(state), _keys(state, done)

            def loss_at(params: Any) -> jax.Array:
                moved = arrays | flatten({"params": params})
                return self.objective.gradient(moved, batch, keys)[1].metrics["loss"]

            grads, outcome = self.objective.gradient(arrays, batch, keys)
            metrics, unclipped = dict(outcome.metrics), blueprint.optimizer_view(grads)
            if outcome.norms is not None:
                spread: dict[str, Any] = {"min": jnp.min, "median": jnp.median, "max": jnp.max}
                metrics |= {f"example_norm_{name}": take(outcome.norms) for name, take in spread.items()}
            if train.clip_norm is not None:
                wide = [grad.astype(jnp.promote_types(grad.dtype, jnp.float32)) for grad in grads.values()]
                metrics["grad_norm"] = norm = optax.tree.norm(wide)
                scale = train.clip_norm / jnp.maximum(norm, train.clip_norm)
                grads = {path: (grad * scale).astype(grad.dtype) for path, grad in grads.items()}
            params = blueprint.optimizer_view(state)
            updates, optimizer_state = blueprint.optimizer(member).update(
                blueprint.optimizer_view(grads),
                blueprint.optimizer_state(state),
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

        state, metrics = self._members(update, self._fetched(state))
        return state, done + 1, metrics

    def _gradient(self, state: Arrays, done: jax.Array, batch: Arrays) -> tuple[Arrays, jax.Array]:
        def gradient(_: Any, state: Arrays) -> tuple[Arrays, jax.Array]:
            grads, outcome = self.objective.gradient(_model_arrays(state), batch, _keys(state, done))
            return grads, outcome.metrics["loss"]

        return self._members(gradient, self._fetched(state))

    def _evaluate(self, state: Arrays, done: jax.Array, first: jax.Array, batch: Arrays) -> Arrays:
        def evaluate(_: Any, state: Arrays) -> Arrays:
            keys = {name: prng.by_name(key, "eval") for name, key in _keys(state, done).items()}
            if not self.arrangement.step.train.per_example.enabled:
                keys = prng.keys_at(keys, first)
            return self.objective.forward(_model_arrays(state), batch, keys, False, first).metrics

        return self._members(evaluate, self._fetched(state))

    def _members(self, function: Callable[[Any, Any], Any], arrays: Any) -> Any:
        """`function(member, that member's arrays)`, for the one model or for each of an ensemble."""
        if not self.arrangement.layout.ensemble:
            return function(0, arrays)
        size, axis = self.arrangement.layout.ensemble
        return jax.vmap(function, spmd_axis_name=axis)(jnp.arange(size), arrays)

    def _fetched(self, state: Mapping[str, jax.Array]) -> Arrays:
        arrays = self.arrangement.layout.arrays
        return {
            path: array if arrays[path].memory == "device" else jax.device_put(array, jax.memory.Space.Device)
            for path, array in state.items()
        }

    def _on_device(self, path: str) -> NamedSharding:
        return sharding(self.mesh, self.arrangement.layout.arrays[path].spec)


def _model_arrays(state: Arrays) -> Arrays:
    return {path: array for path, array in state.items() if path.startswith(("params/", "variables/"))}


def _keys(state: Arrays, done: jax.Array) -> Arrays:
    roots = {path.removeprefix("prng/"): key for path, key in state.items() if path.startswith("prng/")}
    return prng.keys_at(roots, done)
