"""Compiles what the ops launch at an 8B model's shapes, for a GPU that need not be there. Prints it as JSON.

    python -m support.ahead_of_time 90

The tensors are on torch's meta device, so they have shapes and alignments but no memory.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from draftwire.runtime.backends.cuda.matrices import DeviceMatrix, DeviceSegment
from draftwire.runtime.backends.cuda.ops import TritonOps
from draftwire.runtime.backends.mixers import AttentionBatch, AttentionWeights, DeltaNetBatch, DeltaNetWeights
from draftwire.runtime.backends.ops import Experts, SampleRequest
from draftwire.runtime.cache.paged import PageTable
from draftwire.runtime.cache.recurrent import RecurrentRow
from draftwire.runtime.weights.layouts import LAYOUTS, WIDE
from draftwire.sampling import Sampling
from draftwire.sources.blocks import Activation, AttentionSpec, DeltaNetSpec, ExpertsSpec

HIDDEN, INNER, VOCAB = 4096, 14336, 128256
ATTENTIONS = [
    (AttentionSpec(32, 8, 128, 0.1, 1e-5, (0.0,) * 64), torch.float16),
    (AttentionSpec(16, 8, 256, 0.1, 1e-5, (0.0,) * 128, window=4096, soft_cap=50.0), torch.float32),
    (AttentionSpec(16, 2, 512, 1.0, 1e-5, (0.0,) * 64, value_norm=True), torch.bfloat16),
    (AttentionSpec(16, 4, 128, 0.1, 1e-5, (0.0,) * 64, query_growth=0.1), torch.int8),
]


class Absent:
    """A driver that only names its target."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def matrix(outputs, inputs, kind=torch.bfloat16, experts=1):
    if isinstance(kind, torch.dtype):
        data, kind = empty(experts, outputs, inputs, dtype=kind), None
    else:
        data = empty(experts, outputs // 16, inputs // kind.span, kind.chunk_bytes, dtype=torch.uint8)
    return DeviceMatrix(data, outputs, inputs, None, [DeviceSegment(data, kind, 0, outputs)])


def one_pass(ops, counts, length):
    tokens = sum(counts)
    x = ops.norm(ops.embed(matrix(VOCAB, HIDDEN), [0] * tokens), empty(HIDDEN), 1e-5)
    x = ops.linear(ops.gated(ops.linear(x, matrix(2 * INNER, HIDDEN)), Activation.SILU), matrix(HIDDEN, INNER), x)
    for kind in (torch.float16, LAYOUTS["Q4_K"]):
        ops.linear(x, matrix(HIDDEN, HIDDEN, kind))
    stacks = [matrix(1536, HIDDEN, experts=128)], [matrix(HIDDEN, 768, experts=128)]
    ops.experts(x, empty(tokens, 128), Experts(ExpertsSpec(128, 8, 768, Activation.SILU), *stacks, None), x)
    ops.gated(x, Activation.CLAMPED_SWIGLU)
    for spec, dtype in ATTENTIONS:
        layout = ops.page_layout(spec, 32, dtype)
        rows = [PageTable(layout, 0).extend(length, count, 0) for count in counts]
        mixers = ops.begin(
            [AttentionBatch(spec, layout, rows, torch.empty(tokens, spec.rotary_rows, len(spec.frequencies)))], None
        )
        sinks = empty(spec.heads) if spec.query_growth else None
        qkv = empty(tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        mixers.attend(0, tokens % 32, qkv, AttentionWeights(empty(spec.head_dim), empty(spec.head_dim), sinks))
    net = DeltaNetSpec(16, 32, 128, 128, 4)
    state, past = empty(24, 32, 128, 128), empty(3, 24, net.width)
    mixers = ops.begin(
        [], DeltaNetBatch(net, [RecurrentRow(state, past, count, count, state, past) for count in counts])
    )
    mixers.delta_net(
        tokens % 24, empty(tokens, net.width), DeltaNetWeights(empty(4, net.channels), empty(32), empty(32))
    )
    logits = ops.soft_cap(ops.linear(x, matrix(VOCAB, HIDDEN)), 30.0)
    ops.start_sampling(logits, [SampleRequest(Sampling(), length)] * tokens)
    ops.logsumexp(logits)


def main():
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        assert kernel.asm["cubin"]
        kernels[kernel.hash] = {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "k_widths": sorted(set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))),
            "narrow_loads": len(re.findall(r"ld\.global\.b16", kernel.asm["ptx"])),
        }

    JITFunction.run = compile_only
    triton.runtime.driver.set_active(Absent())
    ops = TritonOps(torch.device("meta"))
    ops.fetch = lambda tensor: None
    for tokens in (1, 12, 40, 100):
        one_pass(ops, [tokens], 150)
    warm = len(kernels)
    for counts, length in (([1] * 16, 0), ([5, 2], 31), ([1] * 33, 17000), ([2047, 1], 64), ([3] * 9, 1), ([32], 16)):
        one_pass(ops, counts, length)
    late = list(kernels.values())[warm:]
    for kind in {torch.float32, WIDE, *LAYOUTS.values()}:
        for tokens in (1, 100):
            ops.linear(empty(tokens, HIDDEN), matrix(HIDDEN, HIDDEN, kind))
    print(json.dumps({"kernels": list(kernels.values()), "late": late}))


if __name__ == "__main__":
    main()
