"""Writes tiny checkpoints as GGUF, changed in the ways that llama.cpp's converter changes them."""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from support.families import EAGLE_LAYER, EAGLE_TAPS, EAGLE_VARIANTS, eagle_tensors

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
ARCHITECTURES |= {"gpt_oss": "gpt-oss", "mixtral": "llama", "ministral3": "mistral3"}
BLOCKY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
"""Sizes for `write_model` that are whole blocks of 32 weights."""
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MIXTRAL = {"1": "gate_proj", "2": "down_proj", "3": "up_proj"}
_HEAD = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def _settings(config, architecture):
    settings = {key: config[name] for key, names in _KEYS.items() for name in names.split() if config.get(name)}
    ropes, kinds = config["rope_parameters"], config.get("layer_types")
    rope = ropes.get("full_attention", ropes)
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings", 0)
    if architecture in ("gpt-oss", "phi3"):
        settings["attention.sliding_window"] = config["sliding_window"] or 0
    if architecture == "mistral3":
        settings["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        settings["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if architecture == "phi3":
        settings["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        settings["rope.scaling.original_context_length"] = original = config["original_max_position_embeddings"]
        if "long_factor" in rope:
            growth = math.log(config["max_position_embeddings"] / original, original)
            settings["rope.scaling.attn_factor"] = math.sqrt(1 + growth)
    if architecture.startswith("qwen35"):
        settings["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        settings["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        settings["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    if architecture.startswith("gemma"):
        settings["attention.sliding_window"] = config["sliding_window"]
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture == "gemma4":
        own = {int(layer): changes for layer, changes in config["per_layer_config"].items()}
        layers, first_shared = [config | own.get(at, {}) for at in range(len(kinds))], -config["num_kv_shared_layers"]
        for part in ("key", "value"):
            settings[f"attention.{part}_length_swa"] = config["head_dim"]
            settings[f"attention.{part}_length"] = layers[-1]["head_dim"]
        settings["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
        doubled = [config["use_double_wide_mlp"] and at >= first_shared for at in range(-len(kinds), 0)]
        settings["feed_forward_length"] = [config["intermediate_size"] * (1 + flag) for flag in doubled]
    return settings


def _divisors(config, settings):
    rope, width = config["rope_parameters"], settings.get("attention.key_length")
    if rope.get("rope_type") == "llama3":
        scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](transformers.LlamaConfig(**config))
        return {"rope_freqs.weight": rope["rope_theta"] ** -(torch.arange(0, width, 2) / width) / scaled}
    if "long_factor" in rope:
        return {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    if config["model_type"] == "gemma4_text":
        turning = torch.arange(0, width, 2) < width * rope["full_attention"]["partial_rotary_factor"]
        return {"rope_freqs.weight": torch.where(turning, 1.0, 1e30)}
    return {}


def _tile_value_heads(name, tensor, config):
    keys, values, width = (config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "value_head_dim"))
    width = 1 if re.search(r"A_log|dt_bias|in_proj_[ab]", name) else width
    order, axis = torch.arange(values * width).view(keys, -1, width).transpose(0, 1).flatten(), int("out_proj" in name)
    lead = tensor.shape[axis] - len(order)
    return tensor.index_select(axis, torch.cat([torch.arange(lead), lead + order]))


def _expert_tensors(name, tensor, architecture):
    """Take gpt-oss's transposed and interleaved experts apart."""
    if architecture != "gpt-oss" or ".experts." not in name:
        return {}
    kind, tensor = ("bias", tensor) if name.endswith("_bias") else ("weight", tensor.mT)
    parts = {"down": tensor} if "down" in name else {"gate": tensor[:, 0::2], "up": tensor[:, 1::2]}
    return {f"blk.{name.split('.')[2]}.ffn_{part}_exps.{kind}": value for part, value in parts.items()}


def _tensors(folder, config, architecture):
    layers = config["num_hidden_layers"]
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], layers + 1)
    found = {}
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        tensor = tensor.float()
        if name.endswith("input_linear.weight"):
            block = "blk." + name.split(".")[2]
            found[f"{block}.ffn_gate_exps.weight"], found[f"{block}.ffn_up_exps.weight"] = tensor.chunk(2, dim=1)
            continue
        if stored := _expert_tensors(name, tensor, architecture):
            found |= stored
            continue
        name = re.sub(r"block_sparse_moe.experts.(\d+).w(\d)", lambda m: f"mlp.experts.{m[1]}.{_MIXTRAL[m[2]]}", name)
        if architecture in ("llama", "mistral3", "smollm3", "granite", "granitemoe") and re.search(r"[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        if "linear_attn" in name:
            tensor = tensor if ".norm." in name else _tile_value_heads(name, tensor, config)
            tensor = -tensor.exp() if "A_log" in name else tensor.squeeze()
        elif "norm" in name and architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe"):
            tensor = tensor + 1
        name = name.replace("mtp.layers.0.", f"model.layers.{layers}.").replace("dt_bias", "dt_proj.bias")
        name = re.sub(r"mtp\.(\w+)", lambda match: f"blk.{layers}.nextn.{_HEAD[match[1]]}", name)
        name = name.replace("router.scale", "router.proj.scale").replace("router.per_expert_", "experts.down_proj.")
        name += ".weight" * name.endswith(("_proj", "layer_scalar", "sinks"))
        name, apart = re.subn(r"experts\.\d+\.", "experts.", name)
        stored = name if ".nextn." in name else names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))
        found[stored] = torch.cat([*([found[stored]] if stored in found else []), tensor[None]]) if apart else tensor
        if "shared_expert_gate" in name:
            found[stored] = tensor[0]
    return found


def tokenizer_metadata(folder, size):
    stored = json.loads((folder / "tokenizer.json").read_text())
    model, added = stored["model"], {token["id"]: token for token in stored["added_tokens"]}
    known = {index: token for token, index in model["vocab"].items()} | {i: t["content"] for i, t in added.items()}
    tokens, kinds = [known.get(index, f"[PAD{index}]") for index in range(size)], gguf.TokenType

    def kind(index):
        if index in added:
            return kinds.CONTROL if added[index]["special"] else kinds.USER_DEFINED
        return kinds.UNUSED if index not in known else kinds.BYTE if tokens[index][:3] == "<0x" else kinds.NORMAL

    found = {"tokens": tokens, "token_type": [int(kind(index)) for index in range(size)]}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    found |= {"bos_token_id": 1, "eos_token_id": 2}
    if model["byte_fallback"]:
        found |= {"model": "llama", "scores": [-float(index) for index in range(size)]}
    else:
        found |= {"model": "gpt2", "pre": "gpt-2", "merges": merges}
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()}


