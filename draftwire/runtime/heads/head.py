"""Prediction heads: one decoder layer that guesses the token after next.

Entry i of a head's row is made of the target's state at position i and the token at position i + 1. To draft
further, the head's own output stands in for the state that the target has not computed yet.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.cache.state import Cache, CacheSource
from draftwire.runtime.models.decoder import Layers, Tables
from draftwire.runtime.models.model import Extension


@dataclass(eq=False)
class Head(CacheSource):
    ops: Ops
    body: CacheSource
    tables: Tables
    vocab_size: int  # of its embeddings
    listed: Tensor | None  # the token of each logit, if there is not one for each token
    eps: float

    def __post_init__(self) -> None:
        self.footprint, self.max_context = self.body.footprint, self.body.max_context

    def new_cache(self) -> Cache:
        return self.body.new_cache()

    def load_cache(self, tensors: Mapping[str, Tensor]) -> Cache:
        return self.body.load_cache(tensors)

    def embed(self, rows: Sequence[Extension]) -> Tensor:
        """A token beyond the table is read as the first. The state beside it says most of what it was."""
        tokens = [token if token < self.vocab_size else 0 for row in rows for token in row.tokens]
        return self.tables.embed(self.ops, [rows[0]._replace(tokens=tokens)])

    @abstractmethod
    def fuse(self, states: Tensor) -> Tensor:
        """The target's [positions, tapped layers, hidden] as the input of `extend`."""

    @abstractmethod
    def extend(self, rows: Sequence[Extension], hidden: Tensor) -> Tensor:
        """Appends one entry for each token, and returns the outputs at the positions that want logits."""

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor: ...


@dataclass(eq=False)
class MtpHead(Head):
    embedding_norm: Tensor
    hidden_norm: Tensor
    join: Matrix
    block: Callable[[Sequence[Extension], Tensor], Tensor]  # the layer and the final norm

    def fuse(self, states: Tensor) -> Tensor:
        return states[:, 0].contiguous()

    def extend(self, rows: Sequence[Extension], hidden: Tensor) -> Tensor:
        ops = self.ops
        embedded = ops.norm(self.embed(rows), self.embedding_norm, self.eps)
        both = torch.cat([embedded, ops.norm(hidden, self.hidden_norm, self.eps)], dim=1)
        return self.block(rows, ops.linear(both, self.join))

    def logits(self, outputs: Tensor) -> Tensor:
        return self.tables.logits(self.ops, outputs)


@dataclass(eq=False)
class Eagle3Head(Head):
    body: Layers
    join: Matrix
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
        return self.ops.linear(x, self.join)

    def extend(self, rows: Sequence[Extension], hidden: Tensor) -> Tensor:
        body = self.body
        embedded = body.norm(self.embed(rows), body.blocks[0].mixer_norm)
        normed = body.norm(hidden, self.hidden_norm)
        x = body.run(rows, normed if self.norm_before_residual else hidden, torch.cat([embedded, normed], dim=1))
        return body.norm(x, self.final_norm) if self.norm_output else x

    def logits(self, outputs: Tensor) -> Tensor:
        normed = outputs if self.norm_output else self.body.norm(outputs, self.final_norm)
        return self.ops.linear(normed, self.tables.lm_head)
