# A small byte-level GPT on Python's own documentation. No download; about a minute on two cores.
defaults:
  - model: gpt
  - loss: next_token
  - data: python_docs
  - optimizer: adamw

model: {vocab_size: 256, context: "${data.length}", width: 96, layers: 2, heads: 4}
data: {length: 64}
optimizer:
  learning_rate:
    _target_: optax.warmup_cosine_decay_schedule
    init_value: 0.0
    peak_value: 4e-3
    warmup_steps: 30
    decay_steps: 600
    end_value: 4e-4
train: {steps: 600, batch_size: 16, clip_norm: 1.0, log_every: 50, eval_every: 200}
