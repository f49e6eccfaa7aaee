mesh:
  axes: {data: -1, fsdp: 2}
  simulate: 4
model: {_target_: linen_digits.Model, channels: 32}
loss: {_target_: linen_digits.loss}
data: {_target_: linen_digits.digits}
optimizer: {_target_: optax.adamw, learning_rate: 1e-3}
train: {steps: 150, batch_size: 64, log_every: 50}
