"""Today's families at their real sizes, with random weights: our passes beside llama.cpp's on one file."""

import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize

from draftwire.compute import usable_cores
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import Model, RowInput
from draftwire.sources.files import ModelFiles
from draftwire.sources.gguf.header import read_header
from draftwire.sources.gguf.tokenizer import GgufTokenizer

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-2b": {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "gemma3-1b": {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152, "intermediate_size": 6912}
    | {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512},
    # No published Qwen3-MoE is this small: 2.7B weights, of which a token uses 0.6B.
    "qwen3-moe": {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 1024, "moe_intermediate_size": 512}
    | {"num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": True},
    "gpt-oss": {"model_type": "gpt_oss", "num_hidden_layers": 12, "num_local_experts": 32},  # half of the 20B
}
PERIOD = 256 * 1021  # weights; whole blocks, and a prime number of them, so that rows and experts differ
PREFILL, STEPS, ROW = 512, 16, 8000
RANDOM = np.random.default_rng(0)


def write_zeros(shape: dict[str, Any], source: Path, folder: Path) -> None:
    """A checkpoint of zeros, as a sparse file, with Qwen2's tokenizer filled up to the vocabulary's size."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**shape, tie_word_embeddings=shape["model_type"] != "gpt_oss")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    header, end = {}, 0
    for name, weight in model.named_parameters():
        stored = {name: ("F16", 2, list(weight.shape))}
        if shape["model_type"] == "gpt_oss" and name.endswith("_proj"):  # in MXFP4, as it is published
            blocks = [weight.shape[0], weight.shape[2], weight.shape[1] // 32]
            stored = {f"{name}_blocks": ("U8", 1, [*blocks, 16]), f"{name}_scales": ("U8", 1, blocks)}
        for key, (dtype, itemsize, sizes) in stored.items():
            header[key] = {"dtype": dtype, "shape": sizes, "data_offsets": [end, end + itemsize * math.prod(sizes)]}
            end += itemsize * math.prod(sizes)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded := json.dumps(header).encode()).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    tokenizer = json.loads(GgufTokenizer(read_header(source / "models/ggml-vocab-qwen2.gguf")).as_json())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"filler{index}": index for index in range(len(vocabulary), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def randomise(path: Path) -> None:
    """Fills the small tensors, and the first period of the large ones."""
    for name, extent in read_header(path).tensors.items():
        small = extent.format is GGMLQuantizationType.F32
        count = math.prod(extent.shape) if small else min(PERIOD, math.prod(extent.shape))
        values = RANDOM.standard_normal(count, np.float32) / np.float32(math.sqrt(extent.shape[-1]))
        data = quantize(np.ones_like(values) if "norm" in name else values, extent.format).view(np.uint8)
        if not name.endswith("ssm_a"):
            np.memmap(path, np.uint8, "r+", extent.offset, len(data))[:] = data


def tile(path: Path) -> None:
    """Blocks are quantised one by one, so this gives what quantising the tiled weights would, in far less time."""
    for extent in read_header(path).tensors.values():
        block, block_bytes = GGML_QUANT_SIZES[extent.format]
        if extent.format is not GGMLQuantizationType.F32:
            data = np.memmap(path, np.uint8, "r+", extent.offset, extent.nbytes)
            data[:] = np.resize(data[: PERIOD // block * block_bytes], len(data))


def make(shape: dict[str, Any], tools: Path, source: Path, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        wide, narrow = Path(scratch, "f16.gguf"), Path(scratch, "quantised.gguf")
        write_zeros(shape, source, Path(scratch))
        is_mxfp4 = shape["model_type"] == "gpt_oss"  # whose published file has Q8_0 beside the experts
        flags = ["--outtype", "q8_0", "--outfile", narrow] if is_mxfp4 else ["--outtype", "f16", "--outfile", wide]
        flags += ["--no-mtp"] * ("qwen3_5" in shape["model_type"])
        run(sys.executable, source / "convert_hf_to_gguf.py", scratch, *flags)
        randomise(narrow if is_mxfp4 else wide)
        if not is_mxfp4:
            run(tools / "llama-quantize", wide, narrow, "Q4_K_M", usable_cores())
        tile(narrow)
        os.replace(narrow, path)


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def theirs(tools: Path, path: Path, prefill: int, steps: int) -> dict[str, float]:
    """It has no verify pass. A step of four rows asks for each one's logits, and a prompt of four for the last's."""
    sizes = ["-npp", f"{prefill},4", "-ntg", steps, "-npl", "1,4", "-pps", "-kvu", "-c", 2048, "-t", usable_cores()]
    lines = run(tools / "llama-batched-bench", "-m", path, *sizes, "--output-format", "jsonl").splitlines()
    one, four, *short = (json.loads(line) for line in lines if line.startswith("{"))
    prompts = {"prefill": min(one["t_pp"], four["t_pp"]), "prompt of four": min(each["t_pp"] for each in short)}
    return {"one": one["t_tg"] / steps, "four": four["t_tg"] / steps} | prompts


def ours(model: Model, prefill: int, steps: int) -> dict[str, float]:
    cache = model.new_cache()

    def timed(passes: int, positions: int, logits: int, rejected: int = 0) -> float:
        started = time.perf_counter()
        for tokens in RANDOM.integers(model.vocab_size, size=(passes, positions)).tolist():
            kept = cache.length + positions - rejected
            model.extend([RowInput(cache, tokens, logits)])
            cache.truncate(kept)
            assert cache.length == kept
        return (time.perf_counter() - started) / passes

    first = timed(1, prefill, 1)
    cache = model.new_cache()
    return {
        "prefill": min(first, timed(1, prefill, 1)),
        "one": timed(steps, 1, 1),
        "four": timed(steps, 4, 4),
        "rollback": timed(steps, 4, 4, rejected=2),
    }


def main(
    tools: Annotated[Path, typer.Argument(help="The folder with llama-quantize and llama-batched-bench.")],
    source: Annotated[Path, typer.Argument(help="llama.cpp's source. Its converter needs sentencepiece.")],
    folder: Annotated[Path, typer.Argument(help="Where the files are made once, and kept: 11 GB.")],
    only: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(SHAPES)}. May be repeated.")] = None,
    rounds: Annotated[int, typer.Option(help="0 only makes the files.")] = 2,
    prefill: int = PREFILL,
    steps: int = STEPS,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in only or SHAPES:
        if not (path := folder / f"{name}.gguf").exists():
            make(SHAPES[name], tools, source, path)
        if not rounds:
            continue
        model = load_model(ModelFiles.open(path), open_ops("cpu", None))
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        pairs = [(ours(model, prefill, steps), theirs(tools, path, prefill, steps)) for _ in range(rounds)]
        us, them = (
            {key: statistics.median(each[key] for each in side) for key in side[0]} for side in zip(*pairs, strict=True)
        )
        print(f"{name}: {path.stat().st_size / 1e9:.2f} GB, exact: {model.exact}")
        print(f"  the peak memory of this process, once loaded: {peak_bytes / path.stat().st_size:.2f} of the file")
        for label, (our, their) in {
            "1 position": (us["one"], them["one"]),
            "4 positions, against 4 rows": (us["four"], them["four"]),
            "4 positions, against a prompt of 4": (us["four"], them["prompt of four"]),
            f"prefill of {prefill}": (us["prefill"], them["prefill"]),
        }.items():
            print(f"  {label:36}{our * 1e3:8.1f} ms, llama.cpp {their * 1e3:8.1f} ms: {their / our:.2f}x")
        label = "4 positions and a rollback"
        print(f"  {label:36}{us['rollback'] * 1e3:8.1f} ms: {us['rollback'] / us['one']:.2f} plain steps")
        whole, fixed = model.footprint.nbytes(ROW) / 1e6, model.footprint.row_bytes / 1e6
        print(f"  a row of {ROW} tokens is budgeted {whole:.1f} MB, {fixed:.1f} of them whatever its length")


if __name__ == "__main__":
    typer.run(main)
