"""`train.compute_dtype`: what is cast for the loss, and a warning where that costs more than digits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayout.adapters.interface import Arrays
from jaxlayout.config.schema import TrainConfig
from jaxlayout.errors import UserError, log
from jaxlayout.layout.patterns import matches, nearest_paths
from jaxlayout.layout.record import Leaf


class Precision:
    """`params` and `fields` name the arrays that change their type."""

    def __init__(self, train: TrainConfig, leaves: Sequence[Leaf], fields: Mapping[str, Leaf]) -> None:
        self._dtype: Any = train.compute_dtype and jnp.dtype(train.compute_dtype)
        params = [leaf for leaf in leaves if leaf.group == "params"]
        known = [*fields, *(name for leaf in params for name in leaf.names)]
        for pattern in train.keep_dtype:
            if not any(matches([pattern], name) for name in known):
                raise UserError(
                    f"train.keep_dtype has the pattern '{pattern}', which matches no field and no parameter. "
                    + nearest_paths([pattern], known)
                )

        def is_cast(leaf: Leaf, names: Sequence[str]) -> bool:
            differs = train.compute_dtype not in (None, leaf.dtype)
            kept = any(matches(train.keep_dtype, name) for name in names)
            return differs and not kept and jnp.issubdtype(leaf.dtype, jnp.floating)

        self.params = {leaf.path for leaf in params if is_cast(leaf, leaf.names)}
        self.fields = {name for name, field in fields.items() if is_cast(field, [name])}
        self._unreported = set(self.fields)

    def cast(self, arrays: Arrays, inputs: bool) -> Arrays:
        chosen = self.fields if inputs else self.params
        return {name: a.astype(self._dtype) if name in chosen else a for name, a in arrays.items()}

    def review_fields(self, fields: Mapping[str, np.ndarray]) -> None:
        """Warns once for each field."""
        for name in sorted(self._unreported):
            values, exact = fields[name], 2.0 ** (jnp.finfo(self._dtype).nmant + 1)
            if -exact <= values.min(initial=0) and values.max(initial=0) <= exact:
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                moved = values[np.abs(values.astype(self._dtype).astype(values.dtype) - values) > 0.5]
            if moved.size:
                self._unreported.discard(name)
                self._warn("field", name, moved[0])

    def review_params(self, state: Arrays, pack: Callable[[Arrays], Arrays]) -> None:
        """Every process must call this. `pack` brings arrays from their pipeline stages onto one mesh."""

        def largest_moved(array: jax.Array) -> jax.Array:
            array, kind = jax.device_put(array, jax.memory.Space.Device), jnp.finfo(self._dtype)
            # Unlike a cast there and back, this is never optimised away.
            moved = jnp.abs(jax.lax.reduce_precision(array, kind.nexp, kind.nmant) - array) > 0.5
            return jnp.abs(array).max(where=moved, initial=0)

        if params := {path: state[path] for path in self.params if state[path].dtype.itemsize > 1}:
            found = jax.device_get(jax.jit(lambda params: jax.tree.map(largest_moved, params))(pack(params)))
            for path in [path for path, value in found.items() if value][:3]:
                self._warn(
                    "parameter",
                    " or ".join(p.removeprefix("params/") for p in path.splitlines()),
                    found[path],
                )

    def _warn(self, kind: str, name: str, value: Any) -> None:
        with np.errstate(over="ignore"):
            cast = float(np.asarray(value).astype(self._dtype))
        log.warning(
            f"train.compute_dtype={self._dtype} turns {value!s} into {cast:.10g} in the {kind} '{name}'. "
            f"To leave it in its own type, add '{name}' to train.keep_dtype."
        )
