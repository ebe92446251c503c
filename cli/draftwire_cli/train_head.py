"""The `draftwire train-head` command."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire_cli import options
from draftwire_cli.bench.prompts import read_prompts


def train_head(
    prompts: Annotated[Path, Option(help="Plain lines, or JSONL with prompt, messages or turns.")],
    output: Annotated[Path, Option(help="A new folder, for the model with its head.")],
    model: options.Model = options.TARGET,
    samples: Annotated[int, Option(min=1, help="Answers to each prompt: one greedy, the rest sampled.")] = 2,
    max_tokens: Annotated[int, Option(min=2, help="The most tokens in an answer.")] = 160,
    epochs: Annotated[int, Option(min=1, help="Passes over the answers.")] = 6,
    learning_rate: Annotated[float, Option(min=1e-8, max=1, help="The peak learning rate.")] = 2e-3,
    seed: Annotated[int, Option(min=0, max=2**63, help="Seeds the split, the samples and the initial weights.")] = 0,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Train a prediction head on the target's own answers. If it is interrupted, the same command resumes."""
    from draftwire.sources.files import ModelFiles
    from draftwire.sources.implementation import native_config

    texts, files = read_prompts(prompts), ModelFiles.open(model)
    files.pretrained_folder()  # the head is written beside safetensors, so a GGUF is refused now and not at the end
    if (config := native_config(files.config)) is None:
        raise DraftwireError(f"{model!r} does not run natively, so no head can be trained for it", Code.UNIMPLEMENTED)
    require("mtp.fc.weight" not in files.tensor_names(), f"{model!r} has a head already; give the model without it")

    from rich.console import Console
    from rich.progress import Progress
    from safetensors import SafetensorError

    from draftwire.runtime.backends.devices import open_ops
    from draftwire_drafter.training.distil import TrainingOptions, distil
    from draftwire_verifier.output.text import TargetTokenizer, TokenizerSpec

    tokenizer = TargetTokenizer(TokenizerSpec.of(files))
    encoded = [
        tokenizer.encode_prompt(each) if isinstance(each, str) else tokenizer.encode_chat(each) for each in texts
    ]
    for number, tokens in enumerate(encoded, start=1):
        fits = 0 < len(tokens) < config.max_context - 1
        require(fits, f"{prompts}: prompt {number} has {len(tokens)} tokens; the context holds {config.max_context}")
    training = TrainingOptions(samples, max_tokens, epochs, learning_rate, seed)
    console = Console(stderr=True, highlight=False)
    with Progress(console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal) as progress:
        try:
            result = distil(
                files, encoded, tokenizer.eos_token_ids, training, open_ops(device, threads), output, progress
            )
        except (OSError, SafetensorError) as error:
            raise DraftwireError(f"cannot write in {output}: {first_line(error)}", Code.FAILED_PRECONDITION) from None
    if as_json:
        print(json.dumps({"output": str(output), **asdict(result)}))
        return
    folder = shlex.quote(str(output.resolve()))
    print(
        f"{result.held_out_acceptance:.1%} of first drafts are accepted on {result.held_out_prompts} held-out prompts"
    )
    print(f"""in the verifier:  draftwire verifier --model {folder} --plan '{{"mode": "embedded"}}'""")
    print(f"as a service:     draftwire drafter --model mtp+{folder}")
