"""A blueprint laid out on axis sizes: every placement decided and checked, with no device."""

from collections.abc import Mapping
from dataclasses import dataclass

from jaxlayout import prng
from jaxlayout.config.schema import LayoutConfig, TrainConfig
from jaxlayout.layout.mistakes import Mistakes
from jaxlayout.layout.record import Layout, Placement, Spec, ways
from jaxlayout.layout.resolver import resolve, warn_if_replicated
from jaxlayout.layout.shardings import without
from jaxlayout.layout.step import StepLayout
from jaxlayout.step.blueprint import Blueprint
from jaxlayout.step.hooks import remat_policies


@dataclass(frozen=True)
class Arrangement:
    blueprint: Blueprint
    layout: Layout
    step: StepLayout
    inputs: Mapping[str, Placement]
    """The fields of one micro-batch."""

    def member_spec(self, path: str) -> Spec:
        return self.layout.arrays[path].spec[len(self.blueprint.state.members) :]

    def weight_specs(self, path: str) -> tuple[Spec, Spec]:
        """One member's spec as stored and where it is used, less the axes of size 1."""
        stored = without(
            self.member_spec(path), [axis for axis, size in self.layout.mesh.items() if size == 1]
        )
        return stored, self.step.in_use(stored, self.inputs)

    @property
    def gathered_bytes(self) -> int:
        """The size of the trained parameters that are gathered where they are used."""
        specs = {path: self.weight_specs(path) for path in self.blueprint.state.trained}
        return sum(self.layout.arrays[path].bytes for path, (stored, used) in specs.items() if stored != used)

    def review(self) -> None:
        """Tell the user what this layout gives up, and refuse a generator that cannot run under it."""
        task, devices = self.blueprint.task, ways(tuple(self.layout.mesh), self.layout.mesh)
        prng.check_streams(task.streams, task.switches.partitionable, devices)
        warn_if_replicated(self.layout)


def arrange(
    blueprint: Blueprint, mesh: Mapping[str, int], rules: LayoutConfig, train: TrainConfig
) -> Arrangement:
    """Raises all of the rules' mistakes at once."""
    ensemble = (train.ensemble.size, train.ensemble.axis) if train.ensemble.size else None
    mistakes = Mistakes()
    layout = resolve(blueprint.state.leaves, rules, mesh, ensemble, mistakes)
    step = StepLayout(rules, mesh, train)
    inputs = step.inputs(blueprint.task.fields, mistakes)
    if rules.activations or rules.remat:
        step.check_modules(blueprint.task.modules, remat_policies(), mistakes)
    mistakes.raise_any()
    return Arrangement(blueprint, layout, step, inputs)
