"""Whether a subclass or a wrapper of a built-in model still computes what that model does."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxlayout.kernels import cudnn
from jaxlayout.models.gpt import GPT
from jaxlayout.models.hub.config import ORIGIN
from jaxlayout.models.llama import Llama


def built_in(module: Any) -> tuple[str, GPT | Llama] | None:
    """The one built-in model that `module` is or holds, after the beginning of its parameters' paths."""
    parts = nnx.iter_modules(module) if isinstance(module, nnx.Module) else ()
    found = [(path, part) for path, part in parts if isinstance(part, GPT | Llama)]
    return ("".join(f"{name}/" for name in found[0][0]), found[0][1]) if len(found) == 1 else None


def architecture_of(module: Any) -> dict[str, Any] | None:
    """That of the built-in model in `module`, with its `prefix`, if the two trace to the same operations."""
    if (found := built_in(module)) is None:
        return None
    prefix, inner = found
    try:
        arguments = {key: value for key, value in inner.architecture.items() if key not in ORIGIN}
        make = GPT if arguments.pop("family") == "gpt" else Llama
        # Long enough for a window to show, which costs nothing: only shapes are traced.
        length = min((arguments.get("window") or 0) + 8, arguments["context"] or 2**31)
        text, constants = _operations(nnx.eval_shape(lambda: make(**arguments, rngs=nnx.Rngs(0))), length)
        own_text, own_constants = _operations(module if callable(module) else inner, length)
        same = own_text == text and all(map(np.array_equal, own_constants, constants))
    except Exception:  # It is built or called in a way of its own, so it is another model.
        return None
    return inner.architecture | {"prefix": prefix} if same else None


def _operations(module: Any, length: int) -> tuple[str, list[Any]]:
    graph, parameters, *rest = nnx.split(module, nnx.Param, ...)

    def call(parameters: Any, tokens: jax.Array) -> Any:
        model = nnx.merge(graph, parameters, *rest, copy=True)
        model.eval()
        return model(tokens)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), parameters)
    with cudnn.pretending("absent"):
        traced = jax.make_jaxpr(call)(shapes, jax.ShapeDtypeStruct((2, length), jnp.int32))
    return re.sub(r" at 0x[0-9a-f]+", "", str(traced.jaxpr)), traced.consts
