"""Trains a head on the target's hidden states and next-token distributions. The embeddings and LM head stay frozen."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.core_model_loading import revert_weight_conversion
from transformers.optimization import get_cosine_schedule_with_warmup

from draftwire.runtime.heads.fallback_layer import layer_config
from draftwire.runtime.heads.loading import table_names
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import ModelFiles
from draftwire_drafter.training.answers import TrainingExample

_BATCH_TOKENS = 768
_LOSS_VOCAB_SIZE = 8192  # the loss covers only the most frequent tokens, since the rest would take most of the time
_HIDDEN_LOSS_WEIGHT = 2.0  # a head can draft a second token only if its output resembles the target's state
_WARM_UP = 0.03


class TrainedHead(nn.Module):
    """An MTP head in torch. Its parameters have their checkpoint names, without `mtp.` and with `body.`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32)
        self.body.embed_tokens = None

    def forward(self, embedded: Tensor, states: Tensor) -> Tensor:
        both = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], dim=-1)
        output: Tensor = self.body(inputs_embeds=self.fc(both), use_cache=False).last_hidden_state
        return output


class Trainer:
    def __init__(
        self,
        files: ModelFiles,
        data: Sequence[TrainingExample],
        epochs: int,
        learning_rate: float,
        seed: int,
        device: torch.device,
    ) -> None:
        torch.manual_seed(seed)
        config, weights = layer_config(files), WeightFiles(files.weight_files())
        embeddings, output = table_names(files)
        tables = {
            name: weights.read_unchecked(name)[: files.vocab_size].to(device, torch.float32)
            for name in {embeddings, output}
        }
        native = DecoderConfig.parse(files.config)
        self._embeddings = tables[embeddings] * native.scales.embedding
        self._output = tables[output] / native.scales.logit_divisor
        self._norm_offset = native.norm_offset
        counts = torch.cat([each.tokens[each.prompt_length :] for each in data]).bincount(minlength=files.vocab_size)
        self._loss_output = self._output[counts.argsort(descending=True, stable=True)[:_LOSS_VOCAB_SIZE]]
        self.head = TrainedHead(config).to(device)
        self.head.body.norm.weight.data.copy_(weights.read_unchecked(embeddings.replace("embed_tokens", "norm")))
        self._optimizer = torch.optim.AdamW(
            self.head.parameters(), learning_rate, (0.9, 0.95), weight_decay=0.05, fused=True
        )
        self._optimizer.param_groups[0]["initial_lr"] = learning_rate  # so that the schedule can start at any step
        self._batches, self._seed, self._device = _batches(data), seed, device
        self.step, self.steps, self.epoch_steps = 0, epochs * len(self._batches), len(self._batches)

    def _forward(self, batch: Sequence[TrainingExample]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the head's output, the target's state and the next token, at each position that can be drafted."""
        tokens = pad_sequence([each.tokens for each in batch], batch_first=True).to(self._device)
        states = pad_sequence([each.states for each in batch], batch_first=True).to(self._device, torch.float32)
        mask = torch.zeros(len(batch), states.shape[1] - 1, dtype=torch.bool, device=self._device)
        for row, each in zip(mask, batch, strict=True):
            row[each.prompt_length - 1 : len(each.tokens) - 2] = True
        outputs = self.head(self._embeddings[tokens[:, 1:-1]], states[:, :-1])
        return outputs[mask], states[:, 1:][mask], tokens[:, 2:][mask]

    def train(self) -> Iterator[float]:
        """Train, and yield each step's loss. The order depends only on the seed and the step, so a run can resume."""
        warm_up = math.ceil(_WARM_UP * self.steps)
        schedule = get_cosine_schedule_with_warmup(self._optimizer, warm_up, self.steps + 1, last_epoch=self.step)
        while self.step < self.steps:
            epoch, index = divmod(self.step, self.epoch_steps)
            order = random.Random(f"{self._seed}/{epoch}").sample(self._batches, self.epoch_steps)
            outputs, states, _ = self._forward(order[index])
            target_probabilities = (states @ self._loss_output.T).softmax(dim=-1)
            loss = functional.cross_entropy(outputs @ self._loss_output.T, target_probabilities)
            loss = loss + _HIDDEN_LOSS_WEIGHT * (outputs - states).square().mean() / states.square().mean()
            self._optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            self.step += 1
            self._optimizer.step()
            schedule.step()
            yield loss.item()

    @torch.no_grad()
    def acceptance(self, data: Sequence[TrainingExample]) -> float:
        """Return the share of positions at which the head's first draft token is the answer's next token."""
        hits = []
        for batch in _batches(data):
            outputs, _, tokens = self._forward(batch)
            hits.append((outputs @ self._output.T).argmax(dim=-1) == tokens)
        return torch.cat(hits).float().mean().item()

    def state(self) -> dict[str, Tensor]:
        moments = self._optimizer.state_dict()["state"]
        tensors = {f"adam.{index}.{name}": value for index, each in moments.items() for name, value in each.items()}
        return tensors | dict(self.head.state_dict(prefix="head.")) | {"step": torch.tensor(self.step)}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.step = int(tensors["step"])
        self.head.load_state_dict({name: tensors[f"head.{name}"] for name in self.head.state_dict()})
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            if key.startswith("adam."):
                _, index, name = key.split(".")
                moments.setdefault(int(index), {})[name] = value
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})

    def tensors(self) -> dict[str, Tensor]:
        """Return the head's tensors by their checkpoint names. Norms are stored as the family stores its own."""
        tensors = revert_weight_conversion(self.head.body, self.head.state_dict())  # as `save_pretrained` names them
        return {
            f"mtp.{name.removeprefix('body.')}": value - self._norm_offset if name.startswith("pre_fc_norm") else value
            for name, value in tensors.items()
        }


def _batches(data: Sequence[TrainingExample]) -> list[list[TrainingExample]]:
    """Group examples of similar length, so that little of a batch is padding."""
    batches: list[list[TrainingExample]] = []
    for each in sorted(data, key=lambda each: len(each.tokens)):
        if not batches or (len(batches[-1]) + 1) * len(each.tokens) > _BATCH_TOKENS:
            batches.append([])
        batches[-1].append(each)
    return batches
