_target_: jaxlayout.models.Llama
vocab_size: 256      # at least the tokenizer's size: 256 for bytes
width: 256           # size of the residual stream
layers: 4            # transformer blocks
heads: 4             # query heads; must divide width
kv_heads: 2          # key and value heads; must divide heads
mlp_width: 1024      # hidden size of the MLP, or of each expert
scan: false          # stack the layers and compile only one
experts: 0           # experts in each layer; 0 for a dense MLP
top_k: 2             # experts that each token goes to
tie: false           # the output layer reuses the token embedding
context: null        # the longest sequence; null for no limit
rope_theta: 10000.0  # base of the rotary positions
rope_scaling: null   # Llama 3's {factor, low_freq_factor, high_freq_factor, original_max_position_embeddings}
attention: auto      # auto (the platform's kernel), xla (the plain form) or cudnn
