"""Looking at a jaxpr's equations, and evaluating them again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.extend import core


def bind(eqn: Any, operands: Sequence[Any], **changed: Any) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed))
    return result if eqn.primitive.multiple_results else [result]


def opened(jaxpr: Any) -> Any:
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def inside(eqn: Any) -> Iterator[Any]:
    """The equations of its loops and calls, at any depth."""
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from every(jaxpr)


def every(jaxpr: Any) -> Iterator[Any]:
    for eqn in opened(jaxpr).eqns:
        yield eqn
        yield from inside(eqn)


def read(values: Mapping[Any, Any], atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else values[atom]


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
