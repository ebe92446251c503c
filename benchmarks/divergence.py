"""How far our logits, and llama.cpp's, are from those of fp32 transformers on the same stored weights."""

import importlib
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from torch import Tensor

from draftwire.compute import usable_cores
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import RowInput
from draftwire.runtime.weights.formats import FORMATS
from draftwire.sources.files import ModelFiles

TEXT = Path(__file__).parents[1] / "protos" / "README.md"


def reference(model: str, tokens: list[int]) -> Tensor:
    path = Path(model)
    source, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (model, {})
    module = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
    torch.set_num_threads(usable_cores())
    with torch.no_grad():
        logits: Tensor = module(torch.tensor([tokens])).logits[0]
    return logits


def of_llama_cpp(file: str, tokens: list[int]) -> Tensor:
    settings = {"n_ctx": len(tokens), "n_threads": usable_cores(), "n_threads_batch": usable_cores()}
    peer = importlib.import_module("llama_cpp").Llama(file, logits_all=True, verbose=False, **settings)
    peer.eval(tokens)
    return torch.tensor(peer.scores[: len(tokens)])


def divergence(expected: Tensor, logits: Tensor) -> float:
    """The mean KL divergence of a position, in nats."""
    p, q = expected.double().log_softmax(dim=1), logits.double().log_softmax(dim=1)
    return (p.exp() * (p - q)).sum(dim=1).mean().item()


def main(
    models: Annotated[list[str], typer.Argument(help="GGUF files, which need llama-cpp-python, or other models.")],
    quantization: Annotated[str | None, typer.Option(help="Round float weights, such as to q8_0.")] = None,
    text: Path = TEXT,
    positions: int = 256,
    kv_dtype: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
) -> None:
    for name in models:
        files = ModelFiles.open(name)
        tokens = files.tokenizer.encode(text.read_text(encoding="utf-8")).ids[:positions]
        weights, results = FORMATS[quantization.upper()] if quantization else None, {}
        for dtype in kv_dtype or ["auto"]:
            model = load_model(files, open_ops(), kv_dtype=dtype, quantization=weights)
            results[dtype] = model.extend([RowInput(model.new_cache(), tokens, len(tokens))])
            del model
        if Path(name).is_file():
            results["llama.cpp"] = of_llama_cpp(name, tokens)
        expected = reference(name, tokens)
        print(f"{Path(name).name:28}", *(f"{each} {divergence(expected, results[each]):.2e}" for each in results))


if __name__ == "__main__":
    typer.run(main)
