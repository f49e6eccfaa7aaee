"""cuDNN's attention kernel: when it applies, and its two passes on one device's rows and heads."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxlayout.kernels import tiles
from jaxlayout.kernels.grouped import expected
from jaxlayout.kernels.sight import Sight, same_document

LONGEST_MASKED = 4096
"""The kernel takes documents as a mask, which is square. Longer rows go tile by tile."""

_pretence: contextvars.ContextVar[str | None] = contextvars.ContextVar("pretence", default=None)


@contextlib.contextmanager
def pretending(kernel: Literal["absent", "present", "present in any dtype"]) -> Iterator[None]:
    """For comparing the two paths: what is traced here disregards the device."""
    token = _pretence.set(kernel)
    try:
        yield
    finally:
        _pretence.reset(token)


def require(query: jax.Array) -> None:
    if _pretence.get() != "absent" and (reason := obstacle(query, jax.default_backend())):
        raise ValueError(f"cuDNN's attention cannot run here: {reason}. Or set model.attention=auto.")


def obstacle(query: Any, platform: str) -> str | None:
    """Why the kernel cannot take these queries, if it cannot. No mesh or layout is a reason."""
    head_dim, pretence = query.shape[-1], _pretence.get()
    if query.dtype not in (jnp.bfloat16, jnp.float16) and pretence != "present in any dtype":
        return f"it needs bfloat16 or float16, not {query.dtype} (set train.compute_dtype=bfloat16)"
    if head_dim % 8 or head_dim > 128:
        return f"it needs a head size that is a multiple of 8, up to 128, not {head_dim}"
    if pretence not in (None, "absent"):
        return None
    device = jax.local_devices()[0] if platform == "gpu" and not pretence else None
    # Other vendors' GPUs state their capability in another form, such as gfx942.
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not capability.isdecimal() or int(capability) < 8:
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    return None


def attend(sight: Sight, query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> jax.Array:
    length = query.shape[1]
    # The kernel's own window only looks back.
    if sight.causal or not sight.window:
        if segments is None:
            return _whole(sight, query, key, value, None)
        if length <= LONGEST_MASKED:
            return sight.padded(functools.partial(_whole, sight), 2)(query, key, value, segments)
    return tiles.attend(sight, LONGEST_MASKED, _passes(Sight(False, None)), query, key, value, segments)


def _whole(sight: Sight, query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> jax.Array:
    near = min(1.0, (sight.window or query.shape[1]) / query.shape[1])
    with expected(near - near**2 / 2 if sight.causal else 1):
        return _at_once(sight, query, key, value, segments)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _at_once(sight: Sight, query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> jax.Array:
    return _forward(sight, query, key, value, segments)[0]


def _forward(sight: Sight, *operands: Any) -> tuple[jax.Array, Any]:
    output, sums = _passes(sight).forward(*_masked(*operands))
    return output, (output, sums, operands)


def _backward(sight: Sight, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    output, sums, operands = saved
    return (*_passes(sight).backward(output, sums, cotangent, *_masked(*operands)), None)


_at_once.defvjp(_forward, _backward)


def _masked(query: jax.Array, key: jax.Array, value: jax.Array, segments: Any) -> list[jax.Array]:
    return [query, key, value, *([] if segments is None else [same_document(segments, segments)])]


def _passes(sight: Sight) -> tiles.Passes:
    def kernel(query: jax.Array, key: jax.Array, value: jax.Array, mask: Any = None) -> tuple[Any, Any]:
        window = (sight.window - 1, 0) if sight.window else None
        options = {"mask": mask, "is_causal": sight.causal, "local_window_size": window}
        call = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
        return jax.vjp(call, query, key, value)

    def forward(query: jax.Array, *others: jax.Array) -> tuple[jax.Array, jax.Array]:
        """JAX hands out the log-sums unrounded only inside a pullback."""
        output, pullback = kernel(query, *others)
        rows, length, heads, _ = query.shape
        blank = jnp.zeros((rows, heads, length), jnp.float32)
        return output, next((saved for saved in jax.tree.leaves(pullback) if _alike(saved, blank)), blank)

    def backward(output: jax.Array, sums: jax.Array, cotangent: jax.Array, *tile: Any) -> tuple[Any, ...]:
        """Given the first pass's results, the pullback needs nothing of this call, which is dropped."""
        again, pullback = kernel(*tile)
        pullback = jax.tree.map(lambda x: output if x is again else sums if _alike(x, sums) else x, pullback)
        return pullback(cotangent)

    return tiles.Passes(_mappable(forward), _mappable(backward))


def _alike(one: jax.Array, other: jax.Array) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _mappable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, calls `function` with more rows. JAX's own rule needs every operand mapped."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, mapped: list[bool], *operands: jax.Array) -> tuple[Any, Any]:
        rows = operands[0].shape[mapped[0]]
        shapes = (x.shape[1 + is_mapped :] for x, is_mapped in zip(operands, mapped, strict=True))
        results = wrapped(
            *(
                jnp.broadcast_to(x, (size, rows, *shape)).reshape(-1, *shape)
                for x, shape in zip(operands, shapes, strict=True)
            )
        )
        results = jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped
