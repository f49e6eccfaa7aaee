_target_: optax.contrib.muon
learning_rate: 2e-2   # a number, or a schedule as a nested _target_
