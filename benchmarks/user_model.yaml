model: {_target_: benchmarks.user_model.Model, width: 256, layers: 4}
loss: {_target_: benchmarks.user_model.loss}
data: {_target_: benchmarks.user_model.source, width: "${model.width}"}
