"""How keys and values lie in a page of the KV cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.runtime.cache.state import PAGE_TOKENS, pages_for
from draftwire.runtime.memory import host_empty

INT16_NORM = 32000
"""The L2 norm of a key or a value in int16, so that its dot product with another such vector fits in 32 bits."""

_HALVES = ("keys", "values")


@dataclass(frozen=True)
class KVLayout:
    """A page is [layers, heads, 2, ...], with each head's keys and then its values.

    Floats are stored as keys [width, tokens] and values [tokens, width]. Integers are stored with the two numbers that
    one instruction sums side by side: keys [width / 2, tokens, 2] and values [width / 32, tokens / 2, 32, 2]. Each of
    those is followed by an fp32 scale for every token, so that no token's rounding depends on another's.
    """

    layers: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def width(self) -> int:
        return pages_for(self.head_dim) * PAGE_TOKENS

    @property
    def has_scales(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.layers, self.heads, 2, (self.width + self.has_scales * 4 // self.dtype.itemsize) * PAGE_TOKENS

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize

    def new_page(self) -> Tensor:
        return host_empty(self.page_shape, self.dtype)

    def reserve(self, pages: int) -> None:
        """Do nothing: pages on the host are allocated one by one."""

    def _views(self, page: Tensor) -> dict[str, Tensor]:
        """Return views of a page, or of some of its layers. They end in two axes of tokens and two of columns."""
        width, size = self.width, PAGE_TOKENS
        keys, values = page[..., : width * size].unbind(-2)
        if not self.has_scales:
            keys, values = keys.unflatten(-1, (1, width, 1, size)), values.unflatten(-1, (1, size, 1, width))
            return {"keys": keys.movedim((-2, -1), (-4, -3)), "values": values}
        key_scales, value_scales = page[..., width * size :].view(torch.float32)[..., None, None, None].unbind(-5)
        return {
            "keys": keys.unflatten(-1, (width // 2, 1, size, 2)).movedim(-4, -2),
            "values": values.unflatten(-1, (width // size, size // 2, size, 2)).movedim((-3, -1), (-4, -3)),
            "keys_scales": key_scales,
            "values_scales": value_scales,
        }

    def read(self, pages: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the pages' keys and values as [..., heads, tokens, head_dim], and any scales as [..., tokens, 1]."""
        views = [*map(self._views, pages)]
        joined = {name: torch.cat([each[name] for each in views], dim=-4) for name in views[0]}
        return {name: each.flatten(-4, -3).flatten(-2)[..., : self.head_dim] for name, each in joined.items()}

    def write(self, pages: Sequence[Tensor], at: int, tensors: Mapping[str, Tensor]) -> None:
        """Write tensors that are shaped as `read` gives them into the pages, from slot `at` on."""
        written, count = 0, tensors["keys"].shape[-2]
        while written < count:
            page, slot = divmod(at + written, PAGE_TOKENS)
            size = min(PAGE_TOKENS - slot, count - written)
            for name, view in self._views(pages[page]).items():
                part = tensors[name][..., written : written + size, :]
                if part.numel() < view.numel():
                    whole = view.flatten(-4, -3).flatten(-2).clone()
                    whole[..., slot : slot + size, : part.shape[-1]] = part
                    part = whole
                view.copy_(part.reshape(view.shape))
            written += size

    def encode(self, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        """Round fp32 keys and values to what `write` takes."""
        tensors = {}
        for name, x in zip(_HALVES, (keys, values), strict=True):
            if self.has_scales:
                largest = x.abs().amax(dim=-1, keepdim=True) / 127
                scales = (largest if self.dtype is torch.int8 else x.norm(dim=-1, keepdim=True) / INT16_NORM) + 1e-20
                tensors[f"{name}_scales"], x = scales, (x / scales).round()
            tensors[name] = x.to(self.dtype)
        return tensors

    def decode(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the keys and the values in fp32."""
        return [tensors[name].float() * tensors.get(f"{name}_scales", 1) for name in _HALVES]
