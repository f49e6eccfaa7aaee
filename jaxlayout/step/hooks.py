"""What stands around a module's call: one hook to look, and one to apply the rules."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jaxlayout.layout.mistakes import Mistakes
from jaxlayout.layout.patterns import matches
from jaxlayout.layout.record import Leaf
from jaxlayout.layout.shardings import partition_spec
from jaxlayout.layout.step import StepLayout
from jaxlayout.step.rewrite import remat_mark


@dataclass
class Survey:
    """Records the modules that are called, with the first array that each returns."""

    patterns: Sequence[str]
    modules: dict[tuple[str, ...], Leaf | None] = field(default_factory=dict)

    def wants(self, paths: tuple[str, ...]) -> bool:
        return any(matches(self.patterns, path) for path in paths)

    def __call__(self, paths: tuple[str, ...], call: Callable[[], Any]) -> Any:
        self.modules.setdefault(paths, None)
        output = call()
        first = _first_array(output)
        self.modules[paths] = None if first is None else Leaf.of(paths[0], first)
        return output


@dataclass
class Rules:
    """Applies `layout.activations` and `layout.remat`."""

    layout: StepLayout
    mesh: AbstractMesh

    def wants(self, paths: tuple[str, ...]) -> bool:
        rules = [*self.layout.rules.activations.values(), *self.layout.rules.remat.values()]
        return any(matches(rule.match, path) for rule in rules for path in paths)

    def __call__(self, paths: tuple[str, ...], call: Callable[[], Any]) -> Any:
        policy = self.layout.remat(paths)
        with remat_mark(paths[0], policy) if policy else contextlib.nullcontext():
            output = call()
        first, mistakes = _first_array(output), Mistakes()
        decision = None if first is None else self.layout.activation(paths, first.shape, mistakes)
        # Training's shapes have been checked. An evaluation's last, short batch may not divide.
        if decision is None or mistakes.count or self.mesh.size == 1:
            return output
        sharding = NamedSharding(self.mesh, partition_spec(decision.spec, decision.open_dims))
        constrained = jax.lax.with_sharding_constraint(first, sharding)
        return jax.tree.map(lambda leaf: constrained if leaf is first else leaf, output)


def remat_policies() -> list[str]:
    """`full`, and those of JAX's policies that take no arguments."""
    names = [
        name
        for name in dir(jax.checkpoint_policies)
        if name.endswith("_saveable") or name.startswith("checkpoint_")
    ]
    return ["full", *names]


def _first_array(output: Any) -> Any:
    return next((leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)), None)
