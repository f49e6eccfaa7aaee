mesh:
  axes: {data: -1, tensor: 2}
  simulate: 4
layout:
  params:
    columns: {match: layers/1/*, spec: [tensor, ...]}
    rows: {match: layers/2/weight, spec: [null, tensor]}
  remat:
    hidden: {match: layers/1}
model: {_target_: equinox_waves.model, width: 256}
loss: {_target_: equinox_waves.loss}
data: {_target_: equinox_waves.waves}
optimizer: {_target_: optax.adam, learning_rate: 3e-3}
train: {steps: 300, batch_size: 64, log_every: 100}
