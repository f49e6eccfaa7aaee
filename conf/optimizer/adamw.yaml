_target_: optax.adamw
learning_rate: 3e-4   # a number, or a schedule as a nested _target_
b1: 0.9               # decay of the mean
b2: 0.95              # decay of the variance
weight_decay: 0.1     # scaled by the learning rate
mask: {_target_: jaxlayout.mask, min_rank: 2}   # which parameters decay
