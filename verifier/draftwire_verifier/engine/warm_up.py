"""Times a model at start-up, for the planner's first estimate of what a pass costs. Real rounds correct it."""

import functools
import time
import timeit

import torch

from draftwire.runtime.backends.mixers import AttentionWeights
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.model import Model, RowInput
from draftwire_verifier.speculation.estimates import PassCost

_LARGE_MODEL_WEIGHTS = 1e9  # on a CPU, one timing of so large a model is enough
_PAIRS_IN_A_POSITION = 4  # times the hidden size: a first guess at how much attention costs as much as the weights
_TIMED_CONTEXT, _TIMED_POSITIONS = 2048, 12


def warm_up(model: Model, hidden_size: int) -> PassCost:
    def timed(count: int) -> float:
        started = time.perf_counter()
        model.extend([RowInput(model.new_cache(), [at % model.vocab_size for at in range(count)], count)])
        model.ops.wait()
        return time.perf_counter() - started

    def fastest(count: int, tries: int) -> float:
        return min(timed(count) for _ in range(1 if large and model.ops.device.type == "cpu" else tries))

    large = isinstance(model, Decoder) and model.config.active_weights(1) > _LARGE_MODEL_WEIGHTS
    one_token, block = fastest(1, 3), min(16, model.max_context)
    cost = PassCost(one_token, 0.0)
    if isinstance(model, Decoder):
        weights = model.config.active_weights
        cost.extra_expert_weights = functools.cache(lambda positions: weights(positions) / weights(1) - 1)
        cost.per_expert_unit = one_token
    cost.per_position = max(fastest(block, 2) - cost.seconds(block) / 2, one_token / 10) / block
    cost.per_pair = cost.per_position / (_PAIRS_IN_A_POSITION * max(1, hidden_size))
    if isinstance(model, Decoder) and model.backend.startswith("native") and large:
        _measure_attention(model, cost)
    return cost


def _measure_attention(model: Decoder, cost: PassCost) -> None:
    """Time one layer of full attention over a long row, and take the cache to be read as fast as the weights are."""
    groups = {index: group for index, group in enumerate(model.layout.groups) if not group.window}
    if not groups:
        return
    cache = model.new_cache()
    cache.extend(_TIMED_CONTEXT, 0, None)  # its pages are never written, so they take no memory
    mixers = model.begin([RowInput(cache, [0] * _TIMED_POSITIONS, 0)])
    cost.per_pair = 0.0
    for index, group in groups.items():
        spec = model.attention_specs[index]
        queries = torch.zeros(_TIMED_POSITIONS, spec.heads * spec.head_dim)
        attend = functools.partial(mixers.attend, index, 0, queries, AttentionWeights(), stores_kv=False)
        seconds = min(timeit.repeat(attend, repeat=5, number=1))
        cost.per_pair += seconds * len(group.blocks) / (_TIMED_CONTEXT * _TIMED_POSITIONS)
    matrices = [model.tables.lm_head, *(matrix for block in model.blocks for matrix in block.matrices.values())]
    bytes_per_weight = sum(each.data.nbytes for each in matrices) / sum(each.inputs * each.outputs for each in matrices)
    weight_bytes = model.config.active_weights(1) * bytes_per_weight
    token_bytes = model.footprint.token_bytes - sum(each for each, _ in model.footprint.windows)
    cost.cache_read = cost.weight_read_seconds * token_bytes / weight_bytes / cost.per_pair
