run_dir: outputs/diffusion
mesh:
  axes: {data: -1, fsdp: 2}
  simulate: 2
prng:
  streams: {noise: {}}
model: {_target_: digits_diffusion.Denoiser, width: 128, layers: 2}
loss: {_target_: digits_diffusion.loss}
data: {_target_: digits_diffusion.digits}
optimizer: {_target_: optax.adam, learning_rate: 2e-3}
train:
  steps: 1500
  batch_size: 128
  log_every: 250
  eval_every: 250
  average: {decay: 0.99}
checkpoint:
  best: {metric: eval_loss}
callbacks:
  pictures: {_target_: digits_diffusion.pictures, every: 500, count: 100}
