_target_: optax.sgd
learning_rate: 0.1   # a number, or a schedule as a nested _target_
momentum: null       # null keeps no state
