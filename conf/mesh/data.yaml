# Every device holds the whole model and a part of the batch.
axes:
  stage: 1     # splits the layers
  data: -1     # splits the batch
  fsdp: 1      # splits the batch and the parameters
  expert: 1    # splits the batch and the experts
  context: 1   # splits the sequence
  tensor: 1    # splits each layer's work
