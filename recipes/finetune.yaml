# A model from the Hugging Face hub, trained further on your own text, split over all devices:
#   jaxlayout train +recipe=finetune data.path=my.txt run_dir=runs/mine
#   jaxlayout export runs/mine my-model
defaults:
  - mesh: fsdp
  - layout: transformer
  - model: pretrained
  - loss: next_token
  - data: text
  - optimizer: adamw

model: {name: HuggingFaceTB/SmolLM2-135M}
data: {tokenizer: "${model.name}", length: 256}
optimizer:
  weight_decay: 0.0
  learning_rate: {_target_: optax.warmup_constant_schedule, init_value: 5e-6, peak_value: 5e-5, warmup_steps: 10}
train: {steps: 200, batch_size: 8, clip_norm: 1.0, eval_every: 100, eval_batches: 8}
