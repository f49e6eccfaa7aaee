"""Writes a checkpoint: zarr 3 arrays with a CRC-32C in each chunk, then Orbax's metadata and the seal."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from jaxlayout.checkpoint import boxes, filesystem
from jaxlayout.checkpoint.boxes import Box, Shape
from jaxlayout.checkpoint.format import orbax_metadata, seal
from jaxlayout.checkpoint.format.contents import Contents, Node, StoredArray
from jaxlayout.errors import UserError

Checksums = dict[str, dict[int, str]]
"""For each array, the checksum of each chunk by its number."""
_zarr_files: dict[tuple[str, Shape, Shape], bytes] = {}


def check_tree(tree: Any) -> None:
    """Refuses now the names that a save of this tree would refuse. Its arrays may be abstract."""
    nodes = (node for node, value in orbax_metadata.nodes_of(tree) if value is not None)
    check_names({node.path(prefixed=False): node for node in nodes})


def check_names(nodes: dict[str, Node]) -> None:
    if clashes := orbax_metadata.name_clashes(nodes):
        raise UserError(
            f"Orbax joins names with dots, so it cannot tell {'; '.join(clashes)} apart. Rename one of them."
        )
    for node in nodes.values():
        orbax_metadata.check_name(node)
        if max(len(part.encode()) for part in node.name.split("/")) > 255:
            raise UserError(f"The name {node.name!r} is over 255 bytes, too long for a folder. Shorten it.")


def _zarr_json(array: StoredArray, store: ts.TensorStore) -> bytes:
    # TensorStore's to_json leaks its result, which would add up over a long run's saves.
    kind = array.data_dtype.name, tuple(array.data_shape), tuple(array.chunk)
    if kind not in _zarr_files:
        _zarr_files[kind] = json.dumps(store.spec().to_json()["metadata"] | {"zarr_format": 3}).encode()
    return _zarr_files[kind]


class Writer:
    """Fills a staging folder. Threads and processes may write different chunks side by side."""

    def __init__(self, staging: Path, contents: Contents) -> None:
        self.staging, self.contents = staging, contents
        self.checksums: Checksums = {path: {} for path in contents.arrays}
        context = ts.Context({"file_io_concurrency": {"limit": 32}})
        self._files = ts.KvStore.open(filesystem.kvstore(staging), context=context).result()
        self._stores = {
            path: ts.open(self._spec(array), open=True, assume_metadata=True, context=context).result()
            for path, array in contents.arrays.items()
        }

    def _spec(self, array: StoredArray) -> dict[str, Any]:
        return {
            "driver": "zarr3",
            "kvstore": filesystem.kvstore(self.staging, f"{array.node.folder}/"),
            "dtype": array.data_dtype.name,
            "store_data_equal_to_fill_value": True,
            "metadata": {
                "shape": array.data_shape,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": array.chunk}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            },
        }

    def write_chunk(
        self, path: str, position: Shape, box: Box, data: np.ndarray, twin: Path | None = None
    ) -> None:
        """`twin` is a local checkpoint that may have the very same chunk, whose file is then shared."""
        array = self.contents.arrays[path]
        store = self._stores[path][boxes.index(box)]
        file = seal.chunk_file(array.node.folder, position)
        if not (twin and self._linked(twin / file, self.staging / file, store, data)):
            store.write(data, can_reference_source_data_indefinitely=True).result()
        checksum = seal.chunk_checksum(self._files, file)
        if checksum is None:
            raise FileNotFoundError(f"a chunk of {path} vanished while it was written")
        self.checksums[path][boxes.ordinal(position, boxes.grid(array.data_shape, array.chunk))] = checksum

    @staticmethod
    def _linked(old: Path, new: Path, store: ts.TensorStore, data: np.ndarray) -> bool:
        """The link is read back, so a file that differs or is damaged is never handed on."""
        try:
            new.parent.mkdir(parents=True, exist_ok=True)
            os.link(old, new)
        except OSError:
            return False
        with contextlib.suppress(ValueError):
            if store.read().result().tobytes() == data.tobytes():
                filesystem.sync(new.parent)
                return True
        new.unlink()
        return False

    def copy_file(self, source: Path, name: str) -> str:
        """Carries over a file that belongs to no tree, and returns its checksum."""
        (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
        with (source / name).open("rb") as old, (self.staging / name).open("wb") as new:
            shutil.copyfileobj(old, new)
        return seal.file_digest(source / name)

    def commit(
        self,
        path: Path,
        record: Mapping[str, Any],
        device_ids: Sequence[int] | None,
        copied: Mapping[str, str],
    ) -> None:
        """Writes the metadata and publishes the folder as `path`. `checksums` must cover every chunk."""
        files = orbax_metadata.files(self.contents, device_ids)
        files |= {f"{item}/{filesystem.COMMIT_FILE}": b"" for item in self.contents.items if item}
        chunks, custom_keys = {}, {}
        for name, array in self.contents.arrays.items():
            files[f"{array.node.folder}/zarr.json"] = _zarr_json(array, self._stores[name])
            count = math.prod(boxes.grid(array.data_shape, array.chunk))
            chunks[name] = "".join(self.checksums[name][number] for number in range(count))
            if array.custom_key:
                custom_keys[name] = {"impl": array.key_impl, "dtype": array.dtype, "shape": array.shape}
        chunk_list = json.dumps(chunks).encode()
        covered = files | {filesystem.COMMIT_FILE: seal.COMMIT_TEXT}
        described = {
            "items": list(self.contents.items),
            "prefixed": self.contents.prefixed,
            "custom_keys": custom_keys,
            "metadata": {name: seal.digest(content) for name, content in covered.items()},
            "bulk": {seal.CHUNKS_FILE: seal.digest(chunk_list), **copied},
        }
        files |= {seal.CHUNKS_FILE: chunk_list, seal.RECORD_FILE: seal.encode({**record, **described})}
        filesystem.write_files(self.staging, files)
        filesystem.publish(self.staging, path, seal.COMMIT_TEXT)