def write_gguf(model, path, kind="F32", *, edit=None, metadata=None, split=0):
    """`kind` is for the matrices. `edit` changes the tensors, by GGUF's names; a None in `metadata` removes a key."""
    folder = Path(model)
    config = json.loads((folder / "config.json").read_text())
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    architecture = ARCHITECTURES.get(config["model_type"]) or config["model_type"].removesuffix("_text")
    settings = _settings(config, architecture)
    tensors = _tensors(folder, config, architecture) | _divisors(config, settings)
    heads = int(any(".nextn." in name for name in tensors))
    settings |= {"block_count": config["num_hidden_layers"] + heads, "nextn_predict_layers": heads}
    values = {f"{architecture}.{key}": value for key, value in settings.items()}
    values["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text()
    values |= tokenizer_metadata(folder, config["vocab_size"]) | (metadata or {})
    if edit:
        edit(tensors)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", architecture), split_max_tensors=split)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        blocky = tensor.dim() > 1 and tensor.shape[-1] % 32 == 0
        chosen = gguf.GGMLQuantizationType[kind if blocky else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor.numpy()), chosen), raw_dtype=chosen)
    _finish(writer)
    return str(writer.format_shard_names(Path(path))[0])


def write_mtp_gguf(model, path):
    """Write only a model's MTP head and its tables, as the converter's --mtp does."""

    def keep_head(tensors):
        last = next(name for name in tensors if ".nextn." in name).split(".")[1]
        for name in [name for name in tensors if name.startswith("blk.") and name.split(".")[1] != last]:
            del tensors[name]

    return write_gguf(model, path, edit=keep_head)


def write_eagle_gguf(variant, path):
    tensors, names = eagle_tensors(variant)[0], gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    own = {"fc": "fc", "input_norm": "enc.output_norm", "layers.0.hidden_norm": "blk.0.attn_norm_2"}
    settings = {key: EAGLE_LAYER[name] for key, name in _KEYS.items() if name in EAGLE_LAYER} | EAGLE_VARIANTS[variant]
    settings |= {"block_count": 1, "target_layers": EAGLE_TAPS, "target_hidden_size": EAGLE_LAYER["hidden_size"]}
    writer = gguf.GGUFWriter(path, "eagle3")
    for key, value in settings.items():
        writer.add_key_value(f"eagle3.{key}", value, gguf.GGUFValueType.get_type(value))
    offsets = tensors.pop("d2t")
    writer.add_tensor("d2t", (offsets + torch.arange(len(offsets))).numpy())
    for name, tensor in tensors.items():
        if re.search(r"[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, EAGLE_LAYER["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        module = name.removesuffix(".weight")
        stored = own.get(module) or names.get_name(module) or names.get_name(f"model.{module}")
        writer.add_tensor(f"{stored}.weight", tensor.numpy())
    _finish(writer)
    return str(path)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
