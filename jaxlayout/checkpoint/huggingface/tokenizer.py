"""Puts the tokenizer that a run's data used beside an exported model."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jaxlayout import store
from jaxlayout.errors import UserError, log
from jaxlayout.models.hub.config import TOKEN_IDS
from jaxlayout.models.hub.files import find_file, read_json

_TEMPLATE = "chat_template.jinja"
_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    _TEMPLATE,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_SETTINGS = ("tokenizer_config.json", "config.json", "special_tokens_map.json")
# Without this, transformers would rebuild the tokenizer as the one that usually goes with the model's type.
_AS_WRITTEN = {"tokenizer_class": "PreTrainedTokenizerFast"}


def write_tokenizer(folder: Path, run: dict[str, Any], model: str | None) -> tuple[dict[str, int], bool]:
    """Returns its special ids by their keys in config.json, and whether it is that of the pretrained `model`.

    Warns where it cannot be written: the weights are of use without it.
    """
    name, given = _named_tokenizer(run.get("data")), run["model"].get("name")
    own = name in (None, given, model, f"{given}@{run['model'].get('revision')}")
    name = model if own else name
    try:
        if name == "bytes":
            _write_bytes_tokenizer(folder)
        elif name == "chars":
            raise ValueError("The numbering of data.tokenizer=chars is the corpus's characters, sorted.")
        elif name and store.is_address(name):
            with tempfile.TemporaryDirectory() as local:
                return _copy(_fetched(store.as_path(name), Path(local)), folder), own
        elif name:
            return _copy(name, folder), own
    except ValueError as error:
        log.warning(f"The export has no tokenizer. {error}")
    return {}, own


def _named_tokenizer(node: Any) -> str | None:
    """The first in a data node, which may be a mixture of others."""
    if not isinstance(node, dict):
        return None
    if isinstance(node.get("tokenizer"), str):
        return node["tokenizer"]
    if node.get("_target_") in [
        f"jaxlayout.data.{name}" for name in ("text", "jsonl", "parquet", "python_docs")
    ]:
        return "bytes"
    return next(filter(None, map(_named_tokenizer, node.values())), None)


def _fetched(address: Path, local: Path) -> str:
    """The name of its copy in `local`."""
    try:
        is_single, names = address.is_file(), [*_FILES, "config.json"]
        folder, names = (address.parent, [*names, address.name]) if is_single else (address, names)
        found = store.of(address).read_files(folder, names)
    except (OSError, UserError) as error:
        raise ValueError(f"{address} cannot be read: {error}") from None
    if not any(found.values()):
        raise ValueError(f"{address} has no tokenizer files.")
    for name, content in found.items():
        if content is not None:
            (local / name).write_bytes(content)
    return str(local / address.name if is_single else local)


def _copy(name: str, folder: Path) -> dict[str, int]:
    single = Path(name).expanduser()
    if single.is_file():
        found = {"tokenizer.json": single}
        if single.with_name(_TEMPLATE).is_file():
            found[_TEMPLATE] = single.with_name(_TEMPLATE)
        # Training takes the end token and the chat template from the files beside it.
        # The rest of them may be another tokenizer's.
        beside = {file: path for file in _SETTINGS if (path := single.with_name(file)).is_file()}
    else:
        beside = {file: got for file in (*_FILES, "config.json") if (got := find_file(name, file))}
        found = {file: path for file, path in beside.items() if file in _FILES}
    if not found:
        raise ValueError(f"{name} has no tokenizer files.")
    settings = [read_json(beside[file]) for file in _SETTINGS if file in beside]
    special = _special_tokens(found, settings)
    for file, source in found.items():
        shutil.copyfile(source, folder / file)
    if "tokenizer.json" in found and "tokenizer_config.json" not in found:
        tokens = {key.removesuffix("_id"): token for key, (token, _) in special.items()}
        template = {key: value for each in settings for key, value in each.items() if key == "chat_template"}
        (folder / "tokenizer_config.json").write_text(json.dumps(_AS_WRITTEN | tokens | template))
    return {key: number for key, (_, number) in special.items()}


def _special_tokens(files: dict[str, Path], settings: list[dict[str, Any]]) -> dict[str, tuple[str, int]]:
    """The opening, end and padding tokens with their ids, each from the first file that states it."""
    tokenizer = read_json(files["tokenizer.json"]) if "tokenizer.json" in files else {}
    stored = tokenizer.get("model", {}).get("vocab", {})
    ids = stored if isinstance(stored, dict) else {token: n for n, (token, _) in enumerate(stored)}
    ids |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    tokens = {number: token for token, number in ids.items()}
    # Failing those, the tokens that the tokenizer itself puts round a document.
    template = (tokenizer.get("post_processor") or {}).get("single") or [{}]
    opening, closing = (template[at].get("SpecialToken", {}).get("id") for at in (0, -1))
    special: dict[str, tuple[str, int]] = {}
    for stated in (*settings, {"bos_token": opening, "eos_token": closing}):
        for key in TOKEN_IDS:
            value = stated.get(key.removesuffix("_id")) or stated.get(key)
            value = value[0] if value and isinstance(value, list) else value
            value = value.get("content") if isinstance(value, dict) else value
            token = tokens.get(value) if isinstance(value, int) else value
            if isinstance(token, str) and token in ids:
                special.setdefault(key, (token, ids[token]))
    return special


def _write_bytes_tokenizer(folder: Path) -> None:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(_AS_WRITTEN))
