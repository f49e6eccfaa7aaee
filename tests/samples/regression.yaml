model: {_target_: tests.samples.regression.Model, width: 32, layers: 2, dropout: 0.0}
loss: {_target_: tests.samples.regression.loss}
data: {_target_: tests.samples.regression.data, width: "${model.width}", length: 4, examples: 64, eval_examples: 0}
optimizer: {_target_: optax.sgd, learning_rate: 0.1}
mesh: {simulate: 1}
train: {steps: 4, batch_size: 16, log_every: 1}
