"""One process of a job that does several things in turn, since starting is what takes the time."""

import json
import sys

import jax
import optax

import jaxlayout
from jaxlayout.cli.main import main
from jaxlayout.config.compose import load_config
from jaxlayout.run.driver import train
from tests.runs import REGRESSION


def refusal(*overrides):
    try:
        train(load_config(REGRESSION, [*overrides, "mesh.simulate=2", *keys]))
    except jaxlayout.UserError as error:
        return str(error)


def ones(key):
    return {"w": jax.numpy.ones((64, 64))}


commands, keys = json.loads(sys.argv[1]), sys.argv[2:]
setup = jaxlayout.Setup(None, ["mesh=fsdp", "mesh.simulate=2", "run_dir=own", *keys])
state = setup.init(ones, optax.sgd(0.1))
setup.save(state, 7, wait=True)
restored, step = setup.restore(state)
me = jax.process_index()
seen = {
    "own_loop": [setup.mesh.size, step, float(restored["params"]["w"].sum())],
    "differing": refusal(f"prng.seed={me}", f"optimizer.learning_rate=0.{me + 1}", "run_dir=refused"),
    "reordered": refusal(*[f"+mesh.axes.{axis}=1" for axis in ("ab", "ba")[me]], "run_dir=refused"),
    "other_data": refusal("data._target_=tests.run.probes.longer_on_process_1", "run_dir=refused"),
    "other_tokenizer": refusal("data._target_=tests.run.probes.numbered_by_process", "run_dir=refused"),
    "other_stream": refusal(
        "data._target_=tests.run.probes.streamed",
        *("+data.without=3", "+data.by_process=true", "train.eval_batches=0", "model.layers=1"),
        "run_dir=other_stream",
    ),
}
with open(f"seen.{me}", "w") as file:
    json.dump(seen, file)
for command in commands:
    assert main(["train", *command, "mesh.simulate=2", *keys]) == 0
