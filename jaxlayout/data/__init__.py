"""Data sources. Each takes `split` and returns examples, which are dicts of arrays: indexed, or a stream."""

from jaxlayout.data.binary import arrays, tokens
from jaxlayout.data.builtin import python_docs, synthetic
from jaxlayout.data.mixing import mixture
from jaxlayout.data.texts import jsonl, parquet, text

__all__ = ["arrays", "jsonl", "mixture", "parquet", "python_docs", "synthetic", "text", "tokens"]
