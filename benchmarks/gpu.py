"""Passes of a target with random weights on a GPU, with and without graphs, against the memory limit."""

import json
import tempfile
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from draftwire.errors import DraftwireError
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.backends.ops import Pick
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import Extension, Model
from draftwire.sampling import Sampling
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import ModelFiles
from kernel_limits import side_by_side

VOCAB_SIZE = 49152


def write_random_model(folder: Path, layers: int, width: int) -> int:
    """Returns the bytes that a pass reads."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    config = {"model_type": "llama", "num_hidden_layers": layers, "tie_word_embeddings": True, **sizes}
    tensors = {"embed_tokens": 0.02 * torch.randn(VOCAB_SIZE, width), "norm": torch.ones(width)}
    for layer in range(layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"layers.{layer}.{norm}"] = torch.ones(width)
        shape = DecoderConfig.parse(config)
        for inputs, parts in shape.projections(shape.blocks[layer]).values():
            tensors |= {f"layers.{layer}.{name}": 0.02 * torch.randn(n, inputs).bfloat16() for name, n, _ in parts}
    save_file({f"model.{name}.weight": each.bfloat16() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({str(i): i for i in range(VOCAB_SIZE)}, "0")).save(str(folder / "tokenizer.json"))
    return sum(2 * each.numel() for each in tensors.values())


class Round:
    """A pass and its readback, which can be run again and again."""

    def __init__(self, model: Model, rows: int, positions: int, context: int) -> None:
        self._model, self._context = model, context
        self._rows = [Extension(model.new_cache(), range(positions), positions) for _ in range(rows)]
        for row in self._rows:
            model.extend([Extension(row.cache, range(context), 0)])
        self()

    def __call__(self) -> None:
        logits = self._model.extend(self._rows)
        self._model.ops.sample(logits, [Pick(Sampling(), self._context)] * len(logits))
        for row in self._rows:
            row.cache.truncate(self._context)


def main(device: str = "cuda", layers: int = 24, width: int = 2048, context: int = 500) -> None:
    """The default shape is that of SmolLM2-1.7B."""
    try:
        ops = open_ops(device)
    except DraftwireError as error:
        print(f"skipped: {error.message}")
        return
    with tempfile.TemporaryDirectory() as folder:
        weight_bytes = write_random_model(Path(folder), layers, width)
        tuned, eager = (load_model(ModelFiles.open(folder), each) for each in (ops, TorchOps(ops.device, ops.threads)))
    memory = torch.ones(1 << 28, device=ops.device)
    print(f"{ops.name}\nrows positions       ms  plain torch ms  speed-up  share of the memory limit")
    for rows, positions in ((1, 1), (1, 5), (8, 1), (8, 5), (32, 1), (32, 5)):
        rounds = [Round(model, rows, positions, context) for model in (tuned, eager)]
        seconds, plain, reading = side_by_side(*rounds, lambda: memory.sum().item(), repeats=15)
        share = (weight_bytes + rows * context * tuned.footprint.token_bytes) / memory.nbytes * reading / seconds
        print(f"{rows:4} {positions:9} {1e3 * seconds:8.2f} {1e3 * plain:15.2f} {plain / seconds:8.1f}x {share:26.2f}")


if __name__ == "__main__":
    typer.run(main)
