model: {_target_: tests.plan.models.Stack, width: 64, layers: 3}
loss: {_target_: tests.plan.models.loss}
data: {_target_: tests.plan.models.data, width: "${model.width}", length: 8}
optimizer: {_target_: optax.adam, learning_rate: 0.1}
mesh:
  axes: {data: 1, fsdp: -1}
layout:
  params:
    fsdp: null
    up: {match: "**/up/kernel", spec: [..., fsdp, tensor], optional: true}
    down: {match: "**/down/kernel", spec: [..., tensor, fsdp], optional: true}
train: {steps: 1, batch_size: 16}
