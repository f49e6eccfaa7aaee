# Several sources, each drawn from by its weight.
_target_: jaxlayout.data.mixture
sources: ???  # Name to {weight: NUMBER, source: {_target_: ...}}.
