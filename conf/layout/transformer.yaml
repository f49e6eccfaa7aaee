# Every kind of parallelism, for the built-in models. An axis of size 1 changes nothing.
params:
  # Each device holds some of the heads and of the MLP's hidden features...
  columns:
    match: ["blocks/*/attn/q/*", "blocks/*/attn/k/*", "blocks/*/attn/v/*", "blocks/*/mlp/up/*", "blocks/*/mlp/gate/*"]
    spec: [..., tensor]
  # ...and the rows that sum them back into the residual stream.
  rows:
    match: ["blocks/*/attn/out/kernel", "blocks/*/mlp/down/kernel"]
    spec: [..., tensor, null]
  expert_columns:
    match: ["blocks/*/mlp/experts/up/kernel", "blocks/*/mlp/experts/gate/kernel"]
    spec: [..., expert, null, tensor]
    optional: true
  expert_rows:
    match: "blocks/*/mlp/experts/down/kernel"
    spec: [..., expert, tensor, null]
    optional: true
  # A split, not a spec: it falls on the width where tensor does not divide the vocabulary.
  vocabulary: {match: [embed/embedding, head/kernel], split: tensor}
  fsdp: {match: "**", split: fsdp, min_size: 4096}

inputs:
  sequence:
    match: [inputs, targets, weights, segments, positions]
    spec: ["${layout.batch}", context]

activations:
  # Each device holds a part of the sequence.
  residual:
    match: [embed, "blocks/*", norm]
    spec: ["${layout.batch}", context, null]
  # Its queries attend to the keys and values of the whole sequence...
  attention:
    match: ["blocks/*/attn/q", "blocks/*/attn/k", "blocks/*/attn/v"]
    spec: ["${layout.batch}", context, tensor]
  # ...except in cuDNN's kernel, which splits the heads further instead. It would without this rule,
  # but the backward pass would move the queries again.
  cudnn:
    match: "blocks/*/attn/cudnn_input"
    spec: [any, null, [tensor, context], null]
    optional: true
  # Tokens travel to the experts, rather than the experts' weights to the tokens.
  expert_tokens:
    match: ["blocks/*/mlp/dispatch", "blocks/*/mlp/experts/down"]
    spec: [[data, fsdp], context, null]
    optional: true
  expert_hidden:
    match: ["blocks/*/mlp/experts/gate", "blocks/*/mlp/experts/up"]
    spec: [[data, fsdp], context, tensor]
    optional: true

pipeline: {match: "blocks/*"}
