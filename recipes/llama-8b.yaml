# Llama 3 8B's shapes, for 8 accelerators of 80 GB. The data is made up, so that it can be planned at once:
#   jaxlayout plan +recipe=llama-8b --hardware h100-8
# To train, choose real data: data=tokens data.path=FILES data.length=8192
defaults:
  - layout: transformer
  - model: llama
  - loss: next_token
  - data: synthetic
  - optimizer: adamw

mesh:
  axes: {data: 1, fsdp: -1}
layout:
  remat:
    blocks: {match: "blocks/*", policy: full}
model:
  vocab_size: 128256
  width: 4096
  layers: 32
  heads: 32
  mlp_width: 14336
  kv_heads: 8
  context: 8192
  rope_theta: 500000.0
  scan: true
data: {length: 8192, vocab_size: "${model.vocab_size}"}
optimizer:
  mask: {exclude: "**/scale"}  # scanned, the norms have two dimensions too
  learning_rate:
    _target_: optax.warmup_cosine_decay_schedule
    init_value: 0.0
    peak_value: 3e-4
    warmup_steps: 2000
    decay_steps: 100000
    end_value: 3e-5
train: {steps: 100000, batch_size: 64, clip_norm: 1.0, compute_dtype: bfloat16, eval_every: 1000}
