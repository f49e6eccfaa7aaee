# Text files, tokenised once into the cache.
_target_: jaxlayout.data.text
path: ???           # A file, a folder, a glob, or a list of them.
length: 256         # Tokens in a row.
tokenizer: bytes    # bytes, chars, a Hugging Face hub id (or ID@REVISION), a folder or a tokenizer.json.
eval_fraction: 0.1  # The share of the tokens, from the end, that is held out. 0 for no evaluation.
eval_path: null     # Files to evaluate on, in place of eval_fraction.
stride: null        # Tokens between the starts of training rows. null for no overlap, 1 for every offset.
pack: false         # Treat each file as a document that no token sees out of.
encoding: utf-8     # The files' text encoding.
