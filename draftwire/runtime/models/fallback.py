"""Any other causal language model of transformers, row by row. It is broad and right rather than fast."""

import contextlib
import inspect
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.snapshots import COPIES, SnapshotCache, state_bytes
from draftwire.runtime.cache.state import CacheSource, Footprint
from draftwire.runtime.models.model import Extension, Model
from draftwire.sources.families import context_of
from draftwire.sources.files import ModelFiles

log = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # it differs between versions and between families
_MOST_REPLAYED = 8  # tokens that are read again within a pass; more get a pass and a snapshot of their own
_CHECKED_TOKENS = 24


class Runner(CacheSource):
    """Calls a transformers module on one row."""

    def __init__(self, module: Any, ops: Ops) -> None:
        self.module, self.ops = module.to(ops.device).eval(), ops
        self.config = module.config.get_text_config()
        self._parameters = inspect.signature(module.forward).parameters
        self.max_context = context_of(
            self.config.to_dict() | {"max_position_embeddings": getattr(self.config, "max_position_embeddings", None)}
        )

    def new_cache(self) -> SnapshotCache:
        return SnapshotCache()

    @contextlib.contextmanager
    def _threads(self) -> Iterator[None]:
        """torch's pool is kept at one thread while the kernels have the cores."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.ops.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def call(self, state: Any, positions: range, keep: int = 1, **inputs: Any) -> tuple[Any, Any]:
        """The module's output, and the state after it."""
        optional = {"position_ids": self.ops.upload(torch.tensor([positions])), "logits_to_keep": keep}
        inputs |= {name: value for name, value in optional.items() if name in self._parameters}
        inputs[next((name for name in _CACHE_NAMES if name in self._parameters), "past_key_values")] = state
        with torch.no_grad(), self._threads():
            output = self.module(**inputs, use_cache=True)
        return output, next((output[name] for name in _CACHE_NAMES if name in output), None)

    def measure(self, **inputs: Tensor) -> Footprint:
        """From the state after half of these inputs and after all."""
        ((name, whole),) = inputs.items()
        half, sizes, cache = whole.shape[1] // 2, [], self.new_cache()
        for count in (half, 2 * half):
            _, state = self.call(None, range(count), 1, **{name: whole[:, :count]})
            sizes.append(state_bytes(state))
        cache.save(state)
        copies, each = 1 if cache.croppable else COPIES, max(1, (sizes[1] - sizes[0]) // half)
        return Footprint(copies * each, copies * max(0, sizes[0] - half * each), self.module.dtype)


class TransformersModel(Runner, Model):
    exact = False

    def __init__(self, module: Any, ops: Ops, name: str, vocab_size: int) -> None:
        super().__init__(module, ops)
        self.vocab_size = vocab_size
        self.backend = f"transformers-{ops.device.type}"
        self.columns: Tensor | slice = slice(vocab_size)
        self._stepwise = False
        self._check(name)

    def extend(self, rows: Sequence[Extension]) -> Tensor:
        self.ops.activate()
        logits = torch.cat([self._extend(row) for row in rows])[:, self.columns].float().contiguous()
        self.ops.wait()
        return logits

    def _extend(self, row: Extension) -> Tensor:
        cache = row.cache
        assert isinstance(cache, SnapshotCache)
        state, unread = cache.checkout()
        if len(unread) > _MOST_REPLAYED:
            cache.save(self._read(state, cache.length - len(unread), unread, 1, ())[0])
            state, unread = cache.checkout()
        tokens, taps = [*unread, *row.tokens], cache.states.layers
        state, logits, states = self._read(state, cache.length - len(unread), tokens, max(row.logits, 1), taps)
        cache.save(state, row.tokens)
        if taps:
            cache.states.append(torch.cat(states)[len(unread) :])
        return logits[len(logits) - row.logits :]

    def _read(
        self, state: Any, position: int, tokens: Sequence[int], keep: int, taps: Sequence[int]
    ) -> tuple[Any, Tensor, list[Tensor]]:
        logits, states = [], []
        for block in [[token] for token in tokens] if self._stepwise and state is not None else [tokens]:
            ids, positions = self.ops.upload(torch.tensor([block])), range(position, position + len(block))
            output, state = self.call(state, positions, keep, input_ids=ids, output_hidden_states=bool(taps))
            require(state is not None, "it returns no cache")
            logits.append(output.logits[0])
            states += [torch.stack([output.hidden_states[layer][0] for layer in taps], 1)] if taps else []
            position += len(block)
        return state, torch.cat(logits), states

    def _check(self, name: str) -> None:
        """Compares extending and rolling back with a straight pass. Some models can only go on one token at a time."""
        self.ops.activate()
        tokens = random.Random(0).choices(range(self.vocab_size), k=min(_CHECKED_TOKENS, self.max_context - 3))
        ids = self.ops.upload(torch.tensor([tokens]))
        straight, _ = self.call(None, range(len(tokens)), len(tokens), input_ids=ids, output_hidden_states=True)
        shapes = [tuple(states.shape) for states in straight.get("hidden_states") or ()]
        self.observable = shapes == [(1, len(tokens), self.config.hidden_size)] * (self.config.num_hidden_layers + 1)
        expected = straight.logits[0, :, : self.vocab_size].float()
        if problem := self._disagreement(tokens, expected):
            self.speculation_problem = f"{name!r} cannot speculate: extended by several tokens at once, {problem}"
            self._stepwise = True
            problem = self._disagreement(tokens, expected)
            require(not problem, f"{name!r} cannot be served: extended token by token, {problem}", Code.UNIMPLEMENTED)
            log.warning("%s; it reads one token at a time", self.speculation_problem)
        self.footprint = self.measure(input_ids=ids)

    def _disagreement(self, tokens: list[int], expected: Tensor) -> str | None:
        cache, blocks = self.new_cache(), []
        try:
            for kept, rejected in ((7, 0), (1, 0), (3, 3), (1, 2), (5, 1), (1, 0), (len(tokens), 0)):
                if block := tokens[cache.length : cache.length + kept]:
                    end, junk = cache.length + len(block), [(tokens[0] + 1) % self.vocab_size] * rejected
                    blocks.append(self.extend([Extension(cache, block + junk, len(block) + rejected)])[: len(block)])
                    cache.truncate(end)
        except Exception as error:  # a model's code may raise anything
            return f"it raises {first_line(error)}"
        off = ((torch.cat(blocks) - expected).abs().max() / expected.std(dim=1).mean()).item()
        tolerance = 0.005 if self.module.dtype is torch.float32 else 0.5  # of the logits' spread
        return None if off <= tolerance else f"its logits are off by {off:.2g} of their spread"


def dtype_for(ops: Ops) -> Any:
    """On a CPU torch's 16-bit products round their sums and cost a full pass for each position."""
    return torch.float32 if ops.device.type == "cpu" else "auto"


def build(name: str, kind: Any, source: Any, **options: Any) -> Any:
    """A module with all its weights. transformers itself would fill a missing one with random numbers."""
    transformers.logging.disable_progress_bar()
    try:
        module, report = kind.from_pretrained(source, output_loading_info=True, **options)
    except Exception as error:  # transformers raises whatever its parsers do
        raise DraftwireError(f"transformers cannot load {name!r}: {first_line(error)}", Code.DATA_LOSS) from None
    missing = min(report["missing_keys"], default=None)
    require(not missing, f"the checkpoint of {name!r} has no tensor {missing}", Code.DATA_LOSS)
    return module


def load_transformers_model(files: ModelFiles, ops: Ops, listed: Sequence[int] | None) -> Model:
    folder = files.weight_files()[0].parent
    options = {"dtype": dtype_for(ops), "use_safetensors": True, "trust_remote_code": False}
    module = build(files.name, transformers.AutoModelForCausalLM, folder, **options)
    try:
        model = TransformersModel(module, ops, files.name, files.vocab_size)
    except DraftwireError:
        raise
    except Exception as error:
        raise DraftwireError(f"{files.name!r} cannot be run: {first_line(error)}", Code.UNIMPLEMENTED) from None
    if listed:
        model.columns = ops.upload(torch.tensor(listed))
    return model
