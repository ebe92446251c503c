"""Runs any other causal language model through transformers, one row at a time. It is slow and not exact."""

import contextlib
import inspect
import json
import logging
import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.snapshots import MAX_SNAPSHOTS, SnapshotCache, state_bytes
from draftwire.runtime.cache.state import CacheFootprint, CacheSource
from draftwire.runtime.models.model import Model, RowInput
from draftwire.sources.files import ModelFiles
from draftwire.sources.implementation import fallback_max_context
from draftwire.sources.locating import INDEX_FILE, weight_map
from draftwire.sources.tensor_names import refuse_unused

log = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # the argument's name varies by version and family
_MAX_REPLAYED_TOKENS = 8  # a longer replay gets a pass and a snapshot of its own
_CHECKED_TOKENS = 24


class ModuleRunner(CacheSource):
    """Calls a transformers module on one row."""

    def __init__(self, module: Any, ops: Ops) -> None:
        self.module, self.ops = module.to(ops.device).eval(), ops
        self.config = module.config.get_text_config()
        self._parameters = inspect.signature(module.forward).parameters
        self.max_context = fallback_max_context(
            self.config.to_dict() | {"max_position_embeddings": getattr(self.config, "max_position_embeddings", None)}
        )

    def new_cache(self) -> SnapshotCache:
        return SnapshotCache()

    @contextlib.contextmanager
    def _threads(self) -> Iterator[None]:
        """Give torch the backend's threads for one call. Otherwise it has one, so that the C kernels have the cores."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.ops.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def call(self, state: Any, positions: range, num_logits: int = 1, **inputs: Any) -> tuple[Any, Any]:
        """Run the module on one row, and return its output and its new cache."""
        optional = {"position_ids": self.ops.upload(torch.tensor([positions])), "logits_to_keep": num_logits}
        inputs |= {name: value for name, value in optional.items() if name in self._parameters}
        inputs[next((name for name in _CACHE_NAMES if name in self._parameters), "past_key_values")] = state
        with torch.no_grad(), self._threads():
            output = self.module(**inputs, use_cache=True)
        return output, next((output[name] for name in _CACHE_NAMES if name in output), None)

    def measure_footprint(self, **inputs: Tensor) -> CacheFootprint:
        """Measure a cache's fixed and per-token bytes from its size after half of these inputs and after all."""
        ((name, whole),) = inputs.items()
        half = whole.shape[1] // 2
        sizes = []
        cache = self.new_cache()
        for count in (half, 2 * half):
            _, state = self.call(None, range(count), 1, **{name: whole[:, :count]})
            sizes.append(state_bytes(state))
        cache.save(state)
        copies = 1 if cache.croppable else MAX_SNAPSHOTS
        per_token = max(1, (sizes[1] - sizes[0]) // half)
        per_row = max(0, sizes[0] - half * per_token)
        return CacheFootprint(copies * per_token, copies * per_row, self.module.dtype, croppable=cache.croppable)


class TransformersModel(ModuleRunner, Model):
    exact = False

    def __init__(self, module: Any, ops: Ops, name: str, vocab_size: int) -> None:
        super().__init__(module, ops)
        self.vocab_size = vocab_size
        self.backend = f"transformers-{ops.device.type}"
        self.columns: Tensor | slice = slice(vocab_size)
        self._one_token_at_a_time = False
        self._check_rollback(name)

    def extend(self, rows: Sequence[RowInput]) -> Tensor:
        self.ops.activate()
        logits = torch.cat([self._extend(row) for row in rows])[:, self.columns].float().contiguous()
        self.ops.wait()
        return logits

    def _extend(self, row: RowInput) -> Tensor:
        cache = row.cache
        assert isinstance(cache, SnapshotCache)
        state, to_replay = cache.checkout()
        if len(to_replay) > _MAX_REPLAYED_TOKENS:
            cache.save(self._run_tokens(state, cache.length - len(to_replay), to_replay, 1, ())[0])
            state, to_replay = cache.checkout()
        tokens, taps = [*to_replay, *row.tokens], cache.states.layers
        state, logits, states = self._run_tokens(
            state, cache.length - len(to_replay), tokens, max(row.num_logits, 1), taps
        )
        cache.save(state, row.tokens)
        if taps:
            cache.states.append(torch.cat(states)[len(to_replay) :])
        return logits[len(logits) - row.num_logits :]

    def _run_tokens(
        self, state: Any, position: int, tokens: Sequence[int], num_logits: int, taps: Sequence[int]
    ) -> tuple[Any, Tensor, list[Tensor]]:
        logits, states = [], []
        for block in [[token] for token in tokens] if self._one_token_at_a_time and state is not None else [tokens]:
            ids, positions = self.ops.upload(torch.tensor([block])), range(position, position + len(block))
            output, state = self.call(state, positions, num_logits, input_ids=ids, output_hidden_states=bool(taps))
            require(state is not None, "it returns no cache")
            logits.append(output.logits[0])
            states += [torch.stack([output.hidden_states[layer][0] for layer in taps], 1)] if taps else []
            position += len(block)
        return state, torch.cat(logits), states

    def _check_rollback(self, name: str) -> None:
        """Compare extending and rolling back with one whole pass. Some models agree only when fed token by token."""
        self.ops.activate()
        tokens = random.Random(0).choices(range(self.vocab_size), k=min(_CHECKED_TOKENS, self.max_context - 3))
        ids = self.ops.upload(torch.tensor([tokens]))
        reference, _ = self.call(None, range(len(tokens)), len(tokens), input_ids=ids, output_hidden_states=True)
        shapes = [tuple(states.shape) for states in reference.get("hidden_states") or ()]
        self.supports_taps = shapes == [(1, len(tokens), self.config.hidden_size)] * (self.config.num_hidden_layers + 1)
        expected = reference.logits[0, :, : self.vocab_size].float()
        if problem := self._rollback_problem(tokens, expected):
            self.speculation_problem = f"{name!r} cannot speculate: extended by several tokens at once, {problem}"
            self._one_token_at_a_time = True
            problem = self._rollback_problem(tokens, expected)
            require(not problem, f"{name!r} cannot be served: extended token by token, {problem}", Code.UNIMPLEMENTED)
            log.warning("%s; it reads one token at a time", self.speculation_problem)
        self.footprint = self.measure_footprint(input_ids=ids)

    def _rollback_problem(self, tokens: list[int], expected: Tensor) -> str | None:
        cache, blocks = self.new_cache(), []
        try:
            for kept, rejected in ((7, 0), (1, 0), (3, 3), (1, 2), (5, 1), (1, 0), (len(tokens), 0)):
                if block := tokens[cache.length : cache.length + kept]:
                    end, rejected_tokens = cache.length + len(block), [(tokens[0] + 1) % self.vocab_size] * rejected
                    blocks.append(
                        self.extend([RowInput(cache, block + rejected_tokens, len(block) + rejected)])[: len(block)]
                    )
                    cache.truncate(end)
        except Exception as error:  # a model's code may raise anything
            return f"it raises {first_line(error)}"
        error_ratio = ((torch.cat(blocks) - expected).abs().max() / expected.std(dim=1).mean()).item()
        tolerance = 0.005 if self.module.dtype is torch.float32 else 0.5  # of the logits' spread
        return None if error_ratio <= tolerance else f"its logits are off by {error_ratio:.2g} of their spread"


def dtype_for(ops: Ops) -> Any:
    """Choose the compute dtype. On a CPU, torch's 16-bit products round their sums and are slow, so it is fp32."""
    return torch.float32 if ops.device.type == "cpu" else "auto"


def _without_head_layers(names: Iterable[str], config: Any) -> list[str]:
    """Leave out the tensors of a prediction head, which DeepSeek and GLM store as layers after the model's own."""
    count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    prefixes = tuple(f"model.layers.{config.num_hidden_layers + index}." for index in range(count))
    return [name for name in names if not name.startswith(prefixes)]


def build_module(name: str, kind: Any, source: Any, **options: Any) -> Any:
    """Load a transformers module, and refuse a missing weight, which transformers would fill with random numbers."""
    transformers.logging.disable_progress_bar()
    try:
        module, report = kind.from_pretrained(source, output_loading_info=True, **options)
    except Exception as error:  # transformers raises whatever its parsers do
        raise DraftwireError(f"transformers cannot load {name!r}: {first_line(error)}", Code.DATA_LOSS) from None
    missing = min(report["missing_keys"], default=None)
    require(not missing, f"the checkpoint of {name!r} has no tensor {missing}", Code.DATA_LOSS)
    refuse_unused(name, _without_head_layers(report["unexpected_keys"], module.config.get_text_config()))
    return module


def load_transformers_model(files: ModelFiles, ops: Ops, draft_vocab: Sequence[int] | None) -> Model:
    weights = files.weight_files()
    options = {"dtype": dtype_for(ops), "use_safetensors": True, "trust_remote_code": False}
    with tempfile.TemporaryDirectory() as folder:  # transformers reads JSON only as UTF-8 with no byte order mark
        Path(folder, "config.json").write_text(json.dumps(files.config))
        if shards := weight_map(files.name):
            Path(folder, INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
        for path in weights:
            Path(folder, path.name).symlink_to(path.absolute())
        module = build_module(files.name, transformers.AutoModelForCausalLM, folder, **options)
    try:
        model = TransformersModel(module, ops, files.name, files.vocab_size)
    except DraftwireError:
        raise
    except Exception as error:
        raise DraftwireError(f"{files.name!r} cannot be run: {first_line(error)}", Code.UNIMPLEMENTED) from None
    if draft_vocab:
        model.columns = ops.upload(torch.tensor(draft_vocab))
    return model
