"""Language models in plain Flax NNX. How they are split is decided by the layout, not here."""

from jaxlayout.models.gpt import GPT
from jaxlayout.models.hub import pretrained
from jaxlayout.models.llama import Llama

__all__ = ["GPT", "Llama", "pretrained"]
