"""Products that the partitioner gets wrong when it is left to itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.random_models import LAYERS, TOLERANCE, error, random_case
from jaxlayout.config.schema import MeshConfig
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.layout.paths import flatten, nest
from jaxlayout.run.start import initial_state
from jaxlayout.step import update
from jaxlayout.step.passes.guard import after, guard_products
from jaxlayout.trace.graph import flat, read
from tests.runs import CUBE, assert_close, first_gradient, program

pytestmark = pytest.mark.core
AXES = {"data": 2, "fsdp": 2, "tensor": 2}


def test_the_smallest_faulty_product_is_right_though_neither_operand_is_a_weight():
    mesh = build_mesh(MeshConfig(AXES), jax.devices("cpu"))
    rows, both = (NamedSharding(mesh, P(first, "tensor")) for first in (("data", "fsdp"), "fsdp"))
    a, b = np.arange(128.0, dtype="f4").reshape(16, 8), np.arange(64.0, dtype="f4").reshape(8, 8)
    arguments = jax.device_put((a, b), (rows, both))
    traced = jax.jit(lambda a, b: jnp.einsum("ij,kj->ik", a, b), out_shardings=rows).trace(*arguments)
    guarded = jax.jit(
        after([guard_products], traced, arguments, rows, mesh.abstract_mesh), out_shardings=rows
    )
    np.testing.assert_array_equal(guarded(*arguments), a @ b.T)


@pytest.mark.parametrize("spec", [(("fsdp",), ("tensor",)), (("tensor",), ("fsdp",))])
@pytest.mark.parametrize("layer", ["normalised", "carried"])
def test_weights_that_pass_through_arithmetic_or_a_carry(layer, spec):
    assert error([layer], 8, 16, AXES, lambda _: spec) < TOLERANCE


@pytest.mark.parametrize("layers", np.array_split(list(LAYERS), 4), ids=", ".join)
def test_every_kind_of_layer_with_both_axes_on_every_weight(layers):
    specs = {1: (("fsdp", "tensor"),), 2: (("fsdp",), ("tensor",)), 3: (("fsdp",), (), ("tensor",))}
    assert error(layers.tolist(), 8, 16, AXES, lambda shape: specs[len(shape)]) < TOLERANCE


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_random_models_under_random_layouts(number):
    assert error(*random_case(number)) < TOLERANCE


def test_an_optimizers_own_products_are_guarded():
    muon = ["optimizer._target_=optax.contrib.muon", "model.width=8", "model.layers=1"]
    params, _, grads, _ = first_gradient(program(*muon))
    optimizer = optax.contrib.muon(0.1)
    updates, _ = jax.jit(optimizer.update)(nest(grads), optimizer.init(nest(params)), nest(params))
    built = program(*muon, *CUBE, "+layout.params.both={match:**/kernel,spec:[fsdp,tensor]}")
    traced = built.trace_step()
    batch = jax.device_put(
        first_gradient(built)[1], {k: v.sharding for k, v in built.abstract_batch().items()}
    )
    state, *_ = built.compile(traced)(initial_state(built, batch), built.counter(0), batch)
    assert_close({path: state[path] - params[path] for path in params}, flatten(updates), 1e-4)
    ops = flat(read(traced.jaxpr).ops)
    pinned = {op.outputs[0] for op in ops if op.name == "sharding_constraint"}
    own = [op for op in ops if op.name == "dot_general" and update.SCOPE in op.scope]
    assert own and all(pinned.issuperset(op.inputs) for op in own)
