"""The sizes and versions of data files in a bucket, which TensorStore does not tell. It never writes."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from jaxlayout.errors import UserError
from jaxlayout.store.address import Address
from jaxlayout.store.connection import Connection
from jaxlayout.store.interface import File

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}


def stat(path: Address, connection: Connection) -> File:
    with _client(path, connection) as client:
        found = client.info(f"{path.bucket_name}/{path.key}")
    if found["type"] != "file":
        raise FileNotFoundError(2, "It is a folder", str(path))
    return _file(path, found)


def walk(folder: Address, connection: Connection) -> list[File]:
    start = f"{folder.bucket_name}/{folder.prefix}"
    with _client(folder, connection) as client:
        found = client.find(start, detail=True)
    names = (name for name in found if name.startswith(start) and not name.endswith("/"))
    return sorted(_file(folder / name.removeprefix(start), found[name]) for name in names)


def _file(path: Address, found: dict[str, Any]) -> File:
    version = found.get("ETag") or found.get("generation") or found.get("etag") or ""
    return File(cast(Path, path), int(found["size"]), str(version).strip('"'))


@contextlib.contextmanager
def _client(path: Address, connection: Connection) -> Iterator[Any]:
    package, extra = _EXTRAS[path.scheme]
    try:
        module = importlib.import_module(package)
    except ImportError:
        raise UserError(f"Reading {path} needs {package}: pip install 'jaxlayout[{extra}]'") from None
    stall = max(1, connection.patience / 6)
    try:
        if path.scheme == "s3":
            timeouts = {"connect_timeout": stall, "read_timeout": stall, "retries": {"max_attempts": 1}}
            options = {"endpoint_url": connection.endpoint, "config_kwargs": timeouts}
            yield module.S3FileSystem(use_listings_cache=False, **options)
        else:
            options = {"endpoint_url": connection.endpoint, "token": "anon"} if connection.endpoint else {}
            yield module.GCSFileSystem(use_listings_cache=False, requests_timeout=stall, **options)
    except OSError:
        raise
    except Exception as error:  # Neither gcsfs's errors nor botocore's are an OSError.
        raise ConnectionError(f"{type(error).__name__}: {error}") from error
