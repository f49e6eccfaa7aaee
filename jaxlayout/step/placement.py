"""A blueprint laid out on axis sizes: every placement decided and checked, with no device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxlayout import prng
from jaxlayout.config.schema import LayoutConfig, TrainConfig
from jaxlayout.layout.mistakes import Mistakes
from jaxlayout.layout.record import Layout, Placement, Spec, ways
from jaxlayout.layout.resolver import resolve, warn_if_replicated
from jaxlayout.layout.step import StepLayout
from jaxlayout.step.blueprint import Blueprint
from jaxlayout.step.inference import infer
from jaxlayout.step.passes.modules import remat_policies


@dataclass(frozen=True)
class Arrangement:
    blueprint: Blueprint
    layout: Layout
    step: StepLayout
    inputs: Mapping[str, Placement]
    """The fields of one micro-batch."""
    findings: Sequence[str] = ()
    """What `layout.infer` found."""

    def member_spec(self, path: str) -> Spec:
        return self.layout.arrays[path].spec[len(self.blueprint.state.members) :]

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
    free = {axis: size for axis, size in mesh.items() if not ensemble or axis != ensemble[1]}
    mistakes, inferred = Mistakes(), infer(blueprint.task, rules, free)
    rules = inferred.rules
    layout = resolve(blueprint.state.leaves, rules, mesh, ensemble, mistakes)
    step = StepLayout(rules, mesh, train)
    inputs = step.inputs(blueprint.task.fields, mistakes)
    if rules.activations or rules.remat:
        step.check_modules(blueprint.task.modules, remat_policies(), mistakes)
    mistakes.raise_any()
    return Arrangement(blueprint, layout, step, inputs, inferred.findings)
