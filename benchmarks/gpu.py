"""An 8B shape with random weights on a GPU: its bits, and its speed beside torch's own linear and attention.

The memory limit is what a large copy reaches on the same card, counting the bytes read and written.
"""

import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import typer
from torch import Tensor
from torch.nn import attention, functional

from draftwire.errors import DraftwireError
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.backends.mixers import AttentionBatch, AttentionWeights
from draftwire.runtime.backends.ops import Matrix, Ops, SampleRequest
from draftwire.runtime.cache.paged import PageTable
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.model import RowInput
from draftwire.runtime.models.self_check import check_batch_invariance
from draftwire.runtime.models.weight_loader import WeightLoader
from draftwire.runtime.weights.containers import StoredTensor
from draftwire.runtime.weights.formats import FORMATS, StoredMatrix
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sampling import Sampling
from draftwire.sources.blocks import AttentionSpec
from draftwire.sources.config import DecoderConfig

VOCAB, HIDDEN = 128256, 4096
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": 14336,
    "max_position_embeddings": 1 << 17,
}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}


class RandomWeights(WeightFiles):
    def _load_checked(self, name: str, *shape: int | None) -> StoredTensor:
        sizes = tuple(size or 0 for size in shape)
        values = 0.02 * torch.randn(sizes, dtype=torch.bfloat16, device="cuda")
        return StoredTensor(values + 1 if len(sizes) == 1 else values)


def random_model(ops: Ops, layers: int) -> Decoder:
    config, weights = DecoderConfig.parse(LLAMA_8B | {"num_hidden_layers": layers}), RandomWeights([])
    loader = WeightLoader(weights, ops)
    tables = loader.tables(
        weights.matrix("embeddings", VOCAB, HIDDEN), weights.matrix("head", VOCAB, HIDDEN), config.scales
    )
    return Decoder(loader.layers(config, [""] * layers, "float16"), tables, loader.vector("norm", HIDDEN), VOCAB)


def medians(*actions: Callable[[], object], repeats: int = 30) -> list[float]:
    """Seconds by the host's clock, from an idle device until it is idle again. The actions take turns."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(3 + repeats):
        for action, each in zip(actions, times, strict=True):
            torch.cuda.synchronize()
            started = time.perf_counter()
            action()
            torch.cuda.synchronize()
            each.append(time.perf_counter() - started)
    return [statistics.median(each[3:]) for each in times]


def log_request(work: Callable[[], object]) -> Callable[[], None]:
    """As a graph, so that neither side pays for its launches."""
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def memory_limit() -> float:
    source, copy = torch.randn(2, 1 << 29, device="cuda")
    return 8 * int(source.nbytes) / medians(lambda: [copy.copy_(source) for _ in range(4)])[0]


def bits(model: Decoder) -> bool:
    tokens = random.Random(0).choices(range(VOCAB), k=2048)
    whole, differing = model.extend([RowInput(model.new_cache(), tokens, len(tokens))]), []
    sizes = (1, 2, 3, 8, 13, 16, 33, 64, 100, 128, 256, 500, 1024, 2047)
    for size in sizes:
        cache = model.new_cache()
        parts = [tokens[start : start + size] for start in range(0, len(tokens), size)]
        if not torch.equal(torch.cat([model.extend([RowInput(cache, part, len(part))]) for part in parts]), whole):
            differing.append(size)
    print(f"2,048 positions in passes of {sizes}: {f'other bits in {differing}' if differing else 'the same bits'}")
    return not differing and bool(whole.isfinite().all())


def step(model: Decoder, rows: int, positions: int, context: int, sampling: Sampling) -> Callable[[], None]:
    """A pass from token ids on the host to its picks on the host."""
    tokens = random.Random(0).choices(range(VOCAB), k=context + positions)
    extensions = [RowInput(model.new_cache(), tokens[context:], positions) for _ in range(rows)]
    for row in extensions:
        for start in range(0, context, 512):
            model.extend([RowInput(row.cache, tokens[start : min(context, start + 512)], 0)])

    def run() -> None:
        model.ops.sample(model.extend(extensions), [SampleRequest(sampling, context)] * (rows * positions))
        for row in extensions:
            row.cache.truncate(context)

    return run


def steps(model: Decoder, limit: float) -> None:
    matrices = [model.tables.lm_head, *(matrix for block in model.blocks for matrix in block.matrices.values())]
    weight_bytes, greedy, sampled = sum(each.data.nbytes for each in matrices), Sampling(), Sampling(0.8, 50, 0.9)
    cases = [(1, n, 500, greedy) for n in (1, 4, 8, 16)] + [(1, n, 500, sampled) for n in (1, 8)]
    cases += [(1, 1, 16000, greedy), (1, 8, 16000, greedy), (8, 1, 500, greedy), (8, 5, 500, greedy)]
    cases += [(32, 1, 500, greedy), (32, 5, 500, greedy), (1, 512, 0, greedy)]
    times = medians(*(step(model, *case) for case in cases))
    print("\nrows positions context   picks      ms  plain steps  of the memory limit")
    for (rows, positions, context, sampling), seconds in zip(cases, times, strict=True):
        share = (weight_bytes + rows * context * model.footprint.token_bytes) / limit / seconds
        label = f"{rows:4} {positions:9} {context:7} {'sampled' if sampling.temperature else 'greedy':>7}"
        print(f"{label} {1e3 * seconds:7.2f} {seconds / times[0]:12.2f} {share:20.2f}")


def products(model: Decoder) -> None:
    """Each round reads the matrices of several layers, which is far more than the card's cache holds."""
    ops, stored = model.ops, [matrix for block in model.blocks[:4] for matrix in block.matrices.values()]
    layers, kinds = len(stored) // 4, {"bf16": stored}
    for name in ("Q8_0", "Q4_0"):
        kinds[name] = [ops.pack([StoredMatrix.of(each.data[0].cpu())], quantization=FORMATS[name]) for each in stored]
    print("\none layer's products, in µs\npositions  torch" + "".join(f"{name:>8}" for name in kinds))

    def row(tokens: int) -> list[float]:
        x = {each.inputs: torch.randn(tokens, each.inputs, device=ops.device) for each in stored}
        narrow = {inputs: each.bfloat16() for inputs, each in x.items()}

        def ours(matrices: Sequence[Matrix]) -> Callable[[], None]:
            return log_request(lambda: [ops.linear(x[each.inputs], each) for each in matrices])

        theirs = log_request(lambda: [functional.linear(narrow[each.inputs], each.data[0]) for each in stored])
        return medians(theirs, *map(ours, kinds.values()))

    for tokens in (1, 8, 16, 64, 512, 2048):
        print(f"{tokens:8}" + "".join(f"{1e6 * seconds / layers:8.0f}" for seconds in row(tokens)))


