"""cuDNN's attention kernel: when it applies, and its two passes on any mesh and under `vmap`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxlayout.models.documents import visible
from jaxlayout.models.kernel_shards import KEYS, QUERIES, SEGMENTS, SUMS, on_shards

_pretence: contextvars.ContextVar[str | None] = contextvars.ContextVar("pretence", default=None)


@contextlib.contextmanager
def pretending(kernel: Literal["absent", "present", "present in any dtype"]) -> Iterator[None]:
    """For comparing the two paths: what is traced here disregards the device."""
    token = _pretence.set(kernel)
    try:
        yield
    finally:
        _pretence.reset(token)


def applies(kernel: str, query: jax.Array, masked: bool) -> bool:
    """Whether a model with `attention=kernel` takes cuDNN's."""
    if kernel == "xla" or _pretence.get() == "absent":
        return False
    reason = obstacle(query, masked)
    if reason and kernel == "cudnn":
        raise ValueError(f"cuDNN's attention cannot run here: {reason}. Or set model.attention=auto.")
    return not reason


def obstacle(query: jax.Array, masked: bool) -> str | None:
    """Why the kernel cannot take these queries here, if it cannot. No mesh or layout is a reason."""
    _, length, _, head_dim = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16) and _pretence.get() != "present in any dtype":
        return f"it needs bfloat16 or float16, not {query.dtype} (set train.compute_dtype=bfloat16)"
    if head_dim % 8 or head_dim > 128:
        return f"it needs a head size that is a multiple of 8, up to 128, not {head_dim}"
    if masked and length % 2:
        return f"it needs packed or windowed rows of even length, not {length}"
    if _pretence.get():
        return None
    device = jax.local_devices()[0]
    # Other vendors' GPUs state their capability in another form, such as gfx942.
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if not capability.isdecimal() or int(capability) < 8:
        return f"it needs an NVIDIA GPU of the Ampere generation or later, not {device.device_kind}"
    return None


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    earliest: jax.Array | None = None,
) -> jax.Array:
    """A window goes in as part of the mask: the kernel's own is a constant, which layers cannot vary."""
    if earliest is None:
        return _attend(query, key, value, () if segments is None else (segments,))
    earliest = jnp.broadcast_to(earliest, query.shape[:2])
    return _attend(query, key, value, (jnp.ones_like(earliest) if segments is None else segments, earliest))


def _kernel(query: jax.Array, key: jax.Array, value: jax.Array, *limits: jax.Array) -> tuple[Any, Any]:
    mask = visible(*limits)

    def call(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")

    return jax.vjp(call, query, key, value)


def _forward_pass(query: jax.Array, *others: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output, and the softmax's log-sums, which JAX hands out unrounded only inside a pullback."""
    output, pullback = _kernel(query, *others)
    rows, length, heads, _ = query.shape
    blank = jnp.zeros((rows, heads, length), jnp.float32)
    return output, next((saved for saved in jax.tree.leaves(pullback) if _alike(saved, blank)), blank)


def _backward_pass(
    query: jax.Array, output: jax.Array, sums: jax.Array, cotangent: jax.Array, *others: jax.Array
) -> tuple[jax.Array, ...]:
    """Given the first pass's results, the pullback needs nothing of this forward call, which is dropped."""
    again, pullback = _kernel(query, *others)
    return jax.tree.map(lambda x: output if x is again else sums if _alike(x, sums) else x, pullback)(
        cotangent
    )


def _alike(one: jax.Array, other: jax.Array) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def _mappable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, calls `function` with one more leading dimension on every operand."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, mapped: list[bool], *operands: jax.Array) -> tuple[Any, Any]:
        pairs = zip(operands, mapped, strict=True)
        results = wrapped(
            *(x if is_mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs)
        )
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


_OTHERS = (KEYS, KEYS, SEGMENTS, SEGMENTS)
_forward = _mappable(on_shards(_forward_pass, (QUERIES, *_OTHERS), (QUERIES, SUMS)))
_backward = _mappable(
    on_shards(_backward_pass, (QUERIES, QUERIES, SUMS, QUERIES, *_OTHERS), (QUERIES, KEYS, KEYS))
)


@jax.custom_vjp
def _attend(query: jax.Array, key: jax.Array, value: jax.Array, limits: tuple[jax.Array, ...]) -> jax.Array:
    return _forward(query, key, value, *limits)[0]


def _attend_and_save(query: jax.Array, key: jax.Array, value: jax.Array, limits: Any) -> tuple[Any, Any]:
    output, sums = _forward(query, key, value, *limits)
    return output, ((query, output, sums), (key, value, *limits))


_attend.defvjp(_attend_and_save, lambda saved, cotangent: (*_backward(*saved[0], cotangent, *saved[1]), None))
