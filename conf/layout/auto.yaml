# FSDP, with tensor parallelism and pipeline stages worked out from the traced model.
defaults: [fsdp, _self_]
infer: [tensor, stage]