def attentions(ops: Ops, spec: AttentionSpec, layers: int = 16) -> None:
    """Ours also rotates and stores the new keys. Torch's has its keys in one piece, and is unmasked after a prompt."""
    print("\none layer's attention, in µs\nrows positions context  torch    ours")

    def row(rows: int, positions: int, context: int) -> list[float]:
        def randn(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.float16, device=ops.device)

        layout, tokens = ops.page_layout(spec, layers, torch.float16), rows * positions
        shares = [PageTable(layout, 0).extend(context, positions, 0) for _ in range(rows)]
        for page in (page for share in shares for page in share.pages):
            page.normal_()
        mixers = ops.begin([AttentionBatch(spec, layout, shares, torch.rand(tokens, 2, len(spec.frequencies)))], None)
        qkv = randn(tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim).float()
        queries = randn(rows, spec.heads, positions, spec.head_dim)
        past = randn(layers, 2, rows, spec.kv_heads, context + positions, spec.head_dim)
        attend = functional.scaled_dot_product_attention
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            theirs = log_request(
                lambda: [attend(queries, k, v, is_causal=not context, enable_gqa=True) for k, v in past]
            )
        return medians(
            theirs, log_request(lambda: [mixers.attend(0, n, qkv, AttentionWeights()) for n in range(layers)])
        )

    for case in ((1, 1, 500), (1, 8, 500), (1, 1, 16000), (1, 8, 16000), (32, 1, 2000), (1, 512, 0), (1, 512, 16000)):
        print("{:4} {:9} {:7}".format(*case) + "".join(f"{1e6 * seconds / layers:8.0f}" for seconds in row(*case)))


def main(layers: int = 32, check_bits: bool = True) -> None:
    try:
        ops = open_ops("cuda")
    except DraftwireError as error:
        raise SystemExit(error.message) from None
    limit = memory_limit()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, memory limit {limit / 1e12:.2f} TB/s")
    model = random_model(ops, layers)
    exact = check_batch_invariance(model)
    print(f"the self-check {'passes' if exact else 'fails'}")
    exact &= not check_bits or bits(model)
    steps(model, limit)
    products(model)
    spec = model.config.blocks[0].mixer
    assert isinstance(spec, AttentionSpec)
    attentions(ops, spec)
    raise SystemExit(0 if exact else "the bits depend on the pass")


if __name__ == "__main__":
    typer.run(main)
