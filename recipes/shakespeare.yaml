# nanoGPT's small character model, whose published validation loss is 1.88. Give data.path=tinyshakespeare.txt.
defaults:
  - model: gpt
  - loss: next_token
  - data: text
  - optimizer: adamw

model:
  vocab_size: 65
  context: 64
  width: 128
  layers: 4
  heads: 4
  bias: false
  dropout: 0.0
  tie: true
  init_std: 0.05   # GPT-2's 0.02 is for a width of 768; this is that scale at 128
data: {tokenizer: chars, length: 64, stride: 1, eval_fraction: 0.1}
optimizer:
  b1: 0.9
  b2: 0.99
  weight_decay: 0.1
  learning_rate:
    _target_: optax.warmup_cosine_decay_schedule
    init_value: 0.0
    peak_value: 1e-3
    warmup_steps: 100
    decay_steps: 2000
    end_value: 1e-4
train: {steps: 2000, batch_size: 12, clip_norm: 1.0, log_every: 50}
