"""Reads parts of stored arrays, a chunk at a time, and checks each chunk that it touches."""

from collections.abc import Sequence

import numpy as np
import tensorstore as ts

from jaxlayout.checkpoint import boxes, seal, storage
from jaxlayout.checkpoint.boxes import Box, Shape
from jaxlayout.checkpoint.stored import Stored
from jaxlayout.errors import Damaged


class Reader:
    """Safe to share between threads. Beside its result, a read holds one chunk, as stored and as decoded."""

    def __init__(self, stored: Stored) -> None:
        self.stored = stored
        self._checksums = seal.read_chunk_checksums(stored.path, stored.record) if stored.record else None
        self._files = ts.KvStore.open(storage.kvstore(stored.path)).result()

    def read(self, path: str, box: Box | None = None) -> np.ndarray:
        """A box of the stored data, or all of it. A key comes as its raw data."""
        array = self.stored.arrays[path]
        box = boxes.whole(array.data_shape) if box is None else box
        result = np.empty(boxes.shape_of(box), array.data_dtype)
        for position, piece in boxes.pieces(box, array.chunk):
            self.read_piece(path, position, piece, result[boxes.index(piece, box)])
        return result

    def scatter(self, path: str, position: Shape, parts: Sequence[tuple[Box, np.ndarray]]) -> None:
        """Fills each destination with its piece of one chunk, which is read once for all of them."""
        if len(parts) == 1:
            self.read_piece(path, position, *parts[0])
            return
        hull = boxes.hull([piece for piece, _ in parts])
        data = self.read(path, hull)
        for piece, destination in parts:
            destination[...] = data[boxes.index(piece, hull)]

    def read_piece(self, path: str, position: Shape, piece: Box, destination: np.ndarray) -> None:
        array, checkpoint = self.stored.arrays[path], self.stored.path
        file = seal.chunk_file(array.node.folder, position)
        what = f"{path} (chunk {list(position)})" if self._checksums is None else f"{path} (file {file})"
        with storage.reading(checkpoint, what):
            if self._checksums is not None:
                at = 8 * boxes.ordinal(position, boxes.grid(array.data_shape, array.chunk))
                found = seal.chunk_checksum(self._files, file)
                if found != self._checksums[path][at : at + 8]:
                    problem = "is missing" if found is None else "does not match its checksum"
                    raise Damaged(checkpoint, f"{what} {problem}")
            source = self.stored.stores[path][boxes.index(piece)].translate_to[0]
            ts.array(destination, copy=False, write=True).write(source).result()
