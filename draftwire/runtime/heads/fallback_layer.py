"""Runs a prediction head's decoder layer and final norm through transformers, for a family that is not native."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.snapshots import SnapshotCache
from draftwire.runtime.models.fallback import ModuleRunner, build_module, dtype_for
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles


def layer_config(files: ModelFiles) -> Any:
    """Return the config of a head's layer. It has no window, and has experts if the model's last layer does."""
    config: Any = transformers.AutoConfig.for_model(**copy.deepcopy(files.config)).get_text_config()
    values = config.to_dict()
    kinds = [kind for kind in values.get("layer_types") or () if kind != "linear_attention"]
    sliding = kinds[-1:] == ["sliding_attention"]  # such a layer may have a rope of its own
    changes = {
        "num_hidden_layers": 1,
        "layer_types": ["sliding_attention" if sliding else "full_attention"],
        "mlp_layer_types": (values.get("mlp_layer_types") or [])[-1:] or None,
        "no_rope_layers": (values.get("no_rope_layers") or [])[: config.num_hidden_layers][-1:],
        "embedding_multiplier": 1.0,  # its input is not an embedding
        "first_k_dense_replace": 0,
        "sliding_window": 1 << 30 if sliding else None,
        "vocab_size": 1,  # it is given embeddings, so it needs no table
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    return type(config).from_dict(values | {key: value for key, value in changes.items() if key in values})


class TransformersLayer(ModuleRunner):
    @classmethod
    def load(cls, files: ModelFiles, tensors: dict[str, Tensor], ops: Ops) -> "TransformersLayer":
        config = layer_config(files)
        tensors = tensors | {"embed_tokens.weight": tensors["norm.weight"].new_zeros(1, config.hidden_size)}
        kind = transformers.MODEL_MAPPING[type(config)]
        layer = cls(build_module(files.name, kind, None, config=config, state_dict=tensors, dtype=dtype_for(ops)), ops)
        zeros = torch.zeros(1, 2, config.hidden_size, dtype=layer.module.dtype, device=ops.device)
        layer.footprint = layer.measure_footprint(inputs_embeds=zeros)
        return layer

    def __call__(self, rows: Sequence[RowInput], x: Tensor) -> Tensor:
        outputs = []
        for (cache, tokens, num_logits, *_), row_input in zip(
            rows, x.split([len(row.tokens) for row in rows]), strict=True
        ):
            assert isinstance(cache, SnapshotCache)
            state, _ = cache.checkout()  # attention state is cropped, so there are no tokens to replay
            positions = range(cache.length, cache.length + len(tokens))
            output, state = self.call(state, positions, inputs_embeds=row_input[None].to(self.module.dtype))
            cache.save(state, tokens)
            outputs.append(output.last_hidden_state[0, len(tokens) - num_logits :])
        return torch.cat(outputs).float()
