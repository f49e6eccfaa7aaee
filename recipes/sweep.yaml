# Eight quickstart models with their own seeds and learning rates, in one program.
defaults: [quickstart]

train:
  steps: 200
  ensemble:
    size: 8
    axis: data
    optimizer:
      learning_rate:
        peak_value: [5e-4, 1e-3, 2e-3, 3e-3, 4e-3, 6e-3, 1e-2, 2e-2]
model: {width: 64}
optimizer:
  learning_rate: {decay_steps: 200}
