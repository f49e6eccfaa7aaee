model: {_target_: tests.samples.unseen.Mixer}
loss: {_target_: tests.samples.unseen.loss}
data: {_target_: tests.samples.unseen.data}
optimizer: {_target_: optax.sgd, learning_rate: 0.1}
mesh: {simulate: 1}
train: {steps: 4, batch_size: 8, log_every: 1}
