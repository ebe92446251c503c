"""Tiny checkpoints of native families and of others, and of every layout of prediction head."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import SIZES, VOCAB, write_model, write_tokenizer

HYBRID = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "residual_multiplier": 0.22}
_GRANITE |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}  # an eps that is large enough to matter
SETTINGS = {
    "smollm3": {"no_rope_layers": [1, 0]},
    "granitemoe": _GRANITE | {"num_local_experts": 5, "intermediate_size": 40, "num_experts_per_tok": 2},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8, "tie_word_embeddings": False},
    "deepseek_v3": ROUTED
    | {"num_key_value_heads": 6, "kv_lora_rank": 16, "q_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "glm4_moe": ROUTED | {"head_dim": 16},
    "deepseek_v4": EXPERTS
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16, "sliding_window": 8}
    | {"o_groups": 2, "o_lora_rank": 8, "index_n_heads": 32, "index_head_dim": 16, "index_topk": 4}
    | {"intermediate_size": 16, "hc_mult": 2, "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe", "moe"]}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
}


def write_family(folder, family, **changes):
    return write_model(folder, family, **SETTINGS.get(family, {}) | changes)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
_HYBRID = HYBRID | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_GEMMA = {"head_dim": 16, "sliding_window": 8, "initializer_range": 0.1, "hidden_size": 96}
_GEMMA4 = _GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "num_hidden_layers": 4}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LAYER_INPUTS = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB}
_JOINED = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GPT_OSS = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_local_experts": 6, "sliding_window": 8}
GPT_OSS |= {"max_position_embeddings": 131072, "initializer_range": 0.4}  # large enough to reach the SwiGLU's limits
_MINISTRAL3_ROPE = YARN | {"factor": 128.0, "original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.1}
_MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 5.0, 9.0]}
_PHI4_MINI = {"rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.5}, "tie_word_embeddings": True}
_PHI4_MINI |= {"max_position_embeddings": 4096, "original_max_position_embeddings": 512, "hidden_size": 96}
_PHI4_MINI |= {"num_attention_heads": 8}
NATIVE = {
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 40, "rope_parameters": YARN}),
    "qwen3-moe": ("qwen3_moe", SETTINGS["qwen3_moe"] | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", SETTINGS["qwen3_5_moe_text"]),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA | SETTINGS["gemma3_text"] | {"query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", _GEMMA4 | _LAYER_INPUTS | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | _JOINED
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 16},
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4 | _JOINED),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 8}),
    "granite": ("granite", _GRANITE),
    "granite-moe": ("granitemoe", SETTINGS["granitemoe"]),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 9, "intermediate_size": 104}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": _MINISTRAL3_ROPE}),
    "phi3": ("phi3", {"sliding_window": 9, "original_max_position_embeddings": 512}),
    "phi4-mini": ("phi3", _PHI4_MINI),
}
"""Between them they use every part of a block."""


def native_family(name, folder, **changes):
    family, settings = NATIVE[name]
    model = write_model(folder, family, **copy.deepcopy(settings | changes))
    tensors = load_file(f"{model}/model.safetensors")
    for name in tensors:  # as they start, these would hide mistakes
        if name.endswith("layer_scalar"):
            tensors[name] = tensors[name] * (0.7 + 0.5 * torch.rand(1)).to(tensors[name].dtype)
        elif name.endswith("_proj_bias"):
            tensors[name] = torch.randn_like(tensors[name])
        elif name.endswith("A_log"):  # a state that lasts
            tensors[name] = tensors[name] - 4
    save_file(tensors, f"{model}/model.safetensors", {"format": "pt"})
    return model


_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "embed_dim": 16,
    "num_heads": 2,
    "intermediate_size": 8,
    "out_hidden_size": 72,
}
_PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
_QWEN3_VL = _MROPE | {"head_dim": 12}
MULTIMODAL = {
    "qwen2-vl": ("qwen2_vl", _MROPE, _VISION),
    "qwen2.5-vl": ("qwen2_5_vl", _MROPE, _VISION),
    "qwen3-vl": ("qwen3_vl", _QWEN3_VL, _VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3-vl-moe": ("qwen3_vl_moe", _QWEN3_VL | SETTINGS["qwen3_moe"], _VISION | {"deepstack_visual_indexes": [0]}),
    "mistral-small-3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, _PIXTRAL),
    "ministral-3": ("mistral3", {"model_type": "ministral3", **NATIVE["ministral3"][1]}, _PIXTRAL),
}


def write_multimodal(name, folder):
    """Write a whole checkpoint with a vision tower, and return it as transformers runs it."""
    model_type, text, vision = copy.deepcopy(MULTIMODAL[name])
    config = transformers.AutoConfig.for_model(model_type, text_config=SIZES | text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def as_mxfp4(tensors):
    """Replace gpt-oss's experts with random codes and scales, as its publisher stores them."""
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)


