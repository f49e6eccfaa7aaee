"""Language models in plain Flax NNX. How they are split is decided by the layout, not here."""

from jaxlayout.versions import explaining_imports

with explaining_imports():
    from jaxlayout.models.generation import generate
    from jaxlayout.models.gpt import GPT
    from jaxlayout.models.hub import pretrained
    from jaxlayout.models.llama import Llama

__all__ = ["GPT", "Llama", "generate", "pretrained"]
