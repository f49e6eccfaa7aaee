"""Data sources. Each takes `split` and returns something indexable whose items are dicts of arrays."""

from jaxlayout.data.binary import arrays, tokens
from jaxlayout.data.builtin import python_docs, synthetic
from jaxlayout.data.mixing import mixture
from jaxlayout.data.texts import jsonl, text

__all__ = ["arrays", "jsonl", "mixture", "python_docs", "synthetic", "text", "tokens"]