def write_with_head(folder, family, **changes):
    """The head's layer is the last one of another model of the family, under the names that its publisher uses."""
    model, donor = (
        write_family(folder / name, family, seed=seed, **changes) for seed, name in enumerate(("model", "donor"))
    )
    tensors, spare = load_file(f"{model}/model.safetensors"), load_file(f"{donor}/model.safetensors")
    width = json.loads((folder / "model/config.json").read_text())["hidden_size"]
    if family in ("deepseek_v3", "glm4_moe"):
        prefix = layer = "model.layers.2."
        join, *norms = "eh_proj", "enorm", "hnorm", "shared_head.norm"
    else:
        prefix, layer = "mtp.", "mtp.layers.0."
        join, *norms = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    head = {layer + name.partition(".layers.1.")[2]: value for name, value in spare.items() if ".layers.1." in name}
    head[f"{prefix}{join}.weight"] = 0.2 * torch.randn(width, 2 * width)
    head |= {f"{prefix}{name}.weight": 1 + 0.3 * torch.randn(width) for name in norms}
    head = {name: value.bfloat16() for name, value in head.items()}
    save_file(tensors | head, f"{model}/model.safetensors", {"format": "pt"})
    return model


def greedy_reference(model, prompt, count):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    return reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


EAGLE_WIDTH, EAGLE_TAPS = 72, [0, 1, 2]
EAGLE_LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": EAGLE_WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
}
EAGLE_VARIANTS = {
    "plain": {},
    "normed": {"norm_before_residual": True, "norm_before_fc": True},
    "chained": {"fc_norm": True, "norm_output": True},
}
EAGLE_IDS = list(range(1, VOCAB, 4))


def eagle_tensors(variant):
    """From numpy's frozen generator, since recorded logits depend on them. Also states and tokens to run on."""
    rng, width = np.random.RandomState(0), EAGLE_WIDTH
    matrices = {
        "embed_tokens": (VOCAB, width),
        "lm_head": (len(EAGLE_IDS), width),
        "fc": (width, 3 * width),
        "layers.0.self_attn.q_proj": (width, 2 * width),
        "layers.0.self_attn.k_proj": (24, 2 * width),
        "layers.0.self_attn.v_proj": (24, 2 * width),
        "layers.0.self_attn.o_proj": (width, width),
        "layers.0.mlp.gate_proj": (96, width),
        "layers.0.mlp.up_proj": (96, width),
        "layers.0.mlp.down_proj": (width, 96),
    }
    norms = dict.fromkeys(
        ["norm", *(f"layers.0.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"))],
        width,
    )
    norms |= {"input_norm": 3 * width} if EAGLE_VARIANTS[variant].get("norm_before_fc") else {}
    norms |= {f"fc_norm.{tap}": width for tap in range(3) if EAGLE_VARIANTS[variant].get("fc_norm")}
    values = {name: 0.15 * rng.randn(*shape) for name, shape in matrices.items()}
    values |= {name: 1 + 0.3 * rng.randn(size) for name, size in norms.items()}
    tensors = {f"{name}.weight": torch.tensor(value).float() for name, value in values.items()}
    tensors["d2t"] = torch.tensor(EAGLE_IDS) - torch.arange(len(EAGLE_IDS))
    return tensors, torch.tensor(rng.randn(9, 3, width)).float(), rng.randint(0, VOCAB, 10).tolist()


def write_eagle(folder, variant, target=None):
    """With a target, in the layout of `speculators`. Without, in the authors', which has no embeddings."""
    tensors = eagle_tensors(variant)[0]
    settings = {"draft_vocab_size": len(EAGLE_IDS), **EAGLE_VARIANTS[variant]}
    taps = {"eagle_aux_hidden_state_layer_ids": EAGLE_TAPS}
    outputs = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in EAGLE_TAPS]}  # as SpecForge counts
    if target:
        settings |= {"speculators_model_type": "eagle3", "transformer_layer_config": EAGLE_LAYER, **taps}
        settings["speculators_config"] = {"verifier": {"name_or_path": target}}
    else:
        settings |= EAGLE_LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": outputs}
        del tensors["embed_tokens.weight"]
        tensors = {name.replace("layers.0.", "midlayer."): value for name, value in tensors.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def only_the_shards_with(model, folder, needed):
    """A copy with one shard for each tensor, of which only the needed ones are there."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(Path(model) / "model.safetensors")
    shards = {name: f"model-{index}.safetensors" for index, name in enumerate(tensors)}
    for name in filter(needed, tensors):
        save_file({name: tensors[name]}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return str(folder)
