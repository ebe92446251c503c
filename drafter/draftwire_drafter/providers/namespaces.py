"""The checkpoint namespaces of the built-in providers. Stored checkpoints open only while every byte here is kept."""

import hashlib
import json

import torch

from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.weights.formats import WeightFormat
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import HeadSource


def draft_model_namespace(
    files: ModelFiles, weights_digest: str, ops: Ops, quantization: WeightFormat | None, kv_dtype: torch.dtype
) -> str:
    weights = f"torch.{files.config.get('dtype') or files.config.get('torch_dtype') or 'float32'}"
    if quantization and quantization.name != "Q8_0":
        weights = quantization.name
    elif not ops.name.startswith("native"):
        weights = "torch.float32" if ops.device.type == "cpu" else weights
    elif quantization:
        weights = "torch.int8"
    elif weights == "torch.bfloat16" and "avx512" in ops.name:
        weights = "torch.uint8"  # compressed bf16
    identity = [files.config_digest, weights_digest, weights, str(kv_dtype)]
    return f"draft-model-v1:{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"


def head_namespace(
    source: HeadSource, weights_digest: str, ops: Ops, quantization: WeightFormat | None, kv_dtype: torch.dtype
) -> str:
    config = {key: value for key, value in source.config.items() if key != "transformers_version"}
    weights = quantization is not None and (quantization.name == "Q8_0" or quantization.name)
    identity = [config | {"_name_or_path": ""}, weights_digest, weights, ops.device.type, str(kv_dtype)]
    return f"head-v1:{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()}"
