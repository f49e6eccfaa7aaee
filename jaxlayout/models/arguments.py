"""Checks on what a model is built with and called with."""

import math
from numbers import Integral, Real

import jax
import jax.numpy as jnp


def require_counts(model: str, minimum: int = 1, **counts: object) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{model}: {name} must be a whole number of at least {minimum}, not {value!r}.")


def require_positive(model: str, **numbers: object) -> None:
    for name, value in numbers.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise ValueError(f"{model}: {name} must be a positive number, not {value!r}.")


def require_flags(model: str, **flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ValueError(f"{model}: {name} must be true or false, not {value!r}.")


def require_divides(model: str, part: tuple[str, int], whole: tuple[str, int]) -> None:
    (part_name, size), (whole_name, total) = part, whole
    if total % size:
        near = min((n for n in range(1, 2 * size + 1) if total % n == 0), key=lambda n: abs(n - size))
        raise ValueError(
            f"{model}: {part_name}={size} does not divide {whole_name}={total}. "
            f"Choose a divisor, such as {part_name}={near}."
        )


def check_tokens(model: str, tokens: jax.Array, context: int | None, **fields: jax.Array | None) -> None:
    """`fields` are the optional arrays that describe each token."""
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"{model} takes integer token ids of shape (batch, length), not {tokens.dtype} of shape "
            f"{tokens.shape}. Make each item's 'inputs' one row of integers."
        )
    if context is not None and tokens.shape[1] > context:
        raise ValueError(
            f"{model} got sequences of {tokens.shape[1]} tokens, past its context of {context}. "
            f"Shorten them (data.length={context}), or use a model with a longer context."
        )
    for name, field in fields.items():
        if field is not None and (
            field.shape != tokens.shape or not jnp.issubdtype(field.dtype, jnp.integer)
        ):
            raise ValueError(
                f"{model} needs '{name}' to hold one integer for each token, in shape {tokens.shape}, "
                f"not {field.dtype} of shape {field.shape}."
            )
