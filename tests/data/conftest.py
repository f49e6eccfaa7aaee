import json
import random

import pytest

SENTENCE = "the quick brown fox jumps over a lazy dog, and then it's 1234567 naïve 日本語。 done.\n\n"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAXLAYOUT_CACHE", str(folder))
    return folder


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of records as JSON Lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return file

    return write


@pytest.fixture
def prose():
    return lambda words, seed=0: " ".join(random.Random(seed).choices(SENTENCE.split(" "), k=words))
