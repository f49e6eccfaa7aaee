"""Between a Hugging Face config.json and a built-in model's `architecture`."""

from typing import Any

from jaxlayout.models.arguments import require_counts
from jaxlayout.models.hub.files import at_commit, find_file, read_json
from jaxlayout.models.rotary import SCALING_KEYS

# Our argument: their key, and the value that transformers assumes where the key is absent.
_GPT2 = {
    "vocab_size": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "width": ("n_embd", 768),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie": ("tie_word_embeddings", True),
}
_LLAMA = {
    "vocab_size": ("vocab_size", 32000),
    "context": ("max_position_embeddings", 2048),
    "width": ("hidden_size", 4096),
    "layers": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "mlp_width": ("intermediate_size", 11008),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie": ("tie_word_embeddings", False),
    "rope_theta": ("rope_theta", 10000.0),
}
_MIXTRAL = _LLAMA | {
    "context": ("max_position_embeddings", 131072),
    "kv_heads": ("num_key_value_heads", 8),
    "mlp_width": ("intermediate_size", 14336),
    "norm_eps": ("rms_norm_eps", 1e-5),
    "rope_theta": ("rope_theta", 1e6),
    "experts": ("num_local_experts", 8),
    "top_k": ("num_experts_per_tok", 2),
}
_ARGUMENTS: dict[str, dict[str, Any]] = {"gpt2": _GPT2, "llama": _LLAMA, "mixtral": _MIXTRAL}
_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mixtral": "MixtralForCausalLM"}
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# transformers takes these names too, and prefers them.
_ALIASES = {
    "gpt2": {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    "mixtral": {"num_experts": "num_local_experts"},
}

# The other options by which transformers changes a model's results, and the values that we implement besides
# null. Any other key has no bearing on the logits there, and is ignored here too.
_Options = dict[str, tuple[Any, ...]]
_ANY_MODEL: _Options = {
    "attention_chunk_size": (),
    "compression_config": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "kv_sharing_modes": (),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "quantization_config": (),
    "sliding_window": (),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_ROTARY: _Options = {
    "attention_dropout": (0,),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
}
_FIXED: dict[str, _Options] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "add_cross_attention": (False,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "scale_attn_weights": (True,),
    },
    "llama": _ROTARY | {"attention_bias": (False,), "mlp_bias": (False,)},
    "mixtral": _ROTARY | {"router_jitter_noise": (0,)},
}


def read_architecture(name: str) -> dict[str, Any]:
    """The `family`, `source`, `token_ids` and constructor's arguments of a hub model or a folder."""
    path = find_file(name, "config.json")
    if path is None:
        raise ValueError(f"{name} has no config.json. Name a model that transformers saved.")
    config = read_json(path)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _ARGUMENTS:
        raise ValueError(f"{name} has model_type {kind!r}. pretrained reads only {', '.join(_ARGUMENTS)}.")

    config |= {key: config[alias] for alias, key in _ALIASES.get(kind, {}).items() if config.get(alias)}
    architecture = {ours: config.pop(theirs, default) for ours, (theirs, default) in _ARGUMENTS[kind].items()}
    architecture["family"] = "gpt" if kind == "gpt2" else "llama"
    architecture["source"] = at_commit(name, path)
    architecture["token_ids"] = {key: config.pop(key) for key in TOKEN_IDS if key in config}
    width, heads = architecture["width"], architecture["heads"]
    require_counts(f"The config of {name}", width=width, heads=heads, layers=architecture["layers"])
    if kind == "gpt2":
        refused, implied = [], {"mlp_width": 4 * width}
    else:
        refused = _take_rope(config, architecture)
        implied = {"kv_heads": heads, "head_dim": width // heads, "experts": 0}
    architecture |= {key: value for key, value in implied.items() if architecture.get(key) is None}
    fixed = _ANY_MODEL | _FIXED[kind] | {"layer_types": (["full_attention"] * architecture["layers"],)}
    refused += [
        f"{key}={value!r:.80}"
        for key, value in config.items()
        if key in fixed and value not in (None, *fixed[key])
    ]
    if "AutoModelForCausalLM" in str(config.get("auto_map")):  # Its own code may compute anything.
        refused.append(f"auto_map={config['auto_map']!r:.80}")
    if refused:
        raise ValueError(
            f"The config of {name} sets {', '.join(refused)}, which jaxlayout's model does not implement. "
            "Choose another model or, if you know that an option changes nothing, remove it in a local copy."
        )
    return architecture


def _take_rope(config: dict[str, Any], architecture: dict[str, Any]) -> list[str]:
    """Moves the rotary settings over, and returns those that we lack. transformers 5 renamed their key."""
    found = {key: config.pop(key, None) for key in ("rope_scaling", "rope_parameters")}
    key = "rope_scaling" if found["rope_scaling"] else "rope_parameters"
    rope = found[key] or {}
    if not isinstance(rope, dict):
        return [f"{key}={rope!r:.80}"]
    architecture["rope_theta"] = rope.pop("rope_theta", architecture["rope_theta"])
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "llama3":
        if length := config.get("original_max_position_embeddings"):  # transformers prefers this one.
            rope["original_max_position_embeddings"] = length
        architecture["rope_scaling"] = {name: rope.pop(name, None) for name in SCALING_KEYS}
    elif kind != "default":
        return [f"{key}.rope_type={kind!r:.80}"]
    return [
        f"{key}.{name}={value!r:.80}"
        for name, value in rope.items()
        if isinstance(value, dict) or (name == "partial_rotary_factor" and value not in (None, 1))
    ]


def config_for(architecture: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A config.json that transformers 4 and 5 both read."""
    kind = "gpt2" if architecture["family"] == "gpt" else "mixtral" if architecture["experts"] else "llama"
    config: dict[str, Any] = {"model_type": kind, "architectures": [_CLASSES[kind]]}
    config |= {"dtype": dtype, "torch_dtype": dtype}
    config |= {theirs: architecture[ours] for ours, (theirs, _) in _ARGUMENTS[kind].items()}
    config |= {key: architecture.get("token_ids", {}).get(key) for key in TOKEN_IDS}
    if kind == "gpt2":
        dropout = {
            "embd_pdrop": architecture["dropout"],
            "resid_pdrop": architecture["dropout"],
            "attn_pdrop": 0.0,
        }
        return config | dropout | {"activation_function": "gelu_new"}
    if architecture["width"] % architecture["heads"]:
        raise ValueError(
            f"transformers cannot represent a Llama whose heads ({architecture['heads']}) do not divide its "
            f"width ({architecture['width']})."
        )
    if architecture["rope_scaling"]:
        config["rope_scaling"] = {"rope_type": "llama3", **architecture["rope_scaling"]}
    return config | {"hidden_act": "silu"}
