"""Puts the tokenizer that a run's data used beside an exported model."""

import json
import shutil
from pathlib import Path
from typing import Any

from jaxlayout.errors import log
from jaxlayout.models.hub.files import find_file

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
# Without this, transformers would rebuild the tokenizer as the one that usually goes with the model's type.
_AS_WRITTEN = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})


def write_tokenizer(folder: Path, run: dict[str, Any]) -> None:
    """Warns where that cannot be done: the weights are of use without it."""
    name = _named_tokenizer(run.get("data")) or run["model"].get("name")
    try:
        if name == "bytes":
            _write_bytes_tokenizer(folder)
        elif name == "chars":
            raise ValueError("The numbering of data.tokenizer=chars is the corpus's characters, sorted.")
        elif name:
            _copy(str(name), folder)
    except ValueError as error:
        log.warning(f"The export has no tokenizer. {error}")


def _named_tokenizer(node: Any) -> str | None:
    """The first in a data node, which may be a mixture of others."""
    if not isinstance(node, dict):
        return None
    if isinstance(node.get("tokenizer"), str):
        return node["tokenizer"]
    if node.get("_target_") in ("jaxlayout.data.text", "jaxlayout.data.jsonl", "jaxlayout.data.python_docs"):
        return "bytes"
    return next(filter(None, map(_named_tokenizer, node.values())), None)


def _copy(name: str, folder: Path) -> None:
    single = Path(name).expanduser()
    if single.suffix == ".json" and single.is_file():
        shutil.copyfile(single, folder / "tokenizer.json")
        (folder / "tokenizer_config.json").write_text(_AS_WRITTEN)
        return
    found = {file: source for file in _FILES if (source := find_file(name, file))}
    if not found:
        raise ValueError(f"{name} has no tokenizer files.")
    for file, source in found.items():
        shutil.copyfile(source, folder / file)
    if "tokenizer.json" in found and "tokenizer_config.json" not in found:
        (folder / "tokenizer_config.json").write_text(_AS_WRITTEN)


def _write_bytes_tokenizer(folder: Path) -> None:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(_AS_WRITTEN)
