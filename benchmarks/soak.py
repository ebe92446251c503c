"""Many short streams on the default adaptive depth, while the drafter is frozen and killed and neighbours misbehave.

Every answer is compared with the same request decoded plainly on the quiet verifier. Every tenth is cancelled midway.
"""

import itertools
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer

import neighbours_engine
import neighbours_http
from draftwire import Client, DraftwireError
from draftwire_cli.pair import Processes
from harness import Service, start, wait_until

_DISTINCT = 250  # requests, which the streams repeat
_LAYERS, _DRAFTER_LAYERS = 12, 1


def write_pair(folder: Path) -> tuple[str, str]:
    """A random target over bytes, and its first layer as a drafter. The later layers change little, so drafts pay."""
    import tokenizers
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: at for at, token in enumerate(["<end>", *sorted(byte_level.alphabet())])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer: Any = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": _LAYERS}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 1100}
    model: Any = LlamaForCausalLM(LlamaConfig(vocab_size=len(vocabulary), eos_token_id=0, **sizes))
    for layer in model.model.layers[_DRAFTER_LAYERS:]:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    for name, layers in (("target", _LAYERS), ("drafter", _DRAFTER_LAYERS)):
        model.model.layers, model.config.num_hidden_layers = model.model.layers[:layers], layers
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return str(folder / "target"), str(folder / "drafter")


def request(seed: int) -> tuple[list[int], dict[str, Any]]:
    rng = random.Random(seed)
    options = {"max_tokens": rng.randint(4, 10), "temperature": rng.choice([0, 0.8]), "seed": seed, "ignore_eos": True}
    return rng.choices(range(1, 257), k=rng.randint(2, 12)), options


def neighbours() -> dict[str, Callable[[Service], str]]:
    """Those of the two other benchmarks that fit this model's context, at their smaller size."""
    http = {name: case for name, case in neighbours_http.cases(1, patience=2).items() if "never reading" not in name}
    stalled = {"prompt": "x", "n": 48, "logprobs": 20, "max_tokens": 40, "ignore_eos": True, "stream": True}
    return http | neighbours_engine.cases(1) | {"never reading": neighbours_http.unread(stalled, 1, 2)}


def main(streams: int = 10_000, concurrency: int = 4, pause: float = 6) -> None:
    """`--pause` is the seconds between two neighbours, and between two faults of the drafter."""
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        target, small = write_pair(Path(folder))
        drafter = start(processes, "drafter", model=small, threads=1, prefix_budget="8MiB")
        verifier = start(processes, "verifier", model=target, drafter=drafter.address, threads=1, prefix_budget="64MiB")
        client, done, events = Client(verifier.address), threading.Event(), Counter[str]()
        requests = [request(seed) for seed in range(min(_DISTINCT, streams))]
        expected = [client.generate(prompt, max_draft_tokens=0, **options).token_ids for prompt, options in requests]

        def chaos() -> None:
            nonlocal drafter
            for fault in itertools.cycle((signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL)):
                if done.wait(pause):
                    return
                drafter.process.send_signal(fault)
                events[f"drafter {'killed' if fault is signal.SIGKILL else 'frozen'}"] += 1
                if fault is signal.SIGKILL:
                    drafter = start(processes, "drafter", model=small, threads=1, listen=drafter.address)
                else:
                    time.sleep(random.uniform(0.1, 4))  # on either side of the link's keepalive
                    drafter.process.send_signal(signal.SIGCONT)

        def misbehave() -> None:
            for case in itertools.cycle(neighbours().values()):
                if done.wait(pause):
                    return
                case(verifier)
                events["bad neighbours"] += 1

        def stream(index: int) -> tuple[str, float, int, int]:
            (prompt, options), tokens, gap = requests[index % len(requests)], list[int](), 0.0
            reference, last = expected[index % len(requests)], time.perf_counter()
            try:
                pieces = client.stream(prompt, timeout=120, **options)
                for piece in pieces:
                    gap, last = max(gap, time.perf_counter() - last), time.perf_counter()
                    tokens += piece.token_ids
                    if index % 10 == 9:
                        pieces.close()
                        return "cancelled" if tokens == reference[: len(tokens)] else "changed", gap, 0, 0
            except DraftwireError:
                return "failed", gap, 0, 0
            return (
                "same" if tokens == reference else "changed",
                gap,
                piece.speculation.drafted,
                piece.speculation.accepted,
            )

        started = time.perf_counter()
        with ThreadPoolExecutor(2) as background, ThreadPoolExecutor(concurrency) as pool:
            troubles = [background.submit(each) for each in (chaos, misbehave)]
            try:
                outcomes, gaps, drafted, accepted = zip(*pool.map(stream, range(streams)), strict=True)
            finally:
                done.set()
            for trouble in troubles:
                trouble.result()
        counts, ordered = Counter(outcomes), sorted(gaps)
        print(f"{streams:,} streams in {time.perf_counter() - started:.0f} s, with {dict(events)}")
        print(f"failed {counts['failed']}, changed {counts['changed']}, cancelled on purpose {counts['cancelled']}")
        print(f"draft tokens verified {sum(drafted):,}, accepted {sum(accepted):,}")
        median, rare = ordered[streams // 2], ordered[streams * 99 // 100]
        print(f"each stream's longest gap, in s: median {median:.3f}, p99 {rare:.3f}, most {ordered[-1]:.3f}")
        wait_until(lambda: not any(each.metric("draftwire_rows_active") for each in (verifier, drafter)), 30)
        print(f"no rows left; the verifier holds {verifier.metric('process_resident_memory_bytes') / 1e6:.0f} MB")
        raise typer.Exit(bool(counts["failed"] or counts["changed"] or not sum(accepted)))


if __name__ == "__main__":
    typer.run(main)
