"""Draws digits with the trained diffusion model. Run: python digits_sample.py outputs/diffusion@best"""

import sys

import jax
import numpy as np
from digits_diffusion import sample

import jaxlayout

model = jaxlayout.load(sys.argv[1], "digits_diffusion.yaml", sys.argv[2:])
images = np.asarray(sample(model, jax.random.key(0), count=10))
for row in np.hstack(images[..., 0]):
    print("".join(" .+#@"[round(4 * value)] for value in row))
