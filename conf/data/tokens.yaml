# Token ids in .npy or flat .bin files, read where they lie.
_target_: jaxlayout.data.tokens
path: ???           # A file, a folder, a glob, or a list of them.
length: 256         # Tokens in a row.
dtype: null         # What a .bin file holds, such as uint16. A .npy file knows its own.
eval_fraction: 0.1  # The share of the tokens, from the end, that is held out. 0 for no evaluation.
eval_path: null     # Files to evaluate on, in place of eval_fraction.
stride: null        # Tokens between the starts of training rows. null for no overlap, 1 for every offset.
