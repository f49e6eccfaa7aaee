_target_: optax.adafactor
learning_rate: 1e-2   # a number, or a schedule as a nested _target_
