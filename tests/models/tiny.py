"""Tiny random models of each family, built without the network."""

import copy

import pytest
import tokenizers
import torch
import transformers

from structgen.models.loading import load_model
from structgen.models.options import ModelOptions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 160
WINDOW = 8
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SWITCH = 16
LONGROPE = {
    "original_max_position_embeddings": SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": SWITCH,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}

_TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
_DENSE = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
GROUPED = _DENSE | {"num_key_value_heads": 2, "head_dim": 16}
_HYBRID = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = (
    _DENSE
    | _EXPERTS
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 24,
        "v_head_dim": 20,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
    }
)
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_DELTA = GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_PARTIAL_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
}
_CONV = _DENSE | {"num_key_value_heads": 2, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_GEMMA4 = GROUPED | _HYBRID | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 2.0}
_SHARING_KV = {"num_hidden_layers": 4, "layer_types": _HYBRID["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "mscale_all_dim": 1.0}

# Case name -> (transformers' model type, config).
FAMILIES = {
    "llama": ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", GROUPED | {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", GROUPED | _HYBRID | {"use_sliding_window": True}),
    "qwen3": ("qwen3", GROUPED | {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", GROUPED | _HYBRID | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GROUPED | _HYBRID),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | _SHARING_KV | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4 | _GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        GROUPED | _HYBRID | {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "phi3": ("phi3", _DENSE | {"num_key_value_heads": 2, "sliding_window": WINDOW}),
    "phi3_partial_rope": ("phi3", _DENSE | {"num_key_value_heads": 2, "partial_rotary_factor": 0.75}),
    "gpt2": ("gpt2", _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", _DENSE),
    "cohere": ("cohere", _DENSE | {"num_key_value_heads": 2, "use_qk_norm": True, "logit_scale": 0.5}),
    "glm": ("glm", GROUPED),
    "glm4": ("glm4", GROUPED),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen2_moe": (
        "qwen2_moe",
        GROUPED
        | _EXPERTS
        | _HYBRID
        | {"num_experts": 4, "shared_expert_intermediate_size": 32, "use_sliding_window": True},
    ),
    "qwen3_moe": ("qwen3_moe", GROUPED | _EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", _DELTA | _PARTIAL_MROPE),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_EXPERTS | _PARTIAL_MROPE),
    "qwen3_next": ("qwen3_next", _DELTA_EXPERTS),
    "lfm2": ("lfm2", _CONV | {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", _CONV | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1}),
    "dbrx": (
        "dbrx",
        _TOKENS
        | {
            "d_model": 64,
            "n_heads": 4,
            "n_layers": 2,
            "max_seq_len": 128,
            "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 10000.0},
            "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        },
    ),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"q_lora_rank": 24, "rope_parameters": _YARN | {"rope_theta": 1e4}}),
}


def randomized(build):
    """Build a model whose norms and biases are random too, so that dropping one shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build().eval()
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # As it is made, a state would be forgotten within a token or two.
                parameter -= 5
            if parameter.ndim == 1 or name.endswith("_bias"):
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def build(model_type, settings):
    """transformers' own model, with the attention that honours every option."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomized(lambda: transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def save(family, folder, **changes):
    model_type, settings = FAMILIES[family]
    reference = build(model_type, settings | changes)
    reference.save_pretrained(folder)
    return reference


def save_tokenizer(folder):
    """One token for each of the first bytes, which is all that the engine's core needs."""
    spellings = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[: VOCAB - 3]
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *spellings])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def save_with_vision(model_type, folder, text, **settings):
    text = GROUPED | {"model_type": "llama"} | text
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(_VISION), pad_token_id=0, **settings
    )
    reference = randomized(lambda: transformers.AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(folder)
    return reference


def load(folder, **options):
    return load_model(ModelOptions(str(folder), **{"device": DEVICE, "dtype": "float32"} | options))


def save_peft_adapter(reference, folder, **settings):
    """Save a random LoRA adapter, and return PEFT's model with it."""
    peft = pytest.importorskip("peft")
    conv1d = reference.config.model_type == "gpt2"
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=conv1d, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings["r"])
        adapted = peft.get_peft_model(copy.deepcopy(reference), config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
