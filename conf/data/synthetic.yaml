# Made-up tokens, for plans and benchmarks where no data is at hand.
_target_: jaxlayout.data.synthetic
length: 128        # Tokens in a row.
vocab_size: 256    # Token ids are below this.
examples: 1000000  # Rows to train on.
eval_examples: 64  # Rows to evaluate on. 0 for no evaluation.
