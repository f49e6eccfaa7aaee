# The arrays of an .npz file as fields, with an example in each row.
_target_: jaxlayout.data.arrays
path: ???           # An .npz file.
eval_fraction: 0.1  # The share of the rows, from the end, that is held out. 0 for no evaluation.
eval_path: null     # An .npz file to evaluate on, in place of eval_fraction.
