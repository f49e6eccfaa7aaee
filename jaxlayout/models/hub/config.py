"""Between a Hugging Face config.json and a built-in model's `architecture`."""

from typing import Any

from jaxlayout.models.arguments import require_counts
from jaxlayout.models.hub.files import find_file, read_json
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
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# Options that we implement for these values only.
_FIXED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "add_cross_attention": (False,),
    "attention_bias": (False,),
    "attention_dropout": (0,),
    "hidden_act": ("silu", "swish"),
    "is_encoder_decoder": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "pruned_heads": ({},),
    "rope_interleaved": (False,),
    "router_jitter_noise": (0,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "tie_encoder_decoder": (False,),
}

# Keys with no bearing on the logits: bookkeeping, generation, other heads, and training settings that the
# run's own config replaces. Any key that is in none of these tables is refused.
_INERT_PREFIXES = ("_", "summary_", "output_", "transformers")
_INERT = frozenset(
    """
    architectures attn_pdrop bad_words_ids begin_suppress_tokens chunk_size_feed_forward diversity_penalty
    do_sample dtype early_stopping embd_pdrop encoder_no_repeat_ngram_size finetuning_task
    forced_bos_token_id forced_eos_token_id gradient_checkpointing id2label initializer_range is_decoder
    is_llama_config label2id length_penalty max_length max_sequence_length min_length model_type n_ctx
    n_special no_repeat_ngram_size num_beam_groups num_beams num_labels num_return_sequences
    predict_special_tokens pretraining_tp remove_invalid_values reorder_and_upcast_attn repetition_penalty
    resid_pdrop return_dict return_dict_in_generate router_aux_loss_coef sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tokenizer_class top_k top_p torch_dtype torchscript
    typical_p use_bfloat16 use_cache
    """.split()  # noqa: SIM905
)


def read_architecture(name: str) -> dict[str, Any]:
    """The `family`, `token_ids` and constructor's arguments of a hub model or a folder."""
    path = find_file(name, "config.json")
    if path is None:
        raise ValueError(f"{name} has no config.json. Name a model that transformers saved.")
    config = read_json(path)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _ARGUMENTS:
        raise ValueError(f"{name} has model_type {kind!r}. pretrained reads only {', '.join(_ARGUMENTS)}.")

    architecture = {ours: config.pop(theirs, default) for ours, (theirs, default) in _ARGUMENTS[kind].items()}
    architecture["family"] = "gpt" if kind == "gpt2" else "llama"
    architecture["token_ids"] = {key: config.pop(key) for key in _TOKEN_IDS if key in config}
    width, heads = architecture["width"], architecture["heads"]
    require_counts(f"The config of {name}", width=width, heads=heads)
    if kind == "gpt2":
        refused, implied = [], {"mlp_width": 4 * width}
    else:
        refused = _take_rope(config, architecture)
        implied = {"kv_heads": heads, "head_dim": width // heads, "experts": 0}
    architecture |= {key: value for key, value in implied.items() if architecture.get(key) is None}
    refused += [
        f"{key}={value!r:.80}"
        for key, value in config.items()
        if not (
            value is None or key in _INERT or key.startswith(_INERT_PREFIXES) or value in _FIXED.get(key, ())
        )
    ]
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
        architecture["rope_scaling"] = {name: rope.pop(name, None) for name in SCALING_KEYS}
    elif kind != "default":
        return [f"{key}.rope_type={kind!r:.80}"]
    return [
        f"{key}.{name}={value!r:.80}" for name, value in rope.items() if value not in _FIXED.get(name, ())
    ]


def config_for(architecture: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A config.json that transformers 4 and 5 both read."""
    kind = "gpt2" if architecture["family"] == "gpt" else "mixtral" if architecture["experts"] else "llama"
    config: dict[str, Any] = {"model_type": kind, "architectures": [_CLASSES[kind]]}
    config |= {"dtype": dtype, "torch_dtype": dtype}
    config |= {theirs: architecture[ours] for ours, (theirs, _) in _ARGUMENTS[kind].items()}
    config |= {key: architecture.get("token_ids", {}).get(key) for key in _TOKEN_IDS}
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
