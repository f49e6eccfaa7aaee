"""For gpu_llama.py: the step that `jaxlayout train` compiles."""

import jax

from jaxlayout.config.compose import load_config
from jaxlayout.layout.mesh import build_mesh
from jaxlayout.step.blueprint import Blueprint
from jaxlayout.step.placement import arrange
from jaxlayout.step.program import Program


def prepare(setting, overrides=()):
    sizes = ("vocab_size", "width", "layers", "heads", "kv_heads", "mlp_width")
    config = load_config(
        overrides=[
            *("model=llama", "loss=next_token", "data=synthetic", "optimizer=adamw", "model.tie=true"),
            *(f"model.{name}={getattr(setting, name)}" for name in sizes),
            f"data.length={setting.length}",
            f"optimizer.learning_rate={setting.learning_rate}",
            f"train.batch_size={setting.batch}",
            "train.compute_dtype=bfloat16",
            "train.clip_norm=1.0",
            *overrides,
        ]
    )
    mesh = build_mesh(config.mesh, jax.devices()[:1])
    program = Program(arrange(Blueprint.of(config), dict(mesh.shape), config.layout, config.train), mesh)
    fields = program.abstract_batch()
    shardings = {name: field.sharding for name, field in fields.items()}
    blank = {name: jax.numpy.zeros_like(field) for name, field in fields.items()}
    state, done = program.initialise(jax.device_put(blank, shardings), {}), program.counter(0)
    compiled = program.compile_step()

    def step(tokens):
        nonlocal state, done
        batch = jax.device_put({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}, shardings)
        state, done, metrics = compiled(state, done, batch)
        return metrics["loss"]

    return jax.devices()[0].device_kind, f"jax {jax.__version__}", step
