"""A small training state with every awkward kind of value, and ways to save and compare it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlayout.checkpoint.save import Saver
from jaxlayout.config.schema import LayoutConfig, MeshConfig, Rule
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.layout.paths import flatten
from jaxlayout.layout.record import Leaf
from jaxlayout.layout.resolver import resolve
from jaxlayout.layout.shardings import tree_shardings

RUN = {"ensemble": None, "streams": {"params": {"seed": 3}, "data": {"seed": 3}}}
RULES = LayoutConfig(params={"all": Rule(("**",), split=("fsdp",), min_size=16, optional=True)})


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def state():
    params = {
        "blocks": {i: {"kernel": random(16, 8, seed=i), "bias": random(8, seed=i)} for i in range(2)},
        "embed.table": random(24, 8, dtype=jnp.bfloat16),
    }
    adam, *rest = optax.adamw(1e-3).init(params)
    moments = jax.tree.map(lambda x: x * x, params)
    return {
        "params": params,
        "variables": {"norm": {"mean": random(8), "seen": np.bool_(True)}, "unused": {}},
        "optimizer": (adam._replace(count=np.int32(7), mu=params, nu=moments), *rest),
        "prng": {"params": jax.random.key(1), "layers": jax.random.split(jax.random.key(2, impl="rbg"), 4)},
    }


def placed(tree, fsdp=4, rules=RULES, ensemble=None):
    """The tree on eight devices, and its layout."""
    mesh = build_mesh(MeshConfig({"data": -1, "fsdp": fsdp}))
    leaves = []
    for path, array in flatten(tree).items():
        parent = "params/" + path.split("/", 3)[-1] if "/mu/" in path or "/nu/" in path else None
        dims = tuple(range(array.ndim - bool(ensemble))) if parent else ()
        leaves.append(Leaf.of(path, array, parent=parent, parent_dims=dims))
    layout = resolve(leaves, rules, dict(mesh.shape), ensemble)
    shardings = tree_shardings(layout, mesh, tree)
    if jax.process_count() > 1:  # device_put takes no keys there.
        return jax.jit(lambda: tree, out_shardings=shardings)(), layout
    return jax.device_put(tree, shardings), layout


def save(path, tree, step=7, run=RUN, **placing):
    tree, layout = placed(tree, **placing)
    saver = Saver()
    saver.save(path, tree, layout=layout, step=step, run=run)
    saver.wait()
    return path


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def targets(tree, **placing):
    return flatten(abstract(placed(tree, **placing)[0]))


def bits(tree):
    """Each leaf's dtype, shape and bytes, by path."""

    def of(leaf):
        if isinstance(leaf, str | int | float):
            return type(leaf), leaf
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return (
            str(leaf.dtype),
            leaf.shape,
            np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes(),
        )

    return {path: of(leaf) for path, leaf in flatten(tree).items()}


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def snapshot(folder):
    return {path: path.read_bytes() for path in files(folder)}


def flip(file, at=0):
    content = bytearray(file.read_bytes())
    content[at % len(content)] ^= 0x02
    file.write_bytes(content)
