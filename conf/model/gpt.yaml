_target_: jaxlayout.models.GPT
vocab_size: 256  # at least the tokenizer's size: 256 for bytes
context: 256     # the longest sequence
width: 256       # size of the residual stream
layers: 4        # transformer blocks
heads: 4         # attention heads; must divide width
dropout: 0.0     # on the embeddings and on each residual branch
bias: true       # in the linear layers and the norms
tie: true        # the output layer reuses the token embedding
init_std: 0.02   # of the initial weights; those that write to the residual stream get less
attention: auto  # auto (the platform's kernel), xla (the plain form) or cudnn
