"""A run as shapes and pure functions, before any mesh is chosen and with nothing allocated."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from jaxlayout import prng
from jaxlayout.adapters.interface import Arrays, without_mesh
from jaxlayout.adapters.model import Model
from jaxlayout.config import targets
from jaxlayout.config.recipes import TARGET_NODES, options
from jaxlayout.config.schema import Config
from jaxlayout.data.batches import Batches
from jaxlayout.errors import UserError, suggestion
from jaxlayout.layout.mesh import abstract_mesh
from jaxlayout.layout.optimizer_state import optimizer_leaves
from jaxlayout.layout.paths import flatten, map_with_path, nest
from jaxlayout.layout.patterns import check_patterns, matches
from jaxlayout.layout.record import Leaf
from jaxlayout.layout.step import Modules
from jaxlayout.step.hooks import Survey
from jaxlayout.step.optimizer import build_optimizer

_PRECISIONS = ("default", "high", "highest", "bfloat16", "tensorfloat32", "float32")


def require_nodes(config: Config) -> None:
    for name in TARGET_NODES:
        if getattr(config, name) is None:
            raise UserError(
                f"The config has no {name}. Give a recipe, such as +recipe=quickstart, a {name} node with a "
                f"`_target_`, or {name}=NAME with one of: {', '.join(options(name))}."
            )


class Blueprint:
    """The state is a flat dict of arrays by path. `leaves` describes it; the functions are one member's."""

    def __init__(self, config: Config) -> None:
        require_nodes(config)
        assert config.model and config.loss
        self.config = config
        self.streams = prng.resolve_streams(config.prng)
        self._check_mapped_streams()
        self.model = Model(config.model, config.loss)
        self.source = self._source("train")
        if self.source is None:
            raise UserError("data._target_ returned None for split='train'. Only 'eval' may be absent.")
        self.batches = Batches(self.source, config.train.batch_size, self.streams["data"].seed)
        self.fields = {
            name: Leaf(name, shape, str(dtype)) for name, (shape, dtype) in self.batches.fields.items()
        }
        with self.settings():
            self._keys = jax.eval_shape(lambda: prng.root_keys(self.streams, prng.seed_words(self.streams)))
            arrays = jax.eval_shape(self.model.initialise, self._keys, self._abstract_batch())
            self.trained = self._trained_paths()
            params = self.optimizer_view(arrays)
            self._optimizer_state = jax.eval_shape(self._init_optimizer, params)
            leaves = [
                *self.model.adapter.leaves,
                *optimizer_leaves(self._init_optimizer, params, self._optimizer_state),
            ]
        self._model_arrays = arrays
        leaves += [Leaf.of(f"prng/{name}", key) for name, key in self._keys.items()]
        self.members = (config.train.ensemble.size,) if config.train.ensemble.size else ()
        self.leaves = [replace(leaf, shape=self.members + leaf.shape) for leaf in leaves]
        self.dtypes = {
            path: a.dtype for path, a in (arrays | self.pack(self._optimizer_state, self._keys)).items()
        }
        if config.train.per_example.enabled and self.model.adapter.has_statistics:
            raise UserError(
                "train.per_example cannot train a model with batch statistics, such as BatchNorm's: "
                "an example taken alone has no batch to take them from. Use LayerNorm or GroupNorm."
            )

    @contextlib.contextmanager
    def settings(self, mesh: AbstractMesh | None = None) -> Iterator[None]:
        """JAX's switches for this run, which tracing and compiling both read.

        There is always a mesh in context, since a model may constrain its own arrays by axis name.
        """
        precision = self.config.train.matmul_precision
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.threefry_partitionable(self.config.prng.partitionable))
            mesh = mesh or abstract_mesh(dict.fromkeys(self.config.mesh.axes, 1))
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            try:
                if precision is not None:
                    stack.enter_context(jax.default_matmul_precision(precision))
            except ValueError:
                hint = suggestion(str(precision), _PRECISIONS)
                raise UserError(f"train.matmul_precision cannot be '{precision}'. {hint}") from None
            yield

    @functools.cached_property
    def eval_batches(self) -> Batches | None:
        source = None if self.config.train.eval_batches == 0 else self._source("eval")
        return None if source is None else Batches(source, self.config.train.batch_size, seed=0)

    @functools.cached_property
    def modules(self) -> Modules:
        """The modules that the loss calls, in order. Asking traces the loss, so its mistakes show too."""
        rules = [*self.config.layout.activations.values(), *self.config.layout.remat.values()]
        # A model that stacks its layers as it runs cannot have them told apart, so those are left alone.
        choices = (["**"], [pattern for rule in rules for pattern in rule.match])
        with self.settings():
            # Tables that a model caches as it is traced, as Equinox's rotary ones, must suit every mesh.
            for meshless, patterns in itertools.product((True, False), choices):
                try:
                    with without_mesh() if meshless else contextlib.nullcontext():
                        return self._survey(patterns)
                except Exception as error:
                    cause = error
            self._survey([])  # The model's own errors show here.
        raise UserError(
            f"The model runs, but not with a rule on the modules {', '.join(choices[1])}: "
            f"{cause!r:.200}\n"
            "Layers that a model stacks into one tree as it runs cannot be told apart. In layout.activations "
            "and layout.remat, match the module around them instead."
        )

    def initial_state(self, seeds: Arrays, member: Any, batch: Arrays, given: Arrays) -> Arrays:
        """`given` replaces some of the model's arrays, before the optimizer sees them."""
        roots = prng.root_keys(self.streams, seeds)
        keys = {name: prng.by_name(key, "init") for name, key in roots.items()}
        arrays = self.model.initialise(keys, batch) | given
        return arrays | self.pack(self.optimizer(member).init(self.optimizer_view(arrays)), roots)

    def seeds(self) -> dict[str, np.ndarray]:
        if not self.members:
            return prng.seed_words(self.streams)
        each = [prng.seed_words(self.streams, member) for member in range(self.members[0])]
        return {name: np.stack([seeds[name] for seeds in each]) for name in self.streams}

    def optimizer(self, member: Any) -> Any:
        assert self.config.optimizer
        return build_optimizer(self.config.optimizer, self.config.train.ensemble, member)

    def optimizer_view(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The trained parameters as the nested dicts that the optimizer is given."""
        return nest({path.removeprefix("params/"): arrays[path] for path in self.trained})

    def optimizer_state(self, state: Mapping[str, Any]) -> Any:
        return map_with_path(lambda path, _: state[f"optimizer/{path}"], self._optimizer_state)

    def pack(self, optimizer_state: Any, keys: Mapping[str, Any]) -> Arrays:
        return flatten({"optimizer": optimizer_state, "prng": dict(keys)})

    def tree(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The state as a checkpoint holds it, with the optimizer's in Optax's own structure."""
        plain = {path: array for path, array in state.items() if not path.startswith("optimizer/")}
        return nest(plain) | {"optimizer": self.optimizer_state(state)}

    def cast(self, arrays: Arrays, inputs: bool = False) -> Arrays:
        """Floating parameters, or a batch's floating fields, in `train.compute_dtype`."""
        dtype = self.config.train.compute_dtype

        def wanted(path: str, array: jax.Array) -> bool:
            return (inputs or path.startswith("params/")) and jnp.issubdtype(array.dtype, jnp.floating)

        return {path: a.astype(dtype) if dtype and wanted(path, a) else a for path, a in arrays.items()}

    def _survey(self, patterns: list[str]) -> Modules:
        survey = Survey(patterns)

        def forward(arrays: Arrays, batch: Arrays, keys: Arrays) -> Any:
            return self.model.loss(self.cast(arrays), self.cast(batch, inputs=True), keys, True, survey)

        arguments = (self._model_arrays, self._abstract_batch(), self._keys)
        jax.eval_shape(forward, *jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments))
        return survey.modules

    def _source(self, split: str) -> Any:
        assert self.config.data
        return targets.call(targets.bind(self.config.data, "data", late=("split",)), "data", split=split)

    def _abstract_batch(self) -> dict[str, jax.ShapeDtypeStruct]:
        train = self.config.train
        size = 1 if train.per_example.enabled else max(1, train.batch_size // train.accumulate)
        return {name: jax.ShapeDtypeStruct((size, *f.shape), f.dtype) for name, f in self.fields.items()}

    def _init_optimizer(self, params: Any) -> Any:
        return self.optimizer(jnp.zeros((), jnp.int32)).init(params)

    def _trained_paths(self) -> list[str]:
        freeze = self.config.train.freeze
        params = [leaf for leaf in self.model.adapter.leaves if leaf.group == "params"]
        names = {
            leaf.path: [path.removeprefix("params/") for path in (leaf.path, *leaf.aliases)]
            for leaf in params
        }
        check_patterns(freeze, [name for paths in names.values() for name in paths], "train.freeze")
        trained = [leaf for leaf in params if not any(matches(freeze, name) for name in names[leaf.path])]
        if not trained:
            cause = "train.freeze matches every parameter" if params else "The model has no parameters"
            raise UserError(f"{cause}, so there is nothing to train.")
        for leaf in trained:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise UserError(
                    f"{leaf.path} is {leaf.dtype}, which has no gradient. List it in train.freeze."
                )
        return [leaf.path for leaf in trained]

    def _check_mapped_streams(self) -> None:
        train = self.config.train
        for name, stream in self.streams.items():
            in_ensemble = train.ensemble.size and name != "data"
            per_example = train.per_example.enabled and name not in ("data", "params")
            if stream.impl in prng.COMPILER_GENERATORS and (in_ensemble or per_example):
                raise UserError(
                    f"The stream '{name}' uses {stream.impl}, whose bits under vmap differ from a loop's, so "
                    f"train.{'ensemble' if in_ensemble else 'per_example'} could not keep its promise. "
                    "Choose threefry2x32 or philox4x32 for it."
                )
