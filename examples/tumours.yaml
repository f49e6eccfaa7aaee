mesh:
  axes: {data: -1, fsdp: 2}
  simulate: 2
layout:
  remat:
    layers: {match: "layer_*"}
model: {_target_: tumours.init, width: 64}
loss: {_target_: tumours.loss}
data: {_target_: tumours.data}
optimizer: {_target_: optax.adam, learning_rate: 3e-3}
train: {steps: 2000, batch_size: 32}
callbacks:
  ranking: {_target_: tumours.ranking, every: 10}
checkpoint:
  best: {metric: ranking_auc, mode: max, patience: 3}
