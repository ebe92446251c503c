"""Writes eagle3_logits.json: what the `speculators` package computes for the random heads of test_heads.py.

That package needs an older transformers than the tests use, so run this in an environment of its own:

    pip install speculators==0.9.0 -e . && python tests/record_eagle3.py
"""

import json
import os
from importlib.metadata import version
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import LlamaConfig

from support.families import EAGLE_IDS, EAGLE_LAYER, EAGLE_TAPS, EAGLE_VARIANTS, eagle_tensors

log_request = {"speculators": version("speculators")}
for variant, settings in EAGLE_VARIANTS.items():
    layer = LlamaConfig(**EAGLE_LAYER, attn_implementation="eager")
    head = Eagle3DraftModel(
        Eagle3SpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=len(EAGLE_IDS),
            eagle_aux_hidden_state_layer_ids=EAGLE_TAPS,
            **settings,
        )
    ).eval()
    tensors, states, tokens = eagle_tensors(variant)
    assert not head.load_state_dict(tensors, strict=False).unexpected_keys
    steps = []
    head.lm_head.register_forward_hook(lambda module, inputs, logits, steps=steps: steps.append(logits[0, -1]))
    with torch.no_grad():
        head(states.flatten(1)[None], torch.tensor([tokens[1:]]), torch.zeros(1, len(states)).long(), ttt_steps=3)
    log_request[variant] = [[round(value, 5) for value in logits.tolist()] for logits in steps]
Path(__file__).with_name("eagle3_logits.json").write_text(json.dumps(log_request) + "\n")
