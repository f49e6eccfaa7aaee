"""A checkpoint's parameters as the trained model has them."""

import numpy as np

from jaxlayout.checkpoint.boxes import Box
from jaxlayout.checkpoint.format.reader import Reader
from jaxlayout.layout.groups import average_of


class TrainedReader(Reader):
    """Reads an array's average in its place, where the run kept one."""

    def read(self, path: str, box: Box | None = None) -> np.ndarray:
        average = average_of(path)
        return super().read(average if average in self.stored.arrays else path, box)
