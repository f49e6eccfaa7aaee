# A small Llama with four experts, on text that comes with Python. Runs on a laptop.
# With several devices, spread the experts over them: mesh.axes.expert=4
defaults:
  - layout: transformer
  - model: llama
  - loss: next_token
  - data: python_docs
  - optimizer: adamw

model: {width: 96, layers: 2, heads: 4, kv_heads: 2, mlp_width: 192, experts: 4, top_k: 2}
data: {length: 64}
optimizer:
  learning_rate:
    _target_: optax.warmup_cosine_decay_schedule
    init_value: 0.0
    peak_value: 4e-3
    warmup_steps: 20
    decay_steps: 300
    end_value: 4e-4
train: {steps: 300, batch_size: 16, clip_norm: 1.0, log_every: 20, eval_batches: 8}
