"""A model's files, in a folder or on the hub."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_MAX_JSON_BYTES = 64 * 2**20


def require_package(package: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"Hugging Face models need the package {package}: pip install 'jaxlayout[hf]'.")


def find_file(name: str, filename: str) -> Path | None:
    """That file of the folder or hub model `name`, downloaded if need be. None if the model lacks it."""
    if not isinstance(name, str | Path) or not str(name):
        raise ValueError(f"A model's name must be a hub id or a folder, not {name!r}.")
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists():
        raise ValueError(f"{name} is a file. Name the folder that holds config.json and the weights.")
    if str(name).startswith((".", "/", "~")) or len(folder.parts) > 2:
        raise ValueError(
            f"The folder {name} does not exist. Give a model's folder, or a hub id as OWNER/NAME."
        )

    require_package("huggingface_hub")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(str(name), filename))
    except (errors.EntryNotFoundError, OSError, ValueError) as error:
        # Offline, a file that the cache lacks counts as absent, provided that the model is there at all.
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not offline:
            return None
        if offline and any(
            isinstance(try_to_load_from_cache(str(name), known), str)
            for known in ("config.json", "tokenizer.json")
        ):
            return None
        raise ValueError(
            f"{name} is not a folder here, and the hub did not give its {filename} ({type(error).__name__}). "
            "Check the name and the connection. A gated or private model needs `hf auth login`."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is over 64 MiB, too large to be a model's config or index.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
