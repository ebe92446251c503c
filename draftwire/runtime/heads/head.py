"""Prediction heads (MTP and EAGLE-3): one decoder layer that predicts the token after the next.

Entry i of a head's row is made of the target's hidden state at position i and the token at position i + 1. To draft
further, the head's own output replaces the hidden state that the target has not computed yet.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.cache.state import Cache, CacheSource
from draftwire.runtime.models.decoder import BlockStack, EmbeddingTables
from draftwire.runtime.models.model import RowInput


@dataclass(eq=False)
class Head(CacheSource):
    ops: Ops
    body: CacheSource
    tables: EmbeddingTables
    vocab_size: int  # of its embeddings
    draft_vocab: Tensor | None  # the token of each logit, if there is not one for each token
    eps: float

    def __post_init__(self) -> None:
        self.footprint, self.max_context = self.body.footprint, self.body.max_context

    def new_cache(self) -> Cache:
        return self.body.new_cache()

    def load_cache(self, tensors: Mapping[str, Tensor]) -> Cache:
        return self.body.load_cache(tensors)

    def embed(self, rows: Sequence[RowInput]) -> Tensor:
        """Embed the rows' tokens. One beyond the table is embedded as token 0; its hidden state makes up for that."""
        tokens = [token if token < self.vocab_size else 0 for row in rows for token in row.tokens]
        return self.tables.embed(self.ops, tokens)

    @abstractmethod
    def fuse(self, states: Tensor) -> Tensor:
        """Turn the target's hidden states, [positions, tapped layers, hidden], into the input of `extend`."""

    @abstractmethod
    def extend(self, rows: Sequence[RowInput], hidden: Tensor) -> Tensor:
        """Append one cache entry for each token, and return the outputs at the positions that want logits."""

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor: ...


@dataclass(eq=False)
class MtpHead(Head):
    embedding_norm: Tensor
    hidden_norm: Tensor
    fc: Matrix
    block: Callable[[Sequence[RowInput], Tensor], Tensor]  # the layer and the final norm

    def fuse(self, states: Tensor) -> Tensor:
        return states[:, 0].contiguous()

    def extend(self, rows: Sequence[RowInput], hidden: Tensor) -> Tensor:
        ops = self.ops
        embedded = ops.norm(self.embed(rows), self.embedding_norm, self.eps)
        both = torch.cat([embedded, ops.norm(hidden, self.hidden_norm, self.eps)], dim=1)
        return self.block(rows, ops.linear(both, self.fc))

    def logits(self, outputs: Tensor) -> Tensor:
        return self.tables.logits(self.ops, outputs)


@dataclass(eq=False)
class Eagle3Head(Head):
    body: BlockStack
    fc: Matrix
    joint_norm: Tensor | None  # over all the tapped layers together
    tap_norms: Sequence[Tensor]  # over each, or none
    hidden_norm: Tensor
    final_norm: Tensor
    norm_before_residual: bool
    norm_output: bool

    def fuse(self, states: Tensor) -> Tensor:
        x = states.flatten(1)
        if self.joint_norm is not None:
            x = self.body.norm(x, self.joint_norm)
        if self.tap_norms:
            parts = zip(x.chunk(len(self.tap_norms), dim=1), self.tap_norms, strict=True)
            x = torch.cat([self.body.norm(part.contiguous(), norm) for part, norm in parts], dim=1)
        return self.ops.linear(x, self.fc)

    def extend(self, rows: Sequence[RowInput], hidden: Tensor) -> Tensor:
        body = self.body
        embedded = body.norm(self.embed(rows), body.blocks[0].norms["mixer"])
        normed = body.norm(hidden, self.hidden_norm)
        residual = normed if self.norm_before_residual else hidden
        x = body.run_single_block(rows, residual, torch.cat([embedded, normed], dim=1))
        return body.norm(x, self.final_norm) if self.norm_output else x

    def logits(self, outputs: Tensor) -> Tensor:
        normed = outputs if self.norm_output else self.body.norm(outputs, self.final_norm)
        return self.ops.linear(normed, self.tables.lm_head)
