# Every device holds a part of the model and a part of the batch.
defaults: [data, _self_]
axes: {data: 1, fsdp: -1}
