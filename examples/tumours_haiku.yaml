mesh:
  axes: {data: -1, tensor: 2}
  simulate: 4
layout:
  params:
    up:   {match: mlp/~/linear_0/w, spec: [null, tensor]}
    down: {match: mlp/~/linear_1/w, spec: [tensor, null]}
  activations:
    hidden: {match: mlp/~/linear_0, spec: [data, tensor]}
model: {_target_: tumours_haiku.init}
loss: {_target_: tumours_haiku.loss}
data: {_target_: tumours.data}
optimizer: {_target_: optax.adam, learning_rate: 3e-3}
train: {steps: 2000, batch_size: 32}
callbacks:
  ranking: {_target_: tumours_haiku.ranking, every: 10}
checkpoint:
  best: {metric: ranking_auc, mode: max, patience: 3}
