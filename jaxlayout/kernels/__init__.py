"""Attention and experts for any model. They name no mesh axis: a run splits each as its operands are."""

from jaxlayout.versions import explaining_imports

with explaining_imports():
    from jaxlayout.kernels.expert_layer import experts, top_k
    from jaxlayout.kernels.self_attention import attention

__all__ = ["attention", "experts", "top_k"]
