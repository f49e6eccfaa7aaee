defaults: [{loss: next_token}, {data: python_docs}]
mesh:
  axes: {data: -1, fsdp: 2, tensor: 2}
  simulate: 8
layout:
  params:
    head: {match: head/kernel, spec: [fsdp, tensor]}
model: {_target_: nnx_text.Model, vocab_size: 256, width: 128}
data: {length: 32}
optimizer: {_target_: optax.adamw, learning_rate: 3e-3}
train: {steps: 200, batch_size: 16, log_every: 50, eval_batches: 4}
